"""A source's files at one commit, and the hashes that tell when they have changed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ..convert.checkpoint.parts import sees
from ..convert.checkpoint.ranking import RANKING_TASK, is_reranker
from ..convert.checkpoint.select import config_files, weight_files
from ..convert.gguf_source import map_gguf, settings_of_header
from ..convert.mapping.families import map_model
from ..convert.quantize.pool import run_in_order
from ..core import events
from ..core.digests import digest_of
from ..core.documents import read_json
from ..core.errors import SourceError, UsageError
from ..core.overlay import ADAPTER_CONFIG, AdaptedFiles, OverlaidFiles, Place, origin_of, places_in
from ..core.source import FolderFiles, SourceFiles
from ..formats.gguf_set import GgufSet, set_of
from ..formats.manifest import Origin
from ..formats.mapped import MappedModel
from ..formats.projector import SEES
from ..formats.source_card import README, read_source_card
from ..hub.files import HubFiles, open_repository
from ..recipes.catalogue import Found, find_source
from ..recipes.schema import Recipe
from ..text.tokenizer_files import refuse_miscased, tokenizer_files
from .fine_tune import Base, as_trained
from .gguf_source import PROJECTOR, companions_of, find_gguf, require_model

HASHED_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`place` is the folder or repository as it was named, and `files` the model that it stands for.

    The two differ for an adapter, whose `files` are those of its `base` too, and for a trainer's folder.

    A `gguf` source gives the tensors. The other `files` are then those of the checkpoint `beside` it or,
    without one, what its header says.
    """

    place: FolderFiles | HubFiles
    files: SourceFiles
    origin: Origin
    base: Base | None = None
    notes: tuple[str, ...] = ()
    gguf: GgufSet | None = None
    beside: FolderFiles | HubFiles | None = None
    # The projector and the drafts of a `gguf` source, by their labels.
    companions: Mapping[str, GgufSet] = field(default_factory=dict)

    @property
    def reference_file(self) -> GgufSet | None:
        """The GGUF source, if there is no checkpoint to compare with."""
        return None if self.beside else self.gguf

    @property
    def name(self) -> str:
        if self.gguf:
            return self.gguf.model_name
        return self.place.label.rpartition("/")[2]

    @property
    def sees(self) -> bool:
        projector = self.companions.get(PROJECTOR)
        return sees(self.files) or bool(projector and projector.header.get(SEES))

    @property
    def weight_files(self) -> tuple[str, ...]:
        of_checkpoint = () if self.reference_file else weight_files(self.files)
        return (*(self.gguf.names if self.gguf else ()), *of_checkpoint)

    @cached_property
    def weights_digest(self) -> str:
        """No weight is downloaded for it."""
        digest = self._digest_of(self.weight_files)
        if not isinstance(self.files, AdaptedFiles):
            return digest
        of_adapter = map(self.files.adapter.digest, (ADAPTER_CONFIG, self.files.adapter_weights))
        return digest_of(digest, list(of_adapter))

    @cached_property
    def config_digest(self) -> str:
        digest = self._digest_of(config_files(self.files.sizes))
        # Qwen3's rerankers have the config of a chat model. Only their card says what they are.
        is_qwen3 = read_json(self.files, "config.json").get("model_type") == "qwen3"
        if is_qwen3 and is_reranker(self.files):
            return digest_of(digest, RANKING_TASK)
        return digest

    @cached_property
    def tokenizer_digest(self) -> str:
        return self._digest_of({*tokenizer_files(self.files.sizes)} - {*config_files(self.files.sizes)})

    def mapped(self) -> MappedModel:
        if self.gguf:
            return replace(map_gguf(self.gguf), weight_files=self.weight_files)
        return map_model(self.files)

    def try_mapping(self) -> tuple[MappedModel | None, str]:
        """The source's tensors, or the reason why there are none to compare a file with."""
        try:
            return self.mapped(), ""
        except SourceError as error:
            events.warn(f"The weights are not compared with the source's. {error.cause}")
            return None, f"The source's weights cannot be mapped. {error.cause}"

    def fetch_weights(self, model: MappedModel, *, waits: bool = True) -> None:
        """All but those that are streamed, which come when they are read."""
        wanted: dict[int, tuple[HubFiles, list[str]]] = {}
        for name in model.weight_files:
            files, name_there = origin_of(self.files, name)
            if isinstance(files, HubFiles) and not files.is_streamed(name_there):
                wanted.setdefault(id(files), (files, []))[1].append(name_there)
        for repository, names in wanted.values():
            repository.start_fetching(names)
            for name in names if waits else ():
                repository.fetch(name)

    def _digest_of(self, names: Iterable[str]) -> str:
        listed = list(names)
        # A thread would make Ctrl-C wait for a download.
        threads = HASHED_AT_ONCE if isinstance(self.files, FolderFiles) else 1
        digests = run_in_order([partial(self.files.digest, name) for name in listed], threads)
        return digest_of(dict(zip(listed, digests, strict=True)))


def open_checkpoint(found: Found, recipe: Recipe) -> Checkpoint:
    """A revision on the Hub is resolved to a commit here, and nothing later reads any other."""
    if not recipe.source:
        raise UsageError(f"The recipe {found.name} has no source of its own.", "Run `ggufpress republish`.")
    place = open_place(found, recipe.revision)
    gguf = find_gguf(place, found.gguf)
    if isinstance(place, HubFiles):
        origin = Origin(id=place.label, commit=place.commit)
    else:
        # The path is the user's own affair, and so is the folder's name once the model has another.
        path = place.folder / gguf.model_name if gguf else place.folder
        origin = Origin(id=recipe.name or path.name, folder=digest_of(str(path))[:16])
    if gguf:
        return _of_gguf(place, gguf, origin, recipe)
    if recipe.checkpoint:
        raise UsageError(
            f"{place.label} is a checkpoint itself.", "Name a checkpoint only beside a GGUF source."
        )
    tuned = as_trained(place, found.folder, recipe.base)
    refuse_miscased({*place.sizes, *tuned.files.sizes})
    return Checkpoint(place, tuned.files, origin, tuned.base, tuned.notes)


def open_place(found: Found, revision: str | None = None) -> FolderFiles | HubFiles:
    if not found.folder:
        return open_repository(found.recipe.source, revision or found.recipe.revision)
    if revision:
        raise UsageError(
            f"{found.recipe.source} is a {'file' if found.gguf else 'folder'}, so it has no revisions.",
            "Leave the revision out.",
        )
    return FolderFiles(found.folder, depth=0) if found.gguf else FolderFiles(found.folder)


def open_gguf(address: str) -> GgufSet:
    """One file or split set, here or on the Hub."""
    found = find_source(address)
    if not found.gguf:
        raise UsageError(f"{address} is no GGUF file.", "Name one here, or as hf://owner/repo/NAME.gguf.")
    gguf = set_of(open_place(found), found.gguf)
    gguf.require_whole()
    return gguf


def _of_gguf(place: FolderFiles | HubFiles, gguf: GgufSet, origin: Origin, recipe: Recipe) -> Checkpoint:
    require_model(gguf)
    companions = companions_of(gguf, recipe.projector)
    shards: dict[str, Place] = {name: (place, name) for name in gguf.names}
    if recipe.checkpoint:
        found = find_source(recipe.checkpoint)
        named = open_checkpoint(found, found.recipe.model_copy(update={"base": recipe.base}))
        if named.gguf:
            raise UsageError(
                f"{recipe.checkpoint} is no checkpoint.", "Name the model in transformers' format."
            )
        files = OverlaidFiles(named.files.label, places_in(named.files) | shards)
        if isinstance(named.files, AdaptedFiles):
            files = replace(named.files, places=files.places)
        return Checkpoint(place, files, origin, named.base, named.notes, gguf, named.place, companions)
    # What else lies in a folder of downloads is not about this model.
    documents = places_in(place) if isinstance(place, HubFiles) else {}
    documents = {name: at for name, at in documents.items() if not name.endswith((".json", ".jinja"))}
    if README in documents and not read_source_card(place).license:
        del documents[README]
    files = OverlaidFiles(gguf.file_name, places_in(settings_of_header(gguf)) | documents | shards)
    return Checkpoint(place, files, origin, gguf=gguf, companions=companions)
