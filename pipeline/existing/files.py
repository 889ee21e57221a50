"""Published GGUF files, wherever they stand: a file, a folder, a repository or all of an owner's."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core.digests import digest_of, file_stamp
from ...core.errors import SourceError, UsageError
from ...core.source import FolderFiles, SourceFiles
from ...formats.file_names import all_shards, group_shards
from ...formats.gguf_set import GgufSet, set_of
from ...formats.header_reader import read_header
from ...formats.output import Output, labelled_quant
from ...formats.source_card import read_source_card
from ...hub.files import HubFiles, open_repository
from ...hub.folder_destination import SEARCH_DEPTH
from ...hub.listing import gguf_repositories
from ...recipes.catalogue import HUB_PREFIX, parse_hub_file, parse_model_id
from ..release.provenance import COMMIT_KEY

SOURCE_KEYS = ("general.source.huggingface.repository", "general.source.repo_url")
BASE_KEY = "general.base_model.0.repo_url"


@dataclass(frozen=True)
class ExistingFile(GgufSet):
    """In the folder or repository at `address`."""

    address: str

    @property
    def path(self) -> str:
        return f"{self.address}/{self.names[0]}"

    @property
    def identity(self) -> str:
        """Changes whenever the files do, and needs none of their bytes."""
        if isinstance(self.files, HubFiles):
            return digest_of(
                {name: self.files.lfs_digests.get(name, self.files.commit) for name in self.names}
            )
        return digest_of({name: file_stamp(self.files.fetch(name).stat()) for name in self.names})

    def named_source(self) -> str:
        """The Hub id that the card or the header gives. Never a path: both are untrusted text."""
        card = read_source_card(self.files)
        header = self.headers[0]
        of_card = parse_model_id(card.base_model[0])[0] if len(card.base_model) == 1 else None
        base = parse_model_id(str(header.get(BASE_KEY, "")))[0]
        is_quantized = card.relation == "quantized"
        # llama.cpp's converter copies base_model from the source's own card, so it is often the source's
        # parent. So is that of a card that was copied beside the file.
        if of_card and is_quantized and of_card != base:
            return of_card
        for key in SOURCE_KEYS:
            source = parse_model_id(str(header.get(key, "")))[0]
            if source:
                return source
        if base and is_quantized and (header.get(COMMIT_KEY) or self._is_named_after(base)):
            return base
        uncertain = base or of_card
        if uncertain:
            raise UsageError(
                f"{self.names[0]} names {uncertain} as its base model, which may be its source or only "
                "what its source was trained from.",
                "Pass --source.",
            )
        raise UsageError(
            f"Neither the card nor the header names the source of {self.names[0]}.", "Pass --source."
        )

    def _is_named_after(self, repo: str) -> bool:
        own, other = (
            re.sub(r"[\W_]", "", name).lower()
            for name in (str(self.headers[0].get("general.name", "")), repo.rpartition("/")[2])
        )
        return own == other


def repositories(target: str) -> list[str] | None:
    """The repositories that a target names; None if it is a path."""
    if not HUB_PREFIX.match(target):
        return None
    repo = (parse_hub_file(target) or parse_model_id(target))[0]
    if repo:
        return [repo]
    owner = re.split("[?#]", HUB_PREFIX.sub("", target))[0].strip().strip("/")
    if not parse_model_id(f"{owner}/any")[0]:
        raise UsageError(f"{target} is not a target.", "Write hf://owner/repo or hf://owner.")
    return gguf_repositories(owner)


def gguf_files_in(files: SourceFiles, address: str) -> Iterator[ExistingFile]:
    """One by one, so that each file's headers can be let go before the next is read."""
    for names in group_shards(name for name in files.sizes if name.lower().endswith(".gguf")):
        yield ExistingFile(files, names, address)


def gguf_files_at(path: Path) -> Iterable[ExistingFile]:
    if path.is_dir():
        return gguf_files_in(FolderFiles(path, SEARCH_DEPTH), str(path))
    if not path.is_file():
        raise UsageError(f"{path} is not a file or a folder.", "For a repository, write hf://owner/repo.")
    gguf = set_of(FolderFiles(path.parent, depth=0), path.name)
    return [ExistingFile(gguf.files, gguf.names, str(path.parent))]


def gguf_files_of(target: str, repo: str) -> Iterable[ExistingFile]:
    """Those of one of the target's repositories, or the one file there that it names."""
    _, revision, name = parse_hub_file(target) or (*parse_model_id(target), None)
    files, address = open_repository(repo, revision), f"hf://{repo}"
    return (
        [ExistingFile(files, set_of(files, name).names, address)] if name else gguf_files_in(files, address)
    )


def local_output(path: Path) -> Output:
    read_header(path)
    paths = tuple(path.with_name(name) for name in all_shards(path.name))
    lost = [shard.name for shard in paths if not shard.is_file()]
    if lost:
        raise SourceError(
            f"{path.name} is a shard, and {lost[0]} is not beside it.", "Get all of the shards."
        )
    return Output(labelled_quant(read_header(paths[0])) or "unknown", paths)
