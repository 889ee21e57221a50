"""How much disk a build needs, and the batches that fit a smaller one."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from ..convert.script.conversion import SCRIPT_OUTPUT
from ..core.errors import AccessError, UsageError
from ..core.sizes import human_size
from ..formats.header import Header, encode_header
from ..formats.header_reader import read_header
from ..formats.tensor_types import byte_count
from ..hub.files import HubFiles
from ..validate.mapping.checks import plan_proof
from ..validate.quants.checks import scratch_bytes
from .blueprint import Blueprint, Files
from .job import PROJECTOR


@dataclass(frozen=True)
class DiskPlan:
    """Bytes. Of the scratch files, `held` stay throughout, `alone` are gone before any output is written, and
    `beside` come and go with each batch.
    """

    outputs: Mapping[str, int]
    download: int
    held: int
    alone: int
    beside: int

    def peak(self, batch: tuple[str, ...]) -> int:
        return self.download + self.held + max(self.alone, self.beside + sum(self.outputs[q] for q in batch))

    @property
    def smallest(self) -> int:
        return max(map(self.peak, self._units()))

    def batches(self, max_disk: int | None) -> list[tuple[str, ...]]:
        """Few batches, as each reads the source again: the largest quant goes to the first that has room."""
        if max_disk is None:
            return [tuple(self.outputs)]
        if max_disk < self.smallest:
            raise UsageError(
                f"--max-disk is {human_size(max_disk)}, and the smallest disk that works is "
                f"{human_size(self.smallest, up=True)}.",
                "Raise it, leave out the largest quant, or lower --memory, which bounds scratch files.",
            )
        batches: list[tuple[str, ...]] = []
        for unit in self._units():
            roomy = (n for n, batch in enumerate(batches) if self.peak(batch + unit) <= max_disk)
            if (number := next(roomy, None)) is None:
                batches.append(unit)
            else:
                batches[number] += unit
        return batches

    def _units(self) -> list[tuple[str, ...]]:
        """Largest first. A projector goes with the smallest quant, beside which it is loaded."""
        *larger, smallest = sorted(self.outputs.keys() - {PROJECTOR}, key=lambda q: (-self.outputs[q], q))
        return [*((quant,) for quant in larger), (smallest, *self.outputs.keys() & {PROJECTOR})]


def file_sizes(files: Files) -> dict[str, int]:
    return {name: len(encode_header(header)) + header.data_size for name, header in files.items()}


def plan_disk(blueprint: Blueprint, planned: Mapping[str, Files], *, gated: bool) -> DiskPlan:
    job, model = blueprint.job, blueprint.model
    outputs = {quant: sum(file_sizes(files).values()) for quant, files in planned.items()}
    download = held = alone = beside = 0
    if model and isinstance(job.files, HubFiles):
        download = sum(job.files.sizes[name] for name in model.weight_files if not job.files.cached(name))
    if model and blueprint.scripted:
        held = read_header(blueprint.gate.scratch / SCRIPT_OUTPUT).data_size
    if model and gated:
        alone = plan_proof(model, job.memory).disk
        beside = scratch_bytes(model, tuple(planned.keys() - {PROJECTOR}), job.memory, job.recipe.quality)
    if model and job.recipe.imatrix.calibration:
        alone = max(alone, byte_count("BF16", sum(math.prod(tensor.shape) for tensor in model.tensors)))
    # Each scratch file also has a header, and so has the file on which the vocabulary is judged.
    return DiskPlan(
        outputs, download, held + 2 * len(encode_header(Header(blueprint.metadata))), alone, beside
    )


def require_space(plan: DiskPlan, batches: list[tuple[str, ...]], folder: Path) -> None:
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
