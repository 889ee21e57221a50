"""A shared library under the names that its own headers declare."""

import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.errors import AccessError
from .declarations import Declarations


class Binding:
    """Functions, constants and types are attributes. One that this build lacks is `OldRuntimeError`."""

    def __init__(self, library: Path, headers: Iterable[Path]) -> None:
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            advice = "Install that llama.cpp again, or choose another with --runtime."
            raise AccessError(f"{library.name} does not load: {error}.", advice) from None
        self._declarations = Declarations(headers)

    def has(self, function: str) -> bool:
        return function in self._declarations.functions and hasattr(self._library, function)

    def __getattr__(self, name: str) -> Any:
        if self.has(name):
            found = self._declarations.prototype(name)((name, self._library))
        elif name in self._declarations.constants:
            found = self._declarations.constant(name)
        else:
            found = self._declarations.type(name)
        setattr(self, name, found)
        return found
