"""Published GGUF files, wherever they stand: a file, a folder, a repository or all of an owner's."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ...core.digests import digest_of, file_stamp
from ...core.errors import SourceError, UsageError
from ...core.source import FolderFiles, SourceFiles
from ...formats.file_names import all_shards, group_shards
from ...formats.header import Header
from ...formats.header_reader import parse_header, read_header
from ...formats.output import Output, labelled_quant
from ...formats.source_card import read_source_card
from ...hub.files import HubFiles
from ...hub.folder_destination import SEARCH_DEPTH
from ...hub.listing import gguf_repositories
from ...recipes.catalogue import HUB_PREFIX, parse_model_id

SOURCE_KEYS = (
    "general.source.huggingface.repository",
    "general.source.repo_url",
    "general.base_model.0.repo_url",
)


@dataclass(frozen=True)
class ExistingFile:
    """One GGUF file, or one split set, in the folder or repository at `address`."""

    files: SourceFiles
    address: str
    names: tuple[str, ...]

    @property
    def path(self) -> str:
        return f"{self.address}/{self.names[0]}"

    @cached_property
    def headers(self) -> list[Header]:
        return [parse_header(partial(self.files.read, name), name) for name in self.names]

    @property
    def identity(self) -> str:
        """Changes whenever the files do, and needs none of their bytes."""
        if isinstance(self.files, HubFiles):
            return digest_of(
                {name: self.files.lfs_digests.get(name, self.files.commit) for name in self.names}
            )
        return digest_of({name: file_stamp(self.files.fetch(name).stat()) for name in self.names})

    @property
    def is_model(self) -> bool:
        """By the header, since many a quant has `imatrix` in its name."""
        header = self.headers[0]
        kind, architecture = header.get("general.type", "model"), header.get("general.architecture")
        return bool(kind == "model" and architecture != "clip")

    def require_whole(self) -> None:
        advice = "Convert the model again."
        if lost := [name for name in all_shards(self.names[0]) if name not in self.names]:
            raise SourceError(f"The shard {lost[0]} is missing.", advice)
        for name, header in zip(self.names, self.headers, strict=True):
            end = header.data_start + max(
                (t.offset + t.size for t in header.tensors), default=-header.data_start
            )
            if self.files.sizes[name] < end:
                raise SourceError(f"{name} ends {end - self.files.sizes[name]:,} bytes early.", advice)

    def named_source(self) -> str | None:
        """The Hub id that the card gives, or else the header. Never a path: both are a stranger's words."""
        card = read_source_card(self.files).base_model
        named = card if len(card) == 1 else (str(self.headers[0].get(key, "")) for key in SOURCE_KEYS)
        return next(filter(None, (parse_model_id(name)[0] for name in named)), None)


def repositories(target: str) -> list[str] | None:
    """The repositories that a target names; None if it is a path."""
    if not HUB_PREFIX.match(target):
        return None
    if repo := parse_model_id(target)[0]:
        return [repo]
    owner = re.split("[?#]", HUB_PREFIX.sub("", target))[0].strip().strip("/")
    if not parse_model_id(f"{owner}/any")[0]:
        raise UsageError(f"{target} is not a target.", "Write hf://owner/repo or hf://owner.")
    return gguf_repositories(owner)


def gguf_files_in(files: SourceFiles, address: str) -> Iterator[ExistingFile]:
    """One by one, so that each file's headers can be let go before the next is read."""
    for names in group_shards(name for name in files.sizes if name.lower().endswith(".gguf")):
        yield ExistingFile(files, address, names)


def gguf_files_at(path: Path) -> Iterable[ExistingFile]:
    if path.is_dir():
        return gguf_files_in(FolderFiles(path, SEARCH_DEPTH), str(path))
    if not path.is_file():
        raise UsageError(f"{path} is not a file or a folder.", "For a repository, write hf://owner/repo.")
    files = FolderFiles(path.parent, depth=0)
    return [
        ExistingFile(files, str(path.parent), tuple(n for n in all_shards(path.name) if n in files.sizes))
    ]


def local_output(path: Path) -> Output:
    read_header(path)
    paths = tuple(path.with_name(name) for name in all_shards(path.name))
    if lost := [shard.name for shard in paths if not shard.is_file()]:
        raise SourceError(
            f"{path.name} is a shard, and {lost[0]} is not beside it.", "Get all of the shards."
        )
    return Output(labelled_quant(read_header(paths[0])) or "unknown", paths)
