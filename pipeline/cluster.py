"""One task a model on a Dask scheduler. Workers share no disk with us, and use their own Hub tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..core import events
from ..core.errors import AccessError, GgufpressError, UsageError, system_errors_explained
from ..core.files import scratch_folder
from ..formats.outcomes import Task
from ..recipes.catalogue import Found
from .options import Options
from .release.destinations import hub_repo
from .tasks import blank_task, failed_task

LOCAL = "local"
LOOPBACK = "127.0.0.1"
LOCAL_WORKERS = 2
CONNECT_SECONDS = 30
# The keys of a recipe that name files. Their bytes travel with the task.
FILE_KEYS = (("imatrix", "file"), ("imatrix", "calibration"), ("quality", "text"))

Action = Callable[[Found, Options], Task]
Attachments = Mapping[tuple[str, str], tuple[str, bytes]]


def run_on_cluster(address: str, action: Action, models: Sequence[Found], options: Options) -> list[Task]:
    """Dask runs a lost worker's task again. That makes no second commit: a rerun finds the first one."""
    if not find_spec("distributed"):
        raise UsageError("--cluster needs Dask.", "Install ggufpress with its `cluster` extra.")
    with connect(address) as client:
        futures = [_submit(client, address, action, found, options) for found in models]
        with events.step("Publishing on the cluster", len(models)) as advance:
            tasks = []
            for found, future in zip(models, futures, strict=True):
                tasks.append(future if isinstance(future, Task) else _result(found, future))
                advance(1)
            return tasks


@contextmanager
def connect(address: str) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        if address == LOCAL:
            # The scheduler opens an HTTP port even without a dashboard, by default on every interface.
            ports = {"dashboard_address": f"{LOOPBACK}:0", "worker_dashboard_address": f"{LOOPBACK}:0"}
            cluster = LocalCluster(
                host=LOOPBACK, n_workers=LOCAL_WORKERS, threads_per_worker=1, memory_limit=None, **ports
            )
            address = stack.enter_context(cluster).scheduler_address
        try:
            client = stack.enter_context(Client(address, timeout=CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise AccessError(
                f"No Dask scheduler answers at {address}: {error}",
                "Give its address, such as tcp://HOST:8786, or `local`.",
            ) from error
        yield client


def _submit(client: Any, address: str, action: Action, found: Found, options: Options) -> Any:
    try:
        with system_errors_explained():
            to = (found.recipe.destination.to or "").replace("{name}", "name")
            if address != LOCAL and (found.folder or not hub_repo(to)):
                raise UsageError(
                    "Workers share no disk, so the source and the destination must be on the Hub.",
                    "Publish this recipe without --cluster.",
                )
            paths = {(table, key): getattr(getattr(found.recipe, table), key) for table, key in FILE_KEYS}
            attachments = {place: (path.name, path.read_bytes()) for place, path in paths.items() if path}
    except GgufpressError as error:
        return failed_task(blank_task(found), error)
    return client.submit(_work, action, found, options, attachments, pure=False)


def _result(found: Found, future: Any) -> Task:
    try:
        task: Task = future.result()
    except Exception as error:  # Whatever ended the task there must not end the others here.
        lost = AccessError(f"The cluster lost the task: {error}", "See the workers' logs, then run it again.")
        return failed_task(blank_task(found), lost)
    return task


def _work(action: Action, found: Found, options: Options, attachments: Attachments) -> Task:
    with scratch_folder() as scratch:
        recipe = found.recipe
        for (table, key), (name, data) in attachments.items():
            path = Path(scratch, key, name)
            path.parent.mkdir()
            path.write_bytes(data)
            recipe = recipe.model_copy(update={table: getattr(recipe, table).model_copy(update={key: path})})
        return action(replace(found, recipe=recipe), options)
