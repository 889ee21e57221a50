"""Which llama.cpp is in use. A child process learns that from its environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from ..formats.runtime_names import PIN, TAG
from .install import Runtime, find_runtime

VARIABLE = "GGUFPRESS_RUNTIME"

_current: ContextVar[Runtime | None] = ContextVar("runtime", default=None)
_gpu_layers: ContextVar[int | None] = ContextVar("gpu_layers", default=None)


def places_in_environment() -> tuple[str, ...]:
    listed = os.environ.get(VARIABLE, "").split(os.pathsep)
    return tuple(filter(None, listed))


def choose_runtimes(given: Sequence[str], in_recipe: Sequence[str] = ()) -> tuple[Runtime, ...]:
    """The option's, else the environment's, else the recipe's, else the pin. Each build comes once."""
    runtimes: dict[str, Runtime] = {}
    named = given or places_in_environment()
    for runtime in map(find_runtime, named) if named else map(_of_recipe, in_recipe or [PIN]):
        runtimes.setdefault(runtime.name, runtime)
    return tuple(runtimes.values())


def _of_recipe(place: str) -> Runtime:
    """A recipe also runs on machines that nobody has set up, so a release that it names is fetched."""
    if not TAG.fullmatch(place):
        return find_runtime(place)
    from .releases import add_runtime  # It imports an HTTP client, which no child process needs.

    return add_runtime(place)[1]


def current_runtime() -> Runtime:
    return _current.get() or _default((*places_in_environment(), PIN)[0])


def gpu_layers() -> int | None:
    """For importance matrices and for quality, if the user gave a number. Proofs never leave the CPU."""
    return _gpu_layers.get()


@contextmanager
def using(runtime: Runtime, gpu_layers: int | None = None) -> Iterator[None]:
    chosen = _current.set(runtime)
    layers = _gpu_layers.set(gpu_layers)
    try:
        yield
    finally:
        _current.reset(chosen)
        _gpu_layers.reset(layers)


_default = cache(find_runtime)
