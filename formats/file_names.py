"""GGUF file names, and which file a tag such as `repo:Q4_K_M` gets from llama.cpp and Ollama."""

import re
import unicodedata
from collections.abc import Collection, Iterable

import regex

from .quants import FILE_TYPES

# llama.cpp never takes a file as the model if its name has one of these, in this letter case.
SIDECAR_WORDS = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
# llama.cpp finds all but the first beside a model, and has a `--spec-type` for each.
SMALL_MODEL, MTP = "draft", "mtp"
DRAFT_KINDS = {
    SMALL_MODEL: "draft-simple",
    MTP: "draft-mtp",
    "dflash": "draft-dflash",
    "eagle3": "draft-eagle3",
    "dspark": "draft-dspark",
}
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
WORD = regex.compile(r"(?:[\p{L}\p{N}_.]\p{M}*)+")
QUANT_LIKE = re.compile(r"([IT]?Q|MXFP)\d_\w+|B?F(16|32)")
MAX_STEM_BYTES = 160


def file_stem(name: str, own_mixes: Iterable[str] = ()) -> str:
    """The model's name as its files begin: safe in a shell, and not mistaken for a tag or a sidecar."""
    words = WORD.findall(unicodedata.normalize("NFC", name))  # macOS takes accents apart in folder names.
    stem = "-".join(words).encode()[:MAX_STEM_BYTES].decode(errors="ignore").strip("-.")
    tags = "|".join(map(re.escape, [*FILE_TYPES, *own_mixes]))
    stem = re.sub(rf"[-.](?=({tags})([-.]|$))", "_", stem, flags=re.IGNORECASE)
    stem = re.sub(rf"^(?=({tags})([-.]|$))", "model_", stem, flags=re.IGNORECASE)
    return SIDECAR_WORDS.sub(lambda word: word[0].upper(), f"{stem or 'model'}-")[:-1]


def is_model_file(path: str) -> bool:
    return path.endswith(".gguf") and not SIDECAR_WORDS.search(path.rpartition("/")[2])


def group_shards(paths: Iterable[str]) -> list[tuple[str, ...]]:
    """Each single file alone, and the shards of each split set together and in order."""
    groups: dict[str, list[str]] = {}
    for path in sorted(paths):
        shard = SHARD.fullmatch(path)
        groups.setdefault(f"{shard['stem']}/{shard['count']}" if shard else path, []).append(path)
    return [tuple(group) for group in groups.values()]


def all_shards(path: str) -> tuple[str, ...]:
    """The names that must exist for this file to load."""
    shard = SHARD.fullmatch(path)
    if not shard:
        return (path,)
    numbers = range(1, max(1, int(shard["count"])) + 1)
    return tuple(f"{shard['stem']}-{number:05}-of-{shard['count']}.gguf" for number in numbers)


def resolve_tag(paths: Iterable[str], tag: str) -> str | None:
    """The first model file that has the tag as a whole word, as `llama-server -hf repo:TAG` chooses."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    firsts = (group[0] for group in group_shards(filter(is_model_file, paths)))
    return next(filter(word.search, firsts), None)


def quant_tag(path: str, own_mixes: Collection[str] = ()) -> str | None:
    """The last word of a file's name that looks like a quant, be it one of llama.cpp's or not."""
    name = path.rpartition("/")[2].upper()
    for mix in sorted(own_mixes, key=len, reverse=True):
        if not mix.isidentifier() and resolve_tag([path], mix):  # Such a name is several words.
            return mix
    words = re.split("[-. ]", name)
    return next((word for word in reversed(words) if word in own_mixes or QUANT_LIKE.fullmatch(word)), None)


def without_quant(name: str) -> str:
    """A file's name without its suffix, its shard's number and its quant."""
    shard = SHARD.fullmatch(name)
    stem = shard["stem"] if shard else name.rpartition(".")[0]
    return re.sub(rf"(^|[-._])(UD-)?({QUANT_LIKE.pattern})$", "", stem, flags=re.IGNORECASE)


def draft_kind(name: str) -> str | None:
    """One of `DRAFT_KINDS`, if a file's name says that it is a draft."""
    if name.endswith(f"-{SMALL_MODEL}.gguf"):
        return SMALL_MODEL
    return next((kind for kind in DRAFT_KINDS if kind != SMALL_MODEL and f"{kind}-" in name), None)


def draft_name(stem: str, kind: str) -> str:
    """A small model has no quant in its name, or `-hf repo:QUANT` could take it for the model."""
    return f"{stem}-{kind}.gguf" if kind == SMALL_MODEL else f"{kind}-{stem}.gguf"


def names_gguf(address: str) -> bool:
    """Of a path, or of a link, which may end with `?download=true`."""
    return bool(re.search(r"(?i)\.gguf(\?[^/]*)?$", address.strip()))
