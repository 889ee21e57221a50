"""Tensors that are read from the source when they are used, and forgotten afterwards. This imports torch.

transformers loads these as it would any others. Whatever it does to rename, stack or turn them is noted, and
done again at each reading. So a model of any size takes the memory of one weight, or of one expert.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..core.turns import shared

# These give the same values again.
ALIASING = ("alias", "detach")
# These only move values about. While a model is loaded, they are noted and not carried out.
MOVING = (
    "clone", "_to_copy", "stack", "cat", "transpose", "t", "permute", "view", "_unsafe_view", "slice",
    "select", "split", "split_with_sizes", "unbind", "unsqueeze", "squeeze",
)  # fmt: skip
VIEWS = ("view", "_unsafe_view")

_is_loading = False


@dataclass(eq=False)
class Origin:
    """`rows` reads a range of the first axis, where that is possible without reading the whole."""

    whole: Callable[[], Any]
    rows: Callable[[int, int], Any] | None = None


class Unread(torch.Tensor):  # type: ignore[misc]
    origin: Origin
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Sequence[int], dtype: Any, origin: Origin) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device="cpu")
        tensor.origin = origin
        return tensor

    def __init__(self, shape: Sequence[int], dtype: Any, origin: Origin) -> None:
        pass

    def __repr__(self) -> str:
        return f"Unread{tuple(self.shape)}"

    def __deepcopy__(self, _: object) -> Any:
        """peft copies a module in order to change it."""
        return torch.nn.Parameter(self.read().clone(), requires_grad=False)

    def read(self) -> Any:
        return shared(self.origin, self.origin.whole)

    @classmethod
    def __torch_dispatch__(
        cls,
        operation: Any,
        _: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name, first, options = operation.overloadpacket.__name__, arguments[0], options or {}
        if name in ALIASING:
            return Unread(first.shape, first.dtype, first.origin)
        if _is_loading and name in MOVING:
            return _noted(operation, arguments, options)
        if isinstance(first, Unread):
            rows = first.origin.rows
            if rows and name == "select" and first.ndim == 3 and arguments[1] == 0:
                expert = arguments[2] % len(first)
                return shared(first.origin, partial(rows, expert, expert + 1), expert)[0]
            if rows and name == "embedding":
                return _looked_up(rows, arguments[1])
            if operation._schema.is_mutable:  # From now on, it stays in memory.
                kept = first.origin.whole()
                first.origin.whole, first.origin.rows = lambda: kept, None
                operation(kept, *tree_map_only(Unread, Unread.read, arguments[1:]), **options)
                return first
        return operation(*tree_map_only(Unread, Unread.read, arguments), **options)


@contextmanager
def loading() -> Iterator[None]:
    global _is_loading
    _is_loading = True
    try:
        yield
    finally:
        _is_loading = False


def _looked_up(rows: Callable[[int, int], Any], ids: Any) -> Any:
    tokens, places = ids.unique(return_inverse=True)
    return torch.cat([rows(token, token + 1) for token in tokens.tolist()])[places]


def _noted(operation: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The result of the operation, or the list of its results, still unread."""
    name = operation.overloadpacket.__name__

    def run(read: Callable[[Unread], Any], number: int | None, given: Sequence[Any] = arguments) -> Any:
        result = operation(*tree_map_only(Unread, read, given), **options)
        return (result if number is None else result[number]).contiguous()

    def rows(number: int | None, start: int, stop: int) -> Any:
        if name == "stack":
            return run(lambda part: part.origin.whole(), number, [arguments[0][start:stop]])
        if name == "cat" and _is_along_rows(arguments):
            return _rows_of_joined(arguments[0], start, stop)
        given = [arguments[0], [stop - start, *found.shape[1:]]] if name in VIEWS else arguments
        return run(lambda part: part.origin.rows(start, stop), number, given)  # type: ignore[misc]

    def unread(example: Any, number: int | None) -> Unread:
        origin = Origin(partial(run, lambda part: part.origin.whole(), number))
        if _works_by_rows(name, arguments, example):
            origin.rows = partial(rows, number)
        return Unread(example.shape, example.dtype, origin)

    without_values = tree_map_only(torch.Tensor, _without_values, arguments)
    found = operation(*without_values, **{key: value for key, value in options.items() if key != "device"})
    if isinstance(found, torch.Tensor):
        return unread(found, None)
    return [unread(example, number) for number, example in enumerate(found)]


def _without_values(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _is_along_rows(arguments: Sequence[Any]) -> bool:
    return list(arguments[1:]) in ([], [0])


def _rows_of_joined(parts: Sequence[Any], start: int, stop: int) -> Any:
    pieces = []
    for part in parts:
        if start < len(part) and stop > 0:
            pieces.append(part.origin.rows(max(start, 0), min(stop, len(part))))
        start, stop = start - len(part), stop - len(part)
    return torch.cat(pieces)


def _works_by_rows(name: str, arguments: Sequence[Any], result: Any) -> bool:
    """Whether some rows of the result need only the same rows of the arguments."""
    if name == "stack":
        return _is_along_rows(arguments)
    parts = arguments[0] if name == "cat" else arguments[:1]
    if not all(isinstance(part, Unread) and part.origin.rows for part in parts):
        return False
    if name in VIEWS:
        return bool(result.shape[:1] == parts[0].shape[:1])
    if name == "cat" and _is_along_rows(arguments):
        return True
    axes = {"cat": arguments[1:2], "transpose": arguments[1:3], "split": arguments[2:3]}
    if name in axes:
        return all(axis % parts[0].ndim for axis in axes[name] or [0])
    return name in ("clone", "_to_copy")
