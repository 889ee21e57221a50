"""`republish`: publish every model that is stale, here or on a cluster."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core import events
from ...core.errors import UsageError, system_errors_explained
from ...formats.file_names import file_stem
from ...formats.findings import caveat, untried_engine
from ...formats.outcomes import Survey, Task
from ...recipes.catalogue import Found
from ...recipes.options import Options, parse_options
from ..cluster import run_on_cluster
from ..request import Request
from ..stages.run import run
from ..tasks import find_models, run_task, sort_tasks
from .watch import look_at


@system_errors_explained()
def republish(names: Sequence[str] = (), **options: Any) -> Survey:
    """A model that fails is listed in `failed`, and the others go on. `out` holds a folder for each model."""
    parsed = parse_options(options, "republish")
    results = find_models(names, parsed)
    tasks = [result for result in results if isinstance(result, Task)]
    models = [result for result in results if isinstance(result, Found)]
    if parsed.only:
        models = [found for found in models if found.recipe.source.lower() == parsed.only.lower()]
        if not models and not tasks:
            raise UsageError(f"No recipe here covers {parsed.only}.", "`ggufpress watch` lists the models.")
    if parsed.dry_run:
        tasks += [run_task(found, parsed, partial(look_at, with_sizes=True)) for found in models]
    elif parsed.cluster:
        tasks += run_on_cluster(parsed.cluster, publish_model, models, parsed)
    else:
        tasks += [publish_model(found, parsed) for found in models]
    return sort_tasks(tasks)


def publish_model(found: Found, options: Options) -> Task:
    name = file_stem(found.recipe.source) if found.matched or not found.name else found.name
    events.note(f"{found.recipe.source} ({found.name}):")
    return run_task(found, replace(options, out=Path(options.out or "dist", name)), _publish)


def _publish(request: Request, task: Task) -> Task:
    result = run(request, to=task.destination)
    report = result.manifest.report
    if result.url and report:
        for sentence in filter(None, (caveat(report), untried_engine(report))):
            events.warn(sentence)
    status = "published" if result.url else "current"
    return task.model_copy(update={"status": status, "reasons": result.reasons, "url": result.url})
