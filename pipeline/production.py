"""The stages in order: plan, judge the vocabulary, download, prove the mapping, write, judge each file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..core.digests import hash_file
from ..core.meanwhile import meanwhile
from ..formats.manifest import FileEntry, Manifest
from ..formats.output import Output
from ..formats.report import Check, Report
from ..hub.destination import Destination
from ..validate.gate import PROOF, is_installed
from ..validate.projector import check_projector
from ..validate.same_vocabulary import check_same_vocabulary
from .blueprint import Blueprint, Files, open_blueprint
from .disk import plan_disk, require_space
from .handover import DOCUMENTS, require_ownership
from .importance import StoredMatrix, obtain_matrix
from .inputs import STAGES, Inputs
from .job import PROJECTOR
from .release import Release
from .reuse import derivations
from .verdicts import make_report, require_pass, require_proof, unproved, with_unreached, with_verdict
from .writing import describe_file, fetch_weights, write_batch

TOOLS = ("ggufpress", "llama-cpp-python", "tokenizers", "transformers")


@dataclass(frozen=True)
class Order:
    """What to make. `releases` may hold bytes to reuse; `known` are checks of the quants that stay.

    `bound_for` is where the files will be published.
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
        raise unproved(PROOF, "torch is not installed.")
    if not job.vocab_only:
        meanwhile(lambda: inputs.weights, job.threads)  # A folder's weights take a while to hash.
    with open_blueprint(job, scratch) as blueprint:
        run = _Run(blueprint, inputs, order, destination)
        planned = blueprint.plan(order.quants)
        run.claim_names(planned)
        disk = plan_disk(blueprint, planned, gated=order.gated)
        batches = disk.batches(order.max_disk)
        require_space(disk, batches, scratch)
        if order.gated:
            run.add(blueprint.judge_vocabulary())
        run.blueprint = blueprint.with_tensors()
        if order.gated:
            run.judge_mapping()
        matrix = run.obtain_matrix()
        if matrix or blueprint.scripted:
            mixes = [quant for quant in planned if quant != PROJECTOR]
            planned |= run.blueprint.plan(mixes, matrix.matrix if matrix else None)
        for quants in batches:
            run.make_batch({quant: planned[quant] for quant in quants}, matrix)
        return run.manifest()


class _Run:
    """What one production has made and found so far."""

    def __init__(self, blueprint: Blueprint, inputs: Inputs, order: Order, destination: Destination) -> None:
        self.blueprint = blueprint
        self.inputs = inputs
        self.order = order
        self.destination = destination
        self.job, self.gate, self.scratch = blueprint.job, blueprint.gate, blueprint.gate.scratch
        self.entries: list[FileEntry] = []
        self.checks: list[Check] = []
        self.notes = [*self.gate.notes, *blueprint.notes]

    def claim_names(self, planned: Mapping[str, Files]) -> None:
        names = [*DOCUMENTS, *(name for files in planned.values() for name in files)]
        if any(map(self.job.uses_imatrix, planned)):
            names.append(self.blueprint.imatrix_name)
        for place in filter(None, (self.destination, self.order.bound_for)):
            require_ownership(place, names, self.job)

    def add(self, checks: Sequence[Check]) -> None:
        # A quant's `quality` comes again, failed, if a later batch holds a smaller quant that outdoes it.
        again = {(check.name, check.files) for check in checks}
        self.checks = [*(c for c in self.checks if (c.name, c.files) not in again), *checks]
        require_pass(self._report())
        if self.order.bound_for:
            require_proof(checks)

    def judge_mapping(self) -> None:
        if model := self.blueprint.model:
            fetch_weights(self.blueprint)
            self.add(self.gate.judge_mapping(model, self.blueprint.vocab))
        else:
            self.checks = with_unreached(self.checks, "The file has no tensors.")

    def obtain_matrix(self) -> StoredMatrix | None:
        model = self.blueprint.model
        if not model or not any(map(self.job.uses_imatrix, self.order.quants)):
            return None
        fetch_weights(self.blueprint)
        matrix = obtain_matrix(self.blueprint, model, self.inputs, self.order.releases, self.scratch)
        self.entries.append(matrix.entry)
        self.destination.stage(matrix.entry.name, matrix.path, matrix.entry.sha256, spent=True)
        return matrix

    def make_batch(self, planned: Mapping[str, Files], matrix: StoredMatrix | None) -> None:
        is_first = not any(entry.quant for entry in self.entries)
        mixes = {quant: files for quant, files in planned.items() if quant != PROJECTOR}
        batch = write_batch(self.blueprint, mixes, self.inputs, matrix, self.order.releases, self.scratch)
        self.entries += batch.entries.values()
        self.notes += batch.notes
        if self.order.gated:
            self._judge(batch.outputs, is_first)
        for name in planned.get(PROJECTOR, ()):
            self._make_projector(self.scratch / name, batch.outputs[-1])
        for path, entry in batch.entries.items():
            self.destination.stage(entry.name, path, entry.sha256, spent=path.parent == self.scratch)

    def manifest(self) -> Manifest:
        job, model, entries = self.job, self.blueprint.model, self.entries
        report = self._report() if self.order.gated else None
        if report:
            entries = [
                with_verdict(e, report, self.inputs.of_verdict(e.quant) if e.quant else {}) for e in entries
            ]
        script = {"convert_hf_to_gguf.py": job.script.version} if job.script else {}
        return Manifest(
            name=job.name,
            kind=model.kind if model else "vocab",
            source=job.origin,
            tools={tool: version(tool) for tool in TOOLS} | script,
            stages=STAGES,
            files=tuple(entries),
            derivations=derivations(model),
            report=report,
        )

    def _judge(self, outputs: Sequence[Output], with_chat: bool) -> None:
        blueprint, gate = self.blueprint, self.gate
        checks = gate.waived(check_same_vocabulary(output, blueprint.metadata) for output in outputs)
        if blueprint.model:
            checks += gate.judge_outputs(
                blueprint.model, blueprint.vocab, outputs, [*self.order.known, *self.checks]
            )
            if with_chat:
                checks += gate.judge_stopping(outputs, checks)
        self.add(checks)

    def _make_projector(self, path: Path, beside: Output) -> None:
        self.blueprint.write_projector(path)
        entry = describe_file(path, hash_file(path), PROJECTOR, self.inputs, role="projector")
        self.entries.append(entry)
        if self.order.gated:
            self.add(self.gate.waived([check_projector(path, beside)]))
        self.destination.stage(entry.name, path, entry.sha256, spent=True)

    def _report(self) -> Report:
        names = (entry.name for entry in self.entries if entry.quant)
        return make_report(self.job.origin.id, names, self.checks, self.notes)
