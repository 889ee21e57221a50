"""A source at one commit, with its recipe and the command's options: where every command begins."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import cast

import psutil

from ..convert.checkpoint.adapter import ADAPTER_CONFIG, AdaptedFiles
from ..convert.checkpoint.parts import sees
from ..convert.checkpoint.ranking import RANKING_TASK, is_reranker
from ..convert.checkpoint.select import config_files, weight_files
from ..convert.mapping.families import map_model, unmapped_because
from ..convert.mapping.vision import tower_mapping
from ..convert.script.conversion import script_model
from ..convert.vocab.size import list_tokens, tokens_in_use
from ..core import events
from ..core.digests import digest_of
from ..core.documents import read_json, read_user_text
from ..core.errors import SourceError, UsageError
from ..core.overlay import origin_of
from ..core.source import FolderFiles, SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.file_names import file_stem
from ..formats.manifest import Origin
from ..formats.mapped import MappedModel
from ..formats.quants import fitted_name
from ..formats.source_card import SourceCard
from ..hub.files import HubFiles, open_repository
from ..recipes.catalogue import Found, find_source
from ..recipes.quant_tables import PUBLISHED_TOKENS
from ..recipes.reader import parse_recipe
from ..recipes.schema import Recipe
from ..runtime.choice import choose_runtimes, using
from ..runtime.converter import converter_tree
from ..runtime.install import Runtime
from ..runtime.library import gpu_name
from ..runtime.script import Script
from ..text.chat.roles import Roles, find_roles, rendered_chats
from ..text.load import open_tokenizer
from ..text.tokenizer_files import refuse_miscased, tokenizer_files
from ..text.trust import Trust
from ..validate.checks.source_outputs import NO_TORCH
from ..validate.gate import is_installed, require_known_checks
from ..validate.subject import Subject
from ..validate.vocab.probes import ProbeOptions
from .fine_tune import Base, as_trained, new_tokens
from .model_card import described, lineage_of
from .options import Options, PathLike
from .overrides import changed_chats, overrides_in_words, read_own_template

MEMORY_SHARE = 0.75


@dataclass(frozen=True, eq=False)
class Source:
    """`recipe` is that of `found`, with the options laid over it.

    `place` is the folder or repository as it was named, and `files` the checkpoint that it stands for.
    """

    recipe: Recipe
    found: Found
    options: Options
    place: FolderFiles | HubFiles
    files: SourceFiles
    origin: Origin
    publishing: bool = False
    base: Base | None = None
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.recipe.name or self.origin.id.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return file_stem(self.name, self.recipe.mixes)

    @property
    def out(self) -> Path:
        return (self.options.out or Path("dist", self.found.name or self.stem)).expanduser()

    @property
    def memory(self) -> int:
        return int(
            self.recipe.memory or self.options.machine_memory or psutil.virtual_memory().total * MEMORY_SHARE
        )

    @property
    def sets_depth(self) -> bool:
        return "tokens" in self.recipe.quality.model_fields_set

    @property
    def quality_tokens(self) -> int:
        return PUBLISHED_TOKENS if self.publishing and not self.sets_depth else self.recipe.quality.tokens

    @cached_property
    def probes(self) -> ProbeOptions:
        options = self.options
        corpus = corpus_texts(options.corpus) if options.corpus else ()
        return ProbeOptions(options.seed, corpus, bool(options.deep), threads=options.thread_count)

    @cached_property
    def card(self) -> SourceCard:
        adapter_only = self.options.adapter_only
        lineage = lineage_of(self.place, self.base, self.recipe.card.base_model, adapter_only=adapter_only)
        return described(self.files, self.recipe, lineage, adapter_only=adapter_only)

    @cached_property
    def runtimes(self) -> tuple[Runtime, ...]:
        """The first produces, and all judge."""
        return choose_runtimes(self.options.runtime, self.recipe.runtime)

    def in_runtime(self) -> AbstractContextManager[None]:
        return using(self.runtimes[0], self.options.gpu_layers)

    @cached_property
    def native_refusal(self) -> SourceError | None:
        return None if self.options.vocab_only else unmapped_because(self.files)

    @cached_property
    def script(self) -> Script | None:
        """For the text model.

        The runtime's own is taken only where one is needed, as files depend on its code.
        """
        table = self.recipe.llama_cpp
        is_needed = table.mmproj or (self.native_refusal and (table.python or is_installed("torch")))
        return self.converter() if table.tree or is_needed else None

    def converter(self) -> Script:
        table = self.recipe.llama_cpp
        if not (table.tree or table.python or is_installed("torch")):
            raise UsageError("That needs llama.cpp's converter.", NO_TORCH)
        return Script(table.tree or converter_tree(self.runtimes[0]), table.python)

    @property
    def wants_projector(self) -> bool:
        if self.recipe.text_only:
            return False
        return bool(self.recipe.projector or self.recipe.llama_cpp.mmproj) or sees(self.files)

    @property
    def projector_type(self) -> str:
        return self.recipe.projector or self.recipe.llama_cpp.mmproj or "F16"

    @property
    def projector_by_script(self) -> bool:
        return bool(self.recipe.llama_cpp.mmproj) or not tower_mapping(self.files)

    @cached_property
    def weights_digest(self) -> str:
        """No weight is downloaded for it."""
        digest, files = self._digest_of(weight_files(self.files)), self.files
        if not isinstance(files, AdaptedFiles):
            return digest
        return digest_of(
            digest, [files.adapter.digest(name) for name in (ADAPTER_CONFIG, files.adapter_weights)]
        )

    @cached_property
    def config_digest(self) -> str:
        digest = self._digest_of(config_files(self.files.sizes))
        is_qwen3 = read_json(self.files, "config.json").get("model_type") == "qwen3"
        return digest_of(digest, RANKING_TASK) if is_qwen3 and is_reranker(self.files) else digest

    @cached_property
    def tokenizer_digest(self) -> str:
        return self._digest_of({*tokenizer_files(self.files.sizes)} - {*config_files(self.files.sizes)})

    @property
    def trust(self) -> Trust:
        return Trust(self.options.trust_remote_code, self.recipe.trusted_code)

    @cached_property
    def own_template(self) -> str | None:
        return read_own_template(path) if (path := self.recipe.chat.template) else None

    def open_tokenizer(self) -> AbstractContextManager[Tokenizer]:
        return open_tokenizer(self.files, self.recipe.tokenizer, self.trust, self.own_template)

    @contextmanager
    def open_subject(self, scratch: Path) -> Iterator[Subject]:
        """What the gate needs to know of this source. The command adds the files to judge."""
        with self.open_tokenizer() as tokenizer:
            roles = find_roles(self.files, tokenizer, self.recipe.chat, self.recipe.infill)
            probes = replace(self.probes, chats=rendered_chats(tokenizer, roles))
            recipe, token_notes = self._with_new_tokens(tokenizer, roles)
            changes = changed_chats(self.files, tokenizer, roles) if self.own_template else ()
            yield Subject(
                self.files,
                tokenizer,
                roles,
                recipe,
                probes,
                scratch,
                self.memory,
                self.quality_tokens,
                self.options.kernels,
                other_runtimes=self.runtimes[1:],
                runtime_notes=(
                    *self.notes,
                    *token_notes,
                    *overrides_in_words(recipe, changes),
                    *self._gpu_notes(),
                ),
                changed_chats=changes,
                base=self.base.files if self.base else None,
                map_excerpt=lambda files, folder: script_model(
                    cast(Script, self.script), files, folder, outline=True
                ),
                trust=self.trust,
            )

    def _with_new_tokens(self, tokenizer: Tokenizer, roles: Roles) -> tuple[Recipe, list[str]]:
        """A special token that a fine-tune adds, and no template writes, is meant to be seen in answers."""
        if not self.base or not (added := new_tokens(tokenizer, self.base)):
            return self.recipe, []
        notes = [f"The fine-tune adds the tokens {list_tokens(tokenizer, [token.id for token in added])}."]
        table = self.recipe.tokenizer
        markup = {*tokens_in_use(tokenizer, roles.tokens), *tokenizer.special_ids.values()}
        shown = [t for t in added if t.special and t.id not in markup and t.text not in table.token_types]
        if shown:
            notes.append(
                f"Answers show {list_tokens(tokenizer, [t.id for t in shown])}, "
                "although the source calls that special."
            )
        table = table.model_copy(update={"visible": (*table.visible, *(token.text for token in shown))})
        return self.recipe.model_copy(update={"tokenizer": table}), notes

    def _gpu_notes(self) -> tuple[str, ...]:
        if not (layers := self.options.gpu_layers):
            return ()
        where = f"{'all' if layers < 0 else f'up to {layers}'} layers on {gpu_name()}"
        return (f"Quality and any new importance matrix were computed with {where}. Proofs ran on the CPU.",)

    def try_mapping(self) -> tuple[MappedModel | None, str]:
        """The source's tensors, or the reason why there are none to compare a file with."""
        try:
            return map_model(self.files), ""
        except SourceError as error:
            events.warn(f"The weights are not compared with the source's. {error.cause}")
            return None, f"The source's weights cannot be mapped. {error.cause}"

    def fetch_weights(self, model: MappedModel) -> None:
        for name in model.weight_files:
            files, there = origin_of(self.files, name)
            if not (isinstance(files, HubFiles) and files.is_streamed(there)):
                files.fetch(there)

    def _digest_of(self, names: Iterable[str]) -> str:
        return digest_of({name: self.files.digest(name) for name in names})


def resolve(source: PathLike | Found, options: Options, *, publishing: bool = False) -> Source:
    """Find the recipe, lay the options over it, and resolve its revision to a commit."""
    found = source if isinstance(source, Found) else find_source(os.fspath(source), options.recipes)
    recipe = _with_options(found.recipe, options)
    require_known_checks(recipe.waivers, "waive")
    require_known_checks(options.require, "require")
    if both := [name for name in options.require if name in recipe.waivers]:
        raise UsageError(f"The check {both[0]} is both required and waived.", "Leave one of the two out.")
    if not recipe.source:
        raise UsageError(f"The recipe {found.name} has no source of its own.", "Run `ggufpress republish`.")
    if found.folder and recipe.revision:
        raise UsageError(f"{recipe.source} is a folder, so it has no revisions.", "Leave the revision out.")
    place: FolderFiles | HubFiles
    if found.folder:
        place = FolderFiles(found.folder)
        # The path is the user's own affair, and so is the folder's name once the model has another.
        origin = Origin(id=recipe.name or found.folder.name, folder=digest_of(str(found.folder))[:16])
    else:
        place = open_repository(recipe.source, recipe.revision)
        origin = Origin(id=place.label, commit=place.commit)
    tuned = as_trained(place, found.folder, recipe.base)
    refuse_miscased({*place.sizes, *tuned.files.sizes})
    if options.adapter_only and not isinstance(tuned.files, AdaptedFiles):
        raise UsageError(f"{place.label} is not an adapter.", "Leave out --adapter-only.")
    return Source(recipe, found, options, place, tuned.files, origin, publishing, tuned.base, tuned.notes)


def _with_options(recipe: Recipe, options: Options) -> Recipe:
    def given(**keys: object) -> dict[str, object]:
        return {key: value for key, value in keys.items() if value}

    data = recipe.model_dump(exclude_unset=True)
    data |= given(
        revision=options.revision,
        name=options.name,
        text_only=options.text_only,
        leave_out=options.leave_out and sorted({*recipe.leave_out, *options.leave_out}),
        base=options.base and os.fspath(options.base),
        split_size=options.split_size,
        memory=options.memory,
        rounding=options.rounding,
    )
    data["quants"] = recipe.quant_names(
        (*options.quants, *([fitted_name(options.fit)] if options.fit else []))
    )
    tables = {
        "waivers": dict(options.waivers),
        "chat": given(template=options.chat_template),
        "quality": given(tokens=options.quality_tokens),
        "llama_cpp": given(tree=options.llama_cpp, python=options.llama_cpp_python),
        "destination": given(private=options.private, allow_public=options.allow_public),
    }
    if (
        options.imatrix or options.calibration or options.sample_calibration
    ):  # Any of them replaces the recipe's.
        tables["imatrix"] = {
            "file": options.imatrix,
            "calibration": options.calibration,
            "sample": options.sample_calibration,
        }
    for name, keys in tables.items():
        data[name] = data.get(name, {}) | keys
    return parse_recipe(data, "options")


def corpus_texts(path: Path) -> tuple[str, ...]:
    """Each line alone, and each paragraph whole."""
    lines = read_user_text(path).split("\n")
    paragraphs = ("\n".join(run) for _, run in groupby(lines, key=lambda line: not line.strip()))
    texts = tuple(dict.fromkeys(text for text in (*lines, *paragraphs) if text.strip()))
    if not texts:
        raise UsageError(f"The corpus {path} is empty.", "Put your own texts in it, one or more to a line.")
    return texts
