"""Folders in which adding a file is all that it takes to add an entry."""

import pkgutil
from importlib import import_module
from types import ModuleType


def load_modules(package: str) -> list[ModuleType]:
    """Every module of the package, in the order of their names."""
    paths = import_module(package).__path__
    return [import_module(f"{package}.{module.name}") for module in pkgutil.iter_modules(paths)]
