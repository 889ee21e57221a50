"""How much disk a build needs, and the batches that fit a smaller one."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from ..core.errors import AccessError, UsageError
from ..core.sizes import human_size
from ..formats.header import encode_header
from ..hub.files import HubFiles
from ..validate.mapping.checks import plan_proof
from ..validate.quants.checks import scratch_bytes
from .blueprint import Blueprint, Files


@dataclass(frozen=True)
class DiskPlan:
    """Bytes. `alone` is scratch that is gone before any output is written; `beside` is held with each batch."""

    outputs: Mapping[str, int]
    download: int
    alone: int
    beside: int

    def peak(self, batch: tuple[str, ...]) -> int:
        return self.download + max(self.alone, self.beside + sum(self.outputs[quant] for quant in batch))

    @property
    def smallest(self) -> int:
        return max(self.peak((quant,)) for quant in self.outputs)

    def batches(self, max_disk: int | None) -> list[tuple[str, ...]]:
        """Few batches, as each reads the source again: the largest quant goes to the first that has room."""
        if max_disk is None:
            return [tuple(self.outputs)]
        if max_disk < self.smallest:
            raise UsageError(
                f"--max-disk is {human_size(max_disk)}, and the smallest disk that works is "
                f"{human_size(self.smallest, up=True)}.",
                "Raise it, leave out the largest quant, or lower --memory, which bounds the gate's scratch files.",
            )
        batches: list[tuple[str, ...]] = []
        for quant in sorted(self.outputs, key=self.outputs.__getitem__, reverse=True):
            roomy = (n for n, batch in enumerate(batches) if self.peak((*batch, quant)) <= max_disk)
            if (number := next(roomy, None)) is None:
                batches.append((quant,))
            else:
                batches[number] += (quant,)
        return batches


def file_sizes(files: Files) -> dict[str, int]:
    return {name: len(encode_header(header)) + header.data_size for name, header in files.items()}


def plan_disk(blueprint: Blueprint, planned: Mapping[str, Files], *, gated: bool) -> DiskPlan:
    job, model = blueprint.job, blueprint.model
    outputs = {quant: sum(file_sizes(files).values()) for quant, files in planned.items()}
    download = alone = beside = 0
    if model and isinstance(job.files, HubFiles):
        download = sum(job.files.sizes[name] for name in model.weight_files if not job.files.cached(name))
    if model and gated:
        alone = plan_proof(model, job.memory).disk
        beside = scratch_bytes(model, tuple(planned), job.memory)
    return DiskPlan(outputs, download, alone, beside)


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
                f"The build needs {human_size(size)} on the disk of {place}, which has {human_size(free)} free.",
                "Free some space, move --out or HF_HOME, or publish in batches with --max-disk.",
            )
