"""Stage: make sure of the files' names and of the disk."""

from itertools import chain
from pathlib import Path

from huggingface_hub import constants

from ...core.errors import AccessError, UsageError
from ...core.files import free_disk, nearest_existing
from ...core.sizes import human_size
from ...formats.file_names import resolve_tag
from ..release.artifact import Artifact
from ..release.destinations import require_ownership
from ..release.documents import DOCUMENTS
from .disk import Stream, plan_disk
from .find_work import Work
from .plan import Plan


def reserve(plan: Plan, work: Work) -> tuple[list[tuple[Artifact, ...]], Stream | None]:
    """The batches in which to make the artifacts, or how to stream them.

    What would stop the build at its end stops it here.
    """
    names = [*DOCUMENTS, *chain.from_iterable(plan.files.values())]
    if plan.uses_imatrix:
        names += [plan.imatrix_name]
    if plan.uses_imatrix and plan.source.recipe.imatrix.publish_text:
        names += [plan.calibration_name]
    _require_own_tags(plan)
    for update in work.updates:
        require_ownership(update.place, names, plan.source)
    disk, max_disk = plan_disk(plan, gated=work.gated), plan.source.options.max_disk
    batches, stream = disk.batches(max_disk), disk.stream(max_disk)
    if stream:
        _require_space(0, max_disk or 0, work.scratch)
    else:
        _require_space(disk.download, max(map(disk.peak, batches)) - disk.download, work.scratch)
    return batches, stream


def _require_own_tags(plan: Plan) -> None:
    """A tag matches any whole words of a name, and the first file wins: Q4_K_M-XL would stand for Q4_K_M."""
    names = list(chain.from_iterable(plan.files.values()))
    for artifact, files in plan.files.items():
        if artifact.mix and (found := resolve_tag(names, artifact.label)) not in files:
            raise UsageError(
                f"`llama-server -hf repo:{artifact.label}` would load {found}, which is another quant.",
                "Give that mix another name, for example with _ in place of - and .",
            )


def _require_space(download: int, written: int, folder: Path) -> None:
    needs: dict[int, tuple[Path, int]] = {}
    for place, size in ((Path(constants.HF_HUB_CACHE), download), (folder, written)):
        existing = nearest_existing(place)
        device = existing.stat().st_dev
        needs[device] = (existing, size + needs.get(device, (existing, 0))[1])
    for place, size in needs.values():
        if size > (free := free_disk(place)):
            raise AccessError(
                f"The build needs {human_size(size)} of disk at {place}, and {human_size(free)} is free.",
                "Free some space, move --out or HF_HOME, or publish in batches with --max-disk.",
            )
