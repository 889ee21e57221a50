"""`watch`: which publications are stale, and which new upstream models match a recipe."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...convert.quantize.shards import DEFAULT_SPLIT_SIZE
from ...core.documents import read_json
from ...core.errors import SourceError, system_errors_explained
from ...core.files import scratch_folder
from ...core.source import FolderFiles
from ...formats.outcomes import Survey, Task
from ...hub.hub_destination import HubDestination
from ...recipes.options import Options, PathLike
from ..release.artifact import Artifact
from ..release.destinations import hub_repo
from ..release.staleness import assess_publication
from ..release.stored import Release
from ..request import Request
from ..stages.disk import can_stream
from ..stages.headers import expected_headers, file_sizes
from ..stages.model import open_model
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


def look_at(request: Request, task: Task, *, with_sizes: bool = False) -> Task:
    repo = hub_repo(task.destination)
    published = Release.found_in(HubDestination(repo).files if repo else FolderFiles(Path(task.destination)))
    stale = assess_publication(published, request, task.destination, repo)
    task = task.model_copy(
        update={"status": "stale" if stale.reasons else "current", "reasons": stale.reasons}
    )
    if stale.redo:
        with suppress(SourceError):  # Publishing will say what is wrong with the weights.
            task = task.model_copy(update={"least_disk": _least_disk(request, stale.redo)})
    if with_sizes and stale.redo:
        with scratch_folder() as scratch, open_model(request, scratch) as model:
            expected = expected_headers(request, model, list(stale.redo), scratch)
        return task.model_copy(update={"files": file_sizes(expected)})
    return task


def _least_disk(request: Request, artifacts: Iterable[Artifact]) -> int:
    """The weights and the largest quant, or shards of both, from file sizes alone.

    `check` adds the gate's scratch files.
    """
    sizes = sorted(request.checkpoint.files.sizes[name] for name in request.checkpoint.weight_files)
    most_bits = 0
    for artifact in artifacts:
        number = re.search(r"\d+", artifact.mix.base if artifact.mix else "")
        if number:
            most_bits = max(most_bits, int(number[0]))
    config = read_json(request.checkpoint.files, "config.json")
    stored_bits = 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
    quant = sum(sizes) * most_bits // stored_bits
    shard = request.recipe.split_size or DEFAULT_SPLIT_SIZE
    if quant > shard and can_stream(request, artifacts):
        return sum(sizes[-2:]) + shard
    return sum(sizes) + quant
