"""Stage: make sure of the files' names and of the disk, in batches if it is small."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from huggingface_hub import constants

from ...convert.quantize.rounding import moments_size
from ...convert.script.conversion import SCRIPT_OUTPUT
from ...core.errors import AccessError, UsageError
from ...core.overlay import origin_of
from ...core.sizes import human_size
from ...formats.file_names import resolve_tag
from ...formats.header import Header, encode_header
from ...formats.header_reader import read_header
from ...formats.tensor_types import byte_count
from ...hub.files import HubFiles
from ...validate.mapping.lengths import source_lengths
from ...validate.mapping.plan import plan_proof
from ...validate.quants.baseline import scratch_bytes
from ..release.artifact import PROJECTOR, Artifact
from ..release.destinations import require_ownership
from ..release.documents import DOCUMENTS
from .find_work import Work
from .plan import Plan


@dataclass(frozen=True)
class DiskPlan:
    """Bytes. Of the scratch files, `held` stay throughout, `alone` are gone before any output is written, and
    `beside` come and go with each batch.
    """

    outputs: Mapping[Artifact, int]
    download: int
    held: int
    alone: int
    beside: int

    def peak(self, batch: tuple[Artifact, ...]) -> int:
        # Compensated tensors wait in files of their own until their batch is written.
        written = sum(self.outputs[quant] * (1 if quant.rounding == "ggml" else 2) for quant in batch)
        return self.download + self.held + max(self.alone, self.beside + written)

    @property
    def smallest(self) -> int:
        return max(map(self.peak, self._units()))

    def batches(self, max_disk: int | None) -> list[tuple[Artifact, ...]]:
        """Few batches, as each reads the source again: the largest quant goes to the first that has room."""
        if max_disk is None:
            return [tuple(self.outputs)]
        if max_disk < self.smallest:
            raise UsageError(
                f"--max-disk is {human_size(max_disk)}, and the smallest disk that works is "
                f"{human_size(self.smallest, up=True)}.",
                "Raise it, leave out the largest quant, or lower --memory, which bounds scratch files.",
            )
        batches: list[tuple[Artifact, ...]] = []
        for unit in self._units():
            roomy = (n for n, batch in enumerate(batches) if self.peak(batch + unit) <= max_disk)
            if (number := next(roomy, None)) is None:
                batches.append(unit)
            else:
                batches[number] += unit
        return batches

    def _units(self) -> list[tuple[Artifact, ...]]:
        """Largest first. A projector goes with the smallest quant, beside which it is loaded."""
        quants = self.outputs.keys() - {PROJECTOR}
        *larger, smallest = sorted(quants, key=lambda quant: (-self.outputs[quant], quant.label))
        return [*((quant,) for quant in larger), (smallest, *self.outputs.keys() & {PROJECTOR})]


def reserve(plan: Plan, work: Work) -> list[tuple[Artifact, ...]]:
    """The batches in which to make the artifacts. What would stop the build at its end stops it here."""
    names = [*DOCUMENTS, *chain.from_iterable(plan.files.values())]
    if plan.uses_imatrix:
        names += [plan.imatrix_name, plan.calibration_name]
    _require_own_tags(plan)
    for update in work.updates:
        require_ownership(update.place, names, plan.source)
    disk = plan_disk(plan, gated=work.gated)
    batches = disk.batches(plan.source.options.max_disk)
    _require_space(disk, batches, work.scratch)
    return batches


def _require_own_tags(plan: Plan) -> None:
    """A tag matches any whole words of a name, and the first file wins: Q4_K_M-XL would stand for Q4_K_M."""
    names = list(chain.from_iterable(plan.files.values()))
    for artifact, files in plan.files.items():
        if artifact.mix and (found := resolve_tag(names, artifact.label)) not in files:
            raise UsageError(
                f"`llama-server -hf repo:{artifact.label}` would load {found}, which is another quant.",
                "Give that mix another name, for example with _ in place of - and .",
            )


def plan_disk(plan: Plan, *, gated: bool) -> DiskPlan:
    source, model = plan.source, plan.subject.model
    outputs = {artifact: sum(plan.file_sizes(artifact).values()) for artifact in plan.files}
    # Each scratch file also has a header, and so has the file on which the vocabulary is judged.
    held = 2 * len(encode_header(Header(plan.subject.metadata)))
    download = alone = beside = 0
    for name in model.weight_files if model else ():
        files, there = origin_of(source.files, name)
        if isinstance(files, HubFiles) and not files.cached(there):
            download += files.sizes[there]
    if plan.scripted:
        held += read_header(plan.subject.scratch / SCRIPT_OUTPUT).data_size
    if model and gated:
        alone = plan_proof(model, source_lengths(source.files), source.memory).disk
        quants = [artifact.label for artifact in plan.files if artifact.mix]
        beside = scratch_bytes(model, quants, source.memory, source.quality_tokens)
    if model and any(artifact.rounding != "ggml" for artifact in outputs):
        held += moments_size(model)
    if model and plan.uses_imatrix and not source.recipe.imatrix.file:
        alone = max(alone, byte_count("BF16", sum(math.prod(tensor.shape) for tensor in model.tensors)))
    return DiskPlan(outputs, download, held, alone, beside)


def _require_space(plan: DiskPlan, batches: list[tuple[Artifact, ...]], folder: Path) -> None:
    needs: dict[int, tuple[Path, int]] = {}
    written = max(map(plan.peak, batches)) - plan.download
    for place, size in ((Path(constants.HF_HUB_CACHE), plan.download), (folder, written)):
        existing = next(path for path in (place.absolute(), *place.absolute().parents) if path.exists())
        device = existing.stat().st_dev
        needs[device] = (existing, size + needs.get(device, (existing, 0))[1])
    for place, size in needs.values():
        if size > (free := shutil.disk_usage(place).free):
            raise AccessError(
                f"The build needs {human_size(size)} of disk at {place}, and {human_size(free)} is free.",
                "Free some space, move --out or HF_HOME, or publish in batches with --max-disk.",
            )
