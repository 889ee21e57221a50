"""Whether a model goes through llama.cpp's converter, and through which one."""

from dataclasses import dataclass

from ..convert.mapping.families import unmapped_because
from ..core.errors import SourceError, UsageError
from ..core.source import SourceFiles
from ..recipes.schema import LlamaCppTable
from ..runtime.converter import converter_tree
from ..runtime.install import Runtime
from ..runtime.script import Script
from ..validate.checks.source_outputs import NO_TORCH
from ..validate.gate import is_installed


@dataclass(frozen=True)
class ConverterChoice:
    """For the text model. `native_refusal` says why ggufpress cannot map it, if it cannot."""

    native_refusal: SourceError | None
    script: Script | None


def choose_converter(
    files: SourceFiles, table: LlamaCppTable, runtime: Runtime, *, vocab_only: bool
) -> ConverterChoice:
    """The runtime's own converter is taken only where one is needed, as files depend on its code."""
    refusal = None if vocab_only else unmapped_because(files)
    recipe_names_one = bool(table.tree)
    is_needed = refusal is not None
    can_run = bool(table.python) or is_installed("torch")
    if recipe_names_one or (is_needed and can_run):
        return ConverterChoice(refusal, find_converter(table, runtime))
    return ConverterChoice(refusal, None)


def find_converter(table: LlamaCppTable, runtime: Runtime) -> Script:
    if not (table.tree or table.python or is_installed("torch")):
        raise UsageError("That needs llama.cpp's converter.", NO_TORCH)
    return Script(table.tree or converter_tree(runtime), table.python)
