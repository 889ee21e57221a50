"""One task a model on a Dask scheduler. Workers share no disk with us, and use their own Hub tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..core import events
from ..core.errors import AccessError, GgufpressError, UsageError, system_errors_explained
from ..core.files import scratch_folder, write_file
from ..formats.outcomes import Task
from ..recipes.catalogue import Found
from ..recipes.options import Options
from .release.destinations import hub_repo
from .tasks import blank_task, failed_task

LOCAL = "local"
LOOPBACK = "127.0.0.1"
LOCAL_WORKERS = 2
CONNECT_SECONDS = 30
WORKER_SECONDS = 120
# The keys of a recipe that name files. Their bytes travel with the task.
FILE_KEYS = (
    ("imatrix", "file"),
    ("imatrix", "calibration"),
    ("quality", "text"),
    ("chat", "template"),
    ("card", "layout"),
)

Action = Callable[[Found, Options], Task]
Attachments = Mapping[tuple[str, str], tuple[str, bytes]]


def run_on_cluster(address: str, action: Action, models: Sequence[Found], options: Options) -> list[Task]:
    """Dask runs a lost worker's task again. That makes no second commit: a rerun finds the first one."""
    if not find_spec("distributed"):
        raise UsageError("--cluster needs Dask.", "Install ggufpress with its `cluster` extra.")
    from distributed import Event

    with connect(address) as client:
        _require_workers(client)
        cancelled = Event(client=client)
        futures = [_submit(client, address, action, found, options, cancelled.name) for found in models]
        tasks: list[Task] = []
        try:
            with events.step("Publishing on the cluster", len(models)) as advance:
                for found, future in zip(models, futures, strict=True):
                    tasks.append(future if isinstance(future, Task) else _result(found, future))
                    advance(1)
        except KeyboardInterrupt:
            # Dask cannot stop a task that has begun, so each looks at this between its steps.
            cancelled.set()
            unfinished = ", ".join(found.recipe.source for found in models[len(tasks) :])
            events.warn(
                f"The workers stop before their next step. Of {unfinished}, "
                "any that had reached its commit is "
                "published: `ggufpress watch` shows which."
            )
            raise
        return tasks


def _require_workers(client: Any) -> None:
    if client.nthreads():
        return
    events.note(f"The scheduler has no workers. Waiting {WORKER_SECONDS} s for one.")
    try:
        client.wait_for_workers(1, timeout=WORKER_SECONDS)
    except TimeoutError:
        raise AccessError(
            "The scheduler has no workers.",
            f"Start one with `dask worker {client.scheduler.address} --nthreads 1`.",
        ) from None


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


def _submit(client: Any, address: str, action: Action, found: Found, options: Options, cancelled: str) -> Any:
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
    return client.submit(_work, action, found, options, attachments, cancelled, pure=False)


def _result(found: Found, future: Any) -> Task:
    try:
        task: Task = future.result()
    except Exception as error:  # Whatever ended the task there must not end the others here.
        lost = AccessError(f"The cluster lost the task: {error}", "See the workers' logs, then run it again.")
        return failed_task(blank_task(found), lost)
    return task


def _work(action: Action, found: Found, options: Options, attachments: Attachments, cancelled: str) -> Task:
    from distributed import Event, get_client

    signal = Event(cancelled, client=get_client())

    def stop_if_cancelled(event: events.Event) -> None:
        if event.kind == "start" and signal.is_set():
            raise AccessError("The run was interrupted.")

    with events.listening(stop_if_cancelled), scratch_folder() as scratch:
        recipe = found.recipe
        for (table, key), (name, data) in attachments.items():
            path = Path(scratch, key, name)
            path.parent.mkdir()
            write_file(path, data)
            recipe = recipe.model_copy(update={table: getattr(recipe, table).model_copy(update={key: path})})
        return action(replace(found, recipe=recipe), options)
