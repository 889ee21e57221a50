"""One source with its recipe and options, resolved to a commit."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil

from ..convert.quantize.plan import Mix
from ..core.documents import read_user_text
from ..core.errors import UsageError
from ..core.source import FolderFiles, SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.file_names import file_stem
from ..formats.manifest import Origin
from ..formats.quants import FILE_TYPES, UNQUANTIZED
from ..hub.files import open_repository
from ..hub.source_card import SourceCard, read_source_card
from ..recipes.catalogue import Found, find_source
from ..recipes.reader import parse_recipe
from ..recipes.schema import Recipe
from ..runtime.script import Script
from ..text.load import open_tokenizer
from ..text.trust import Trust
from ..validate.gate import check_waivers
from ..validate.vocab.probes import ProbeOptions
from .options import PathLike

VOCAB, PROJECTOR = "vocab", "mmproj"
MEMORY_SHARE = 0.75
# ggml's quantizers for these take no notice of an importance matrix.
WITHOUT_IMPORTANCE = (*UNQUANTIZED, "Q8_0")


@dataclass(frozen=True, eq=False)
class Job:
    """`recipe` has the options laid over it. `restricted` says that the source is gated or private."""

    recipe: Recipe
    recipe_name: str | None
    files: SourceFiles
    origin: Origin
    restricted: bool
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.recipe.name or self.origin.id.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return file_stem(self.name, self.recipe.mixes)

    @property
    def out(self) -> Path:
        return Path(self.options.get("out") or Path("dist", self.recipe_name or self.stem)).expanduser()

    @property
    def vocab_only(self) -> bool:
        return bool(self.options.get("vocab_only"))

    @property
    def threads(self) -> int:
        return thread_count(self.options)

    @property
    def memory(self) -> int:
        return int(self.recipe.memory or psutil.virtual_memory().total * MEMORY_SHARE)

    @cached_property
    def probes(self) -> ProbeOptions:
        corpus = self.options.get("corpus")
        return ProbeOptions(
            seed=self.options.get("seed", 0),
            corpus=corpus_texts(Path(corpus)) if corpus else (),
            deep=bool(self.options.get("deep")),
            threads=self.threads,
        )

    @cached_property
    def card(self) -> SourceCard:
        """What our own card and headers say of the model. Their base model is the source itself."""
        card, own = read_source_card(self.files), self.recipe.card
        base = own.base_model or (self.origin.id if self.origin.commit else None)
        if own.license:
            card = replace(card, license=own.license, license_name=None, license_link=None)
        return replace(card, base_model=(base,) if base else ())

    @cached_property
    def script(self) -> Script | None:
        table = self.recipe.llama_cpp
        if table.mmproj and not table.tree:
            raise UsageError("A projector is made by llama.cpp's script.", "Pass --llama-cpp DIR.")
        return Script(table.tree, table.python) if table.tree else None

    @property
    def quants(self) -> tuple[str, ...]:
        """What is to be made. A lone vocabulary and a projector count as quants."""
        if self.vocab_only:
            return (VOCAB,)
        return (*self.recipe.quant_names(), *([PROJECTOR] if self.recipe.llama_cpp.mmproj else []))

    def defines(self, quant: str) -> bool:
        return quant in (*FILE_TYPES, *self.recipe.mixes, *self.quants)

    def mix(self, quant: str) -> Mix:
        own = self.recipe.mixes.get(quant)
        return Mix(quant, own.base, own.types) if own else Mix(quant, quant)

    def uses_imatrix(self, quant: str) -> bool:
        if quant in (VOCAB, PROJECTOR):
            return False
        mix, table = self.mix(quant), self.recipe.imatrix
        return bool(table.file or table.calibration) and bool(mix.types or mix.base not in WITHOUT_IMPORTANCE)

    def open_tokenizer(self) -> AbstractContextManager[Tokenizer]:
        trust = Trust(bool(self.options.get("trust_remote_code")), self.recipe.trusted_code)
        return open_tokenizer(self.files, self.recipe.tokenizer, trust)


def thread_count(options: Mapping[str, Any]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return options.get("threads") or cores or 1


def corpus_texts(path: Path) -> tuple[str, ...]:
    """Each line alone, and each paragraph whole."""
    lines = read_user_text(path).split("\n")
    paragraphs = ("\n".join(run) for _, run in groupby(lines, key=lambda line: not line.strip()))
    texts = tuple(dict.fromkeys(text for text in (*lines, *paragraphs) if text.strip()))
    if not texts:
        raise UsageError(f"The corpus {path} is empty.", "Put your own texts in it, one or more to a line.")
    return texts


def find(source: PathLike, options: Mapping[str, Any]) -> Found:
    return find_source(os.fspath(source), Path(options["recipes"]) if options.get("recipes") else None)


def open_job(source: PathLike | Found, options: Mapping[str, Any]) -> Job:
    found = source if isinstance(source, Found) else find(source, options)
    recipe = _with_options(found.recipe, options)
    check_waivers(recipe.waivers)
    if not recipe.source:
        raise UsageError(f"The recipe {found.name} has no source of its own.", "Run `ggufpress republish`.")
    if found.folder:
        if recipe.revision:
            raise UsageError(
                f"{recipe.source} is a folder, so it has no revisions.", "Leave the revision out."
            )
        return Job(
            recipe, found.name, FolderFiles(found.folder), Origin(id=found.folder.name), False, options
        )
    files = open_repository(recipe.source, recipe.revision)
    return Job(
        recipe, found.name, files, Origin(id=files.label, commit=files.commit), files.restricted, options
    )


def _with_options(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    def given(**keys: str) -> dict[str, Any]:
        return {key: options[name] for key, name in keys.items() if options.get(name) not in (None, False)}

    data = recipe.model_dump(exclude_unset=True)
    data |= given(revision="revision", split_size="split_size", memory="memory")
    data["quants"] = recipe.quant_names(tuple(options.get("quants", ())))
    if matrix := given(file="imatrix", calibration="calibration"):
        data["imatrix"] = data.get("imatrix", {}) | {"file": None, "calibration": None} | matrix
    tables = {
        "waivers": dict(options.get("waivers", {})),
        "llama_cpp": given(tree="llama_cpp", python="llama_cpp_python"),
        "destination": given(private="private", allow_public="allow_public"),
    }
    return parse_recipe(data | {name: data.get(name, {}) | more for name, more in tables.items()}, "options")
