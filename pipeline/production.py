"""The stages in order: plan, judge the vocabulary, download, prove the mapping, write, judge each file."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..formats.header import Header, encode_header
from ..formats.manifest import FileEntry, Manifest
from ..formats.report import Check, Report
from ..hub.destination import Destination
from ..validate.gate import PROOF, is_installed
from ..validate.same_vocabulary import check_same_vocabulary
from .blueprint import Blueprint, open_blueprint
from .disk import plan_disk, require_space
from .handover import DOCUMENTS, require_ownership
from .importance import StoredMatrix, obtain_matrix
from .inputs import STAGES, Inputs
from .release import Release
from .reuse import derivations
from .verdicts import make_report, require_pass, require_proof, unproved, with_unreached, with_verdict
from .writing import Batch, fetch_weights, write_batch

TOOLS = ("ggufpress", "llama-cpp-python", "tokenizers", "transformers")


@dataclass(frozen=True)
class Order:
    """What to make. `releases` may hold bytes to reuse; `known` are checks of the quants that stay.

    `bound_for` is where the files will be published after they are built.
    """

    quants: Sequence[str]
    releases: Sequence[Release] = ()
    known: Sequence[Check] = ()
    gated: bool = True
    bound_for: Destination | None = None
    max_disk: int | None = None


def produce(inputs: Inputs, order: Order, destination: Destination, scratch: Path) -> Manifest:
    """Stage the ordered quants in `destination`, each only after it has passed. Nothing is committed."""
    job = inputs.job
    if order.bound_for and not is_installed("torch") and PROOF not in job.recipe.waivers:
        raise unproved("torch is not installed.")
    with open_blueprint(job, scratch) as blueprint:
        run = _Run(blueprint, inputs, order, scratch)
        planned = blueprint.plan(order.quants)
        names = [*DOCUMENTS, *(name for files in planned.values() for name in files)]
        if any(map(job.uses_imatrix, order.quants)):
            names.append(blueprint.imatrix_name)
        for place in filter(None, (destination, order.bound_for)):
            require_ownership(place, names, job)
        disk = plan_disk(blueprint, planned, gated=order.gated)
        batches = disk.batches(order.max_disk)
        require_space(disk, batches, scratch)
        if order.gated:
            run.judge_source()
        if matrix := run.obtain_matrix():
            planned = blueprint.plan(order.quants, matrix.matrix)
            destination.stage(matrix.entry.name, matrix.path, matrix.entry.sha256, spent=True)
        for quants in batches:
            files = {quant: planned[quant] for quant in quants}
            batch = write_batch(blueprint, files, inputs, matrix, order.releases, scratch)
            run.accept(batch)
            paths = [path for output in batch.outputs for path in output.paths]
            for path, entry in zip(paths, batch.entries, strict=True):
                destination.stage(entry.name, path, entry.sha256, spent=path.parent == scratch)
        return run.manifest()


class _Run:
    """What one production has made and found so far."""

    def __init__(self, blueprint: Blueprint, inputs: Inputs, order: Order, scratch: Path) -> None:
        self.blueprint = blueprint
        self.inputs = inputs
        self.order = order
        self.scratch = scratch
        self.entries: list[FileEntry] = []
        self.checks: list[Check] = []
        self.notes = [*blueprint.gate.notes, *blueprint.notes]

    def judge_source(self) -> None:
        blueprint = self.blueprint
        self._add(blueprint.judge_vocabulary())
        if not blueprint.model:
            self.checks = with_unreached(self.checks, "The file has no tensors.")
            return
        fetch_weights(blueprint)
        self._add(blueprint.gate.judge_mapping(blueprint.model, blueprint.vocab))
        if self.order.bound_for:
            require_proof(self.checks)

    def obtain_matrix(self) -> StoredMatrix | None:
        blueprint, model = self.blueprint, self.blueprint.model
        if not model or not any(map(blueprint.job.uses_imatrix, self.order.quants)):
            return None
        fetch_weights(blueprint)
        matrix = obtain_matrix(blueprint, model, self.inputs, self.order.releases, self.scratch)
        self.entries.append(matrix.entry)
        return matrix

    def accept(self, batch: Batch) -> None:
        blueprint, gate, is_first = self.blueprint, self.blueprint.gate, not any(e.quant for e in self.entries)
        self.entries += batch.entries
        self.notes += batch.notes
        if not self.order.gated:
            return
        checks = gate.waived(check_same_vocabulary(output, blueprint.metadata) for output in batch.outputs)
        if blueprint.model:
            known = [*self.order.known, *self.checks]
            checks += gate.judge_outputs(blueprint.model, blueprint.vocab, batch.outputs, known)
            if is_first:
                checks += gate.judge_stopping(batch.outputs, checks)
        self._add(checks)

    def manifest(self) -> Manifest:
        job, model, entries = self.blueprint.job, self.blueprint.model, self.entries
        report = self._report() if self.order.gated else None
        if report:
            entries = [with_verdict(e, report, self.inputs.of_verdict(e.quant) if e.quant else {}) for e in entries]
        return Manifest(
            name=job.name,
            kind=model.kind if model else "vocab",
            source=job.origin,
            tools={tool: version(tool) for tool in TOOLS},
            stages=STAGES,
            files=tuple(entries),
            derivations=derivations(model),
            report=report,
        )

    def _add(self, checks: Sequence[Check]) -> None:
        self.checks += checks
        require_pass(self._report())

    def _report(self) -> Report:
        names = (entry.name for entry in self.entries if entry.quant)
        return make_report(self.blueprint.job.origin.id, names, self.checks, self.notes)
