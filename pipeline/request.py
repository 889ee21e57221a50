"""What a command was asked to do with one model. It is made once, and every stage reads it."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..core.errors import UsageError
from ..core.overlay import AdaptedFiles
from ..formats.file_names import file_stem, names_gguf
from ..formats.gguf_set import GgufSet
from ..formats.header import TensorInfo
from ..formats.source_card import SourceCard
from ..recipes.catalogue import Found, find_source
from ..recipes.merge import with_options
from ..recipes.options import Options, PathLike
from ..recipes.schema import OWN_DRAFT, Recipe
from ..runtime.choice import choose_runtimes, using
from ..runtime.install import Runtime
from ..validate.gate import require_known_checks
from .checkpoint import Checkpoint, open_checkpoint, open_gguf
from .converter import ConverterChoice, choose_converter
from .gate_settings import GateSettings, gate_settings
from .model_card import described, lineage_of
from .overrides import read_own_template


@dataclass(frozen=True, eq=False)
class Request:
    """`recipe` is that of `found`, with the `options` laid over it.

    What follows from these is worked out when it is first read, since `count` and `init` need little of it.
    """

    recipe: Recipe
    found: Found
    options: Options
    checkpoint: Checkpoint
    publishing: bool = False

    @property
    def name(self) -> str:
        return self.recipe.name or self.checkpoint.name

    @property
    def stem(self) -> str:
        """How the names of its files begin."""
        return file_stem(self.name, self.recipe.mixes)

    @property
    def out(self) -> Path:
        """The build folder."""
        return (self.options.out or Path("dist", self.found.name or self.stem)).expanduser()

    @cached_property
    def card(self) -> SourceCard:
        checkpoint, adapter_only = self.checkpoint, self.options.adapter_only
        named_base = self.recipe.card.base_model
        place = checkpoint.beside or checkpoint.place
        lineage = lineage_of(place, checkpoint.base, named_base, adapter_only=adapter_only)
        return described(checkpoint.files, self.recipe, lineage, adapter_only=adapter_only)

    @cached_property
    def own_template(self) -> str | None:
        path = self.recipe.chat.template
        return read_own_template(path) if path else None

    @cached_property
    def gate(self) -> GateSettings:
        return gate_settings(self.recipe, self.options, publishing=self.publishing)

    @cached_property
    def converter(self) -> ConverterChoice:
        if self.checkpoint.gguf:
            return ConverterChoice(None, None)
        files, table = self.checkpoint.files, self.recipe.llama_cpp
        return choose_converter(files, table, self.runtimes[0], vocab_only=self.options.vocab_only)

    @cached_property
    def runtimes(self) -> tuple[Runtime, ...]:
        """The first makes the files, and all judge them."""
        return choose_runtimes(self.options.runtime, self.recipe.runtime)

    @cached_property
    def layouts(self) -> dict[str, tuple[TensorInfo, ...]]:
        """By the name of each mix that copies a GGUF file's types, that file's tensors."""
        mixes = self.recipe.mixes.items()
        return {name: open_gguf(mix.types_file).header.tensors for name, mix in mixes if mix.types_file}

    @cached_property
    def draft(self) -> "Request | GgufSet | None":
        """The other model that the recipe names as a draft. A GGUF file is taken as it is."""
        named = self.recipe.draft
        if not named or named == OWN_DRAFT:
            return None
        if names_gguf(named):
            return open_gguf(named)
        options = Options(
            quants=("Q8_0",),
            text_only=True,
            threads=self.options.threads,
            memory=self.recipe.memory,
            recipes=self.options.recipes,
            runtime=[runtime.place for runtime in self.runtimes],
            waivers=self.recipe.waivers,
        )
        return resolve(named, options)

    def in_runtime(self) -> AbstractContextManager[None]:
        return using(self.runtimes[0], self.options.gpu_layers)


def resolve(source: PathLike | Found, options: Options, *, publishing: bool = False) -> Request:
    """Find the recipe, lay the options over it, and resolve its revision to a commit."""
    found = source if isinstance(source, Found) else find_source(os.fspath(source), options.recipes)
    recipe = with_options(found.recipe, options)
    require_known_checks(recipe.waivers, "waive")
    require_known_checks(options.require, "require")
    for name in options.require:
        if name in recipe.waivers:
            raise UsageError(f"The check {name} is both required and waived.", "Leave one of the two out.")
    checkpoint = open_checkpoint(found, recipe)
    if options.adapter_only and not isinstance(checkpoint.files, AdaptedFiles):
        raise UsageError(f"{checkpoint.place.label} is not an adapter.", "Leave out --adapter-only.")
    return Request(recipe, found, options, checkpoint, publishing)
