"""A source's files at one commit, and the hashes that tell when they have changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ..convert.checkpoint.ranking import RANKING_TASK, is_reranker
from ..convert.checkpoint.select import config_files, weight_files
from ..convert.mapping.families import map_model
from ..core import events
from ..core.digests import digest_of
from ..core.documents import read_json
from ..core.errors import SourceError, UsageError
from ..core.overlay import ADAPTER_CONFIG, AdaptedFiles, origin_of
from ..core.source import FolderFiles, SourceFiles
from ..formats.manifest import Origin
from ..formats.mapped import MappedModel
from ..hub.files import HubFiles, open_repository
from ..recipes.catalogue import Found
from ..recipes.schema import Recipe
from ..text.tokenizer_files import refuse_miscased, tokenizer_files
from .fine_tune import Base, as_trained


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`place` is the folder or repository as it was named, and `files` the model that it stands for.

    The two differ for an adapter, whose `files` are those of its `base` too, and for a trainer's folder.
    """

    place: FolderFiles | HubFiles
    files: SourceFiles
    origin: Origin
    base: Base | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def weights_digest(self) -> str:
        """No weight is downloaded for it."""
        digest = self._digest_of(weight_files(self.files))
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

    def try_mapping(self) -> tuple[MappedModel | None, str]:
        """The source's tensors, or the reason why there are none to compare a file with."""
        try:
            return map_model(self.files), ""
        except SourceError as error:
            events.warn(f"The weights are not compared with the source's. {error.cause}")
            return None, f"The source's weights cannot be mapped. {error.cause}"

    def fetch_weights(self, model: MappedModel) -> None:
        """All but those that are streamed, which come when they are read."""
        for name in model.weight_files:
            files, name_there = origin_of(self.files, name)
            is_streamed = isinstance(files, HubFiles) and files.is_streamed(name_there)
            if not is_streamed:
                files.fetch(name_there)

    def _digest_of(self, names: Iterable[str]) -> str:
        return digest_of({name: self.files.digest(name) for name in names})


def open_checkpoint(found: Found, recipe: Recipe) -> Checkpoint:
    """A revision on the Hub is resolved to a commit here, and nothing later reads any other."""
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
    return Checkpoint(place, tuned.files, origin, tuned.base, tuned.notes)
