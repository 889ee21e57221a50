"""The models that recipes cover, each as a task whose failure stops no other."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..core import events
from ..core.errors import GgufpressError, UsageError, system_errors_explained
from ..formats.outcomes import Survey, Task
from ..hub.listing import matching_models
from ..recipes.catalogue import Found, find_source, load_found, recipe_paths
from ..recipes.options import Options
from .release.destinations import destination_address, hub_repo
from .request import Request, resolve


def find_models(names: Sequence[str], options: Options) -> list[Found | Task]:
    """Each recipe's own source, then its matches. A recipe that cannot be read is a failed task."""
    paths = {} if names else recipe_paths(options.recipes)
    results: list[Found | Task] = []
    for name in names or paths:
        try:
            found = load_found(paths[name]) if paths else find_source(name, options.recipes)
            if found.recipe.destination.to:
                results += [found] if found.recipe.source else []
                results += _matches(found)
            elif names:
                raise UsageError(f"{name} has no destination.", "Set destination.to in its recipe.")
        except GgufpressError as error:
            results.append(failed_task(Task(recipe=name, source="", status="failed"), error))
    if not results:
        events.note("No recipe has a destination, so there is nothing to keep current.")
    return list(_without_repeats(results))


def _matches(found: Found) -> Iterator[Found]:
    """A match is another model: it gets no trust, no consent, and nothing that names the recipe's source.

    A private model matches only if its release would be private. Even its name would else reach a CI log.
    """
    recipe = found.recipe
    card = recipe.card.model_copy(
        update=dict.fromkeys(("base_model", "license", "license_name", "license_link"))
        | {"license_files": ()}
    )
    destination = recipe.destination.model_copy(update={"allow_public": False})
    inherited: dict[str, Any] = dict.fromkeys(("revision", "name", "base", "checkpoint"))
    inherited |= {"trusted_code": {}, "card": card, "destination": destination, "requantize": False}
    is_private = destination.private or not hub_repo((destination.to or "").replace("{name}", "name"))
    for pattern in recipe.watch:
        for repo in matching_models(pattern.author, pattern.pattern, with_private=is_private):
            yield replace(
                found,
                recipe=recipe.model_copy(update=inherited | {"source": repo}),
                folder=None,
                gguf=None,
                matched=True,
            )


def _without_repeats(results: Sequence[Found | Task]) -> Iterator[Found | Task]:
    """A model's own recipe comes before any that only matches it."""
    taken = {r.recipe.source.lower() for r in results if isinstance(r, Found) and not r.matched}
    for result in results:
        if isinstance(result, Task) or not result.matched:
            yield result
        elif result.recipe.source.lower() not in taken:
            taken.add(result.recipe.source.lower())
            yield result


def run_task(found: Found, options: Options, action: Callable[[Request, Task], Task]) -> Task:
    """One model's failure is its own result, and stops no other."""
    task = blank_task(found)
    try:
        with system_errors_explained():
            request = resolve(found, options, publishing=True)
            task = task.model_copy(update={"destination": destination_address(request)})
            with request.in_runtime():
                return action(request, task)
    except GgufpressError as error:
        return failed_task(task, error)
    except Exception as error:
        where = traceback.format_exception(error)[-2].splitlines()[0].strip()
        return failed_task(
            task, GgufpressError(f"A bug in ggufpress: {error!r}", f"Please report it. {where}")
        )


def blank_task(found: Found) -> Task:
    recipe = found.recipe
    return Task(
        recipe=found.name or "",
        source=recipe.source,
        runner=recipe.runner,
        matched=found.matched,
        status="stale",
    )


def failed_task(task: Task, error: GgufpressError) -> Task:
    return task.model_copy(update={"status": "failed", "error": str(error), "exit_code": error.exit_code})


def sort_tasks(tasks: Sequence[Task]) -> Survey:
    return Survey(**{status: tuple(t for t in tasks if t.status == status) for status in Survey.model_fields})
