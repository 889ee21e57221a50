"""`watch`: which publications are stale, and which new upstream models match a recipe."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...convert.checkpoint.select import weight_files
from ...convert.quantize.shards import DEFAULT_SPLIT_SIZE
from ...core.documents import read_json
from ...core.errors import SourceError, system_errors_explained
from ...core.files import scratch_folder
from ...core.source import FolderFiles
from ...formats.outcomes import Survey, Task
from ...hub.hub_destination import HubDestination
from ..options import Options, PathLike
from ..release.artifact import Artifact
from ..release.destinations import hub_repo
from ..release.staleness import assess_publication
from ..release.stored import Release
from ..source import Source
from ..stages.disk import can_stream
from ..stages.plan import open_plan
from ..tasks import find_models, run_task, sort_tasks


@system_errors_explained()
def watch(
    names: Sequence[str] = (),
    *,
    recipes: PathLike | None = None,
    prune: bool = False,
    runtime: Sequence[str] = (),
) -> Survey:
    """Look at the named recipes, or at all that have a destination. No weights are downloaded."""
    options = Options(recipes=Path(recipes) if recipes else None, prune=prune, runtime=runtime)
    tasks = []
    for found in find_models(names, options):
        tasks.append(found if isinstance(found, Task) else run_task(found, options, look_at))
    return sort_tasks(tasks)


def look_at(source: Source, task: Task, *, with_sizes: bool = False) -> Task:
    repo = hub_repo(task.destination)
    published = Release.found_in(HubDestination(repo).files if repo else FolderFiles(Path(task.destination)))
    stale = assess_publication(published, source, task.destination, repo)
    task = task.model_copy(
        update={"status": "stale" if stale.reasons else "current", "reasons": stale.reasons}
    )
    if stale.redo:
        with suppress(SourceError):  # Publishing will say what is wrong with the weights.
            task = task.model_copy(update={"least_disk": _least_disk(source, stale.redo)})
    if with_sizes and stale.redo:
        with scratch_folder() as scratch, open_plan(source, list(stale.redo), scratch) as plan:
            return task.model_copy(update={"files": plan.file_sizes()})
    return task


def _least_disk(source: Source, artifacts: Iterable[Artifact]) -> int:
    """The weights and the largest quant, or shards of both, from file sizes alone.

    `check` adds the gate's scratch files.
    """
    sizes = sorted(source.files.sizes[name] for name in weight_files(source.files))
    bits = [int(found[0]) for each in artifacts if each.mix and (found := re.search(r"\d+", each.mix.base))]
    config = read_json(source.files, "config.json")
    stored_bits = 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
    quant, shard = (
        sum(sizes) * max(bits, default=0) // stored_bits,
        source.recipe.split_size or DEFAULT_SPLIT_SIZE,
    )
    if quant > shard and can_stream(source, artifacts):
        return sum(sizes[-2:]) + shard
    return sum(sizes) + quant
