"""`republish`: publish every model that is stale, here or on a cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from ..core import events
from ..core.errors import UsageError, system_errors_explained
from ..core.files import scratch_folder
from ..formats.file_names import file_stem
from ..formats.outcomes import Survey, Task
from ..recipes.catalogue import Found
from .blueprint import open_blueprint
from .cluster import run_on_cluster
from .disk import file_sizes
from .job import Job
from .options import RepublishOptions, reject_unknown
from .publishing import publish_job
from .watching import Options, find_models, judged, run_task, sort_tasks


@system_errors_explained()
def republish(names: Sequence[str] = (), **options: Unpack[RepublishOptions]) -> Survey:
    """A model that fails is listed in `failed`, and the others go on. `out` holds a folder for each model."""
    reject_unknown(options, RepublishOptions)
    results = find_models(names, options)
    tasks = [result for result in results if isinstance(result, Task)]
    models = [result for result in results if isinstance(result, Found)]
    if only := options.get("only"):
        models = [found for found in models if found.recipe.source.lower() == only.lower()]
        if not models and not tasks:
            raise UsageError(f"No recipe here covers {only}.", "`ggufpress watch` lists the models.")
    if options.get("dry_run"):
        tasks += [run_task(found, options, _forecast) for found in models]
    elif address := options.get("cluster"):
        tasks += run_on_cluster(address, publish_model, models, options)
    else:
        tasks += [publish_model(found, options) for found in models]
    return sort_tasks(tasks)


def publish_model(found: Found, options: Options) -> Task:
    name = file_stem(found.recipe.source) if found.matched or not found.name else found.name
    events.note(f"{found.recipe.source} ({found.name}):")
    return run_task(found, {**options, "out": Path(options.get("out") or "dist", name)}, _publish)


def _publish(job: Job, task: Task) -> Task:
    publication = publish_job(job)
    status = "published" if publication.url else "current"
    return task.model_copy(update={"status": status, "reasons": publication.reasons, "url": publication.url})


def _forecast(job: Job, task: Task) -> Task:
    task, stale = judged(job, task)
    if not stale.redo:
        return task
    with scratch_folder() as scratch, open_blueprint(job, scratch) as blueprint:
        planned = blueprint.plan(tuple(stale.redo)).values()
    return task.model_copy(
        update={"files": {n: size for files in planned for n, size in file_sizes(files).items()}}
    )
