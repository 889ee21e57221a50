"""One GGUF file, or one split set, in a folder or a repository. Only its headers are read."""

import math
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from ..core.errors import SourceError
from ..core.files import writing
from ..core.source import SourceFiles
from .file_names import DRAFT_KINDS, SMALL_MODEL, all_shards, draft_kind, without_quant
from .header import Header
from .header_reader import parse_header
from .output import Output

# Makers release experts in these, so no file has a more exact form of them.
RELEASED_TYPES = ("MXFP4", "NVFP4")
FLOAT_TYPES = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class GgufSet:
    files: SourceFiles
    names: tuple[str, ...]

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.names[0]).name

    @property
    def model_name(self) -> str:
        """What the file's name says besides its quant, or else what its header does."""
        name = without_quant(self.file_name)
        if re.fullmatch("(ggml)?[-_]?(model)?", name.lower()):
            return str(self.header.get("general.name") or "model")
        return name

    @property
    def size(self) -> int:
        return sum(self.files.sizes[name] for name in self.names)

    @cached_property
    def headers(self) -> list[Header]:
        return [parse_header(partial(self.files.read, name), name) for name in self.names]

    @cached_property
    def header(self) -> Header:
        """The keys of the first shard, with the tensors of all."""
        return Header(self.headers[0].metadata, tuple(t for header in self.headers for t in header.tensors))

    @property
    def is_model(self) -> bool:
        """By the header, since many a quant has `imatrix` in its name."""
        header = self.headers[0]
        kind = header.get("general.type", "model")
        architecture = header.get("general.architecture")
        return bool(kind == "model" and architecture != "clip" and not self.is_draft)

    @property
    def is_draft(self) -> bool:
        """A whole model may have `mtp-` in its name too."""
        header = self.headers[0]
        if draft_kind(self.file_name) == SMALL_MODEL or header.get("general.architecture") in DRAFT_KINDS:
            return True
        names = " ".join(tensor.name for tensor in header.tensors)
        return "split.count" not in header.metadata and ".nextn." in names and "blk.0." not in names

    @cached_property
    def precision(self) -> str:
        """Its commonest type below 8 bits, else Q8_0 if it has any, else the commonest of its floats."""
        weights: Counter[str] = Counter()
        for tensor in self.header.tensors:
            if len(tensor.shape) > 1 and tensor.type not in (*RELEASED_TYPES, "I32"):
                weights[tensor.type] += math.prod(tensor.shape)
        types = [name for name, _ in weights.most_common()]
        types.sort(key=lambda name: (name in FLOAT_TYPES, name == "Q8_0"))
        return next(iter(types), "F32")

    @property
    def is_quantized(self) -> bool:
        return self.precision not in FLOAT_TYPES

    def require_whole(self) -> None:
        advice = "Get a complete copy, or convert the model again."
        lost = [name for name in all_shards(self.names[0]) if name not in self.names]
        if lost:
            raise SourceError(f"The shard {lost[0]} is missing.", advice)
        for name, header in zip(self.names, self.headers, strict=True):
            end = header.data_start + max(
                (t.offset + t.size for t in header.tensors), default=-header.data_start
            )
            if self.files.sizes[name] < end:
                raise SourceError(f"{name} ends {end - self.files.sizes[name]:,} bytes early.", advice)

    def fetched(self) -> Output:
        return Output(self.precision, tuple(map(self.files.fetch, self.names)))


def set_of(files: SourceFiles, name: str) -> GgufSet:
    """The file of this name, with those of its shards that are there."""
    if name not in files.sizes:
        known = [each for each in files.sizes if each.lower().endswith(".gguf")]
        raise SourceError(
            f"{files.label} has no file {name}.", f"Its GGUF files are: {', '.join(known) or 'none':.600}."
        )
    return GgufSet(files, tuple(shard for shard in all_shards(name) if shard in files.sizes))


def copy_whole(gguf: GgufSet, path: Path) -> Path:
    if len(gguf.names) > 1:
        raise SourceError(f"{gguf.file_name} is split.", "Join it with `llama-gguf-split --merge`.")
    source = gguf.files.fetch(gguf.names[0])
    with writing(path):
        return Path(shutil.copyfile(source, path))
