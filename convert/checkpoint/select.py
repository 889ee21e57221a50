"""Which files of a source hold its weights and its settings. Nothing here reads a weight file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import PurePosixPath

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from .containers import CONTAINERS, container_of
from .packing import SIDE_FILES, read_packings

WEIGHT_NAMES = tuple(container.file_name for container in CONTAINERS)
SUFFIXES = "|".join(re.escape(container.suffix) for container in CONTAINERS)
SETTINGS = re.compile(
    rf"config\.json|modules\.json|(config_)?sentence_\w+\.json|[^/]*(Pooling|Dense|LogitScore)/config\.json|[^/]*Dense/model\.safetensors|.*({SUFFIXES})\.index\.json"
)
SHARD = re.compile(rf"(?P<stem>(?:pytorch_)?model[^/]*)-\d{{5}}-of-(?P<count>\d{{5}})(?P<suffix>{SUFFIXES})")
OTHER_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".h5", ".msgpack", ".pth", ".pt", ".ckpt", ".distcp")
COMPLETE_COPY = "Get a complete copy of the checkpoint."


@dataclass(frozen=True)
class Selection:
    """`warnings` name the choices that were made where the files contradict each other."""

    names: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def config_files(names: Iterable[str]) -> tuple[str, ...]:
    """The files besides the weights on which the mapping depends."""
    return tuple(sorted(name for name in names if SETTINGS.fullmatch(name) or name in SIDE_FILES))


def weight_files(files: SourceFiles) -> tuple[str, ...]:
    """The files whose tensors will be converted."""
    return select_weights(files).names


def embedding_rows(files: SourceFiles) -> int | None:
    """The rows of the token embedding, if config.json gives them."""
    config = read_json(files, "config.json")
    text = config.get("text_config")
    settings = config | text if isinstance(text, dict) else config
    rows = settings.get("unpadded_vocab_size") or settings.get("vocab_size")
    return rows if type(rows) is int and rows > 0 else None


def select_weights(files: SourceFiles) -> Selection:
    read_packings(files, read_json(files, "config.json"))
    names = next(filter(None, (_find(files, name) for name in WEIGHT_NAMES)), ())
    if not names:
        raise _no_weights(files)
    if container_of(names[0]).needs_torch and find_spec("torch") is None:
        raise SourceError(
            f"{names[0]} is a torch pickle, and reading one needs torch.",
            "Install the `reference` extra (pip install 'ggufpress[reference]'), or use safetensors.",
        )
    warnings = []
    if names[0] in WEIGHT_NAMES and (f"{names[0]}.index.json" in files.sizes or _shards(files, names[0])):
        warnings.append(
            f"{names[0]} lies beside shards of another save. As in transformers, the shards are not used."
        )
    return Selection(names, tuple(warnings))


def has_weights(files: SourceFiles) -> bool:
    """Whether there is any sign of a whole model's."""
    return any(
        name.removesuffix(".index.json") in WEIGHT_NAMES or SHARD.fullmatch(name) for name in files.sizes
    )


def _find(files: SourceFiles, single: str) -> tuple[str, ...]:
    if single in files.sizes:
        return (single,)
    index = f"{single}.index.json"
    if index in files.sizes:
        return _indexed(files, index)
    shards = _shards(files, single)
    if not shards:
        return ()
    stem, count, suffix = shards[0].group("stem", "count", "suffix")
    names = tuple(f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1))
    _require(files, names, f"and so is the index, {index}")
    if len(shards) > len(names):
        raise SourceError(f"There are shards of several saves, and no {index}.", "Remove the stale shards.")
    return names


def _shards(files: SourceFiles, single: str) -> list[re.Match[str]]:
    suffix = PurePosixPath(single).suffix
    return [match for name in files.sizes if (match := SHARD.fullmatch(name)) and match["suffix"] == suffix]


def _indexed(files: SourceFiles, index: str) -> tuple[str, ...]:
    places = read_json(files, index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(name, str) for name in places.values())):
        raise SourceError(f"{index} has no weight_map from tensors to files.", COMPLETE_COPY)
    names = tuple(sorted({name.removeprefix("./") for name in places.values()}))
    for name in names:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name:
            raise SourceError(f"{index} points outside the checkpoint, to {name!r:.200}.", COMPLETE_COPY)
        if not index.endswith(f"{path.suffix}.index.json") or not path.suffix:
            raise SourceError(
                f"{index} points to {name!r:.200}, which is another kind of file.", COMPLETE_COPY
            )
    _require(files, names, f"though {index} lists it")
    return names


def _require(files: SourceFiles, names: tuple[str, ...], remark: str) -> None:
    absent = [name for name in names if name not in files.sizes]
    if absent:
        more = f" So are {len(absent) - 1} more of the {len(names)} shards." if len(absent) > 1 else ""
        raise SourceError(f"The shard {absent[0]} is missing, {remark}.{more}", COMPLETE_COPY)


def _no_weights(files: SourceFiles) -> SourceError:
    others = [name for name in files.sizes if name.endswith(OTHER_WEIGHTS)]
    return SourceError(
        f"{files.label} has no weights: no model.safetensors, pytorch_model.bin or shards of either.",
        f"It has {', '.join(others[:3])}. Use the checkpoint that transformers' save_pretrained wrote."
        if others
        else COMPLETE_COPY,
    )
