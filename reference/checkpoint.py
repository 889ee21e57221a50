"""The files of a source that transformers would load, and the child process in which it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path
from typing import Any

from ..core.child import Child
from ..core.documents import parse_json, read_json, read_text
from ..core.overlay import ADAPTER_CONFIG, AdaptedFiles
from ..core.source import SourceFiles
from ..formats.mapped import ModelKind

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Some tools describe their packing beside the config, in a file whose name gives the method.
PACKING_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
POOLINGS = {"cls_token": "cls", "cls": "cls", "lasttoken": "last"}


@dataclass(frozen=True)
class Adapter:
    settings: dict[str, Any]
    path: Path
    # A pattern for the tensors that do not belong to the part of the model that runs.
    left_out: str = ""


@dataclass(frozen=True)
class Checkpoint:
    kind: ModelKind
    # All of config.json.
    written: Mapping[str, Any]
    # The child asks its parent for ranges of these files, so they need never be on the disk together.
    safetensors: tuple[str, ...]
    pickles: tuple[Path, ...]
    # What the source says of its quantized weights.
    packing: Mapping[str, Any]
    adapter: Adapter | None
    # Of a decoder that ranks: the ids of yes and no.
    verdict_tokens: tuple[int, int] | None
    pooling: str
    # The files of sentence-transformers' Dense modules.
    dense: tuple[Path, ...]
    # A folder with the source's own classes, if they are the reference.
    code: Path | None = None


def read_checkpoint(kind: ModelKind, files: SourceFiles) -> Checkpoint:
    adapter = None
    if isinstance(files, AdaptedFiles):
        adapter = Adapter(
            read_json(files.adapter, ADAPTER_CONFIG), files.adapter.fetch(files.adapter_weights)
        )
        files = files.base
    written = read_json(files, "config.json")
    names = weight_files(files)
    answers_in_words = kind == "reranker" and "CausalLM" in str(written.get("architectures"))
    return Checkpoint(
        kind,
        written,
        safetensors=tuple(matching(names, "*.safetensors")),
        pickles=tuple(map(files.fetch, matching(names, "*.bin"))),
        packing=_packing(files, written),
        adapter=adapter,
        verdict_tokens=_verdict_tokens(files) if answers_in_words else None,
        pooling=_pooling(files),
        dense=tuple(files.fetch(f"{folder}/model.safetensors") for folder in _module_folders(files, "Dense")),
    )


def reference_child(files: SourceFiles, code: Path | None = None) -> Child:
    weights = files.base if isinstance(files, AdaptedFiles) else files

    def read_weights(name: str, offset: int, length: int) -> bytes:
        return weights.read(name, offset, length) if name.endswith(".safetensors") else b""

    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if code:
        env["HF_MODULES_CACHE"] = str(code / "modules")
        return Child("The source's model code", untrusted=True, env=env, answer=read_weights)
    return Child("transformers", env=env, answer=read_weights)


def weight_files(files: SourceFiles) -> list[str]:
    """In transformers' order of preference. Shards without an index are known by their names."""
    for single in WEIGHT_FILES:
        if single in files.sizes:
            return [single]
        index = read_json(files, f"{single}.index.json").get("weight_map") or {}
        shards = {name.removeprefix("./") for name in index.values()}
        shards = shards or set(matching(files.sizes, single.replace(".", "*-?????-of-?????.")))
        if shards:
            return sorted(shards)
    return []


def _packing(files: SourceFiles, written: Mapping[str, Any]) -> Mapping[str, Any]:
    if written.get("quantization"):
        return {**written["quantization"], "quant_method": "mlx"}
    for config in (written, written.get("text_config") or {}):
        for key in ("quantization_config", "compression_config"):
            if config.get(key):
                return dict(config[key])
    for name, method in PACKING_FILES.items():
        if name in files.sizes:
            return {"quant_method": method, **read_json(files, name)}
    return {}


def _module_folders(files: SourceFiles, kind: str) -> list[str]:
    if "modules.json" not in files.sizes:
        return []
    modules = parse_json(read_text(files, "modules.json"), "modules.json")
    return [module["path"] for module in modules if module["type"].endswith(f".{kind}")]


def _pooling(files: SourceFiles) -> str:
    [folder, *_] = [*_module_folders(files, "Pooling"), "1_Pooling"]
    settings = read_json(files, f"{folder}/config.json")
    for mode, pooling in POOLINGS.items():
        if settings.get(f"pooling_mode_{mode}") or settings.get("pooling_mode") in (mode, [mode]):
            return pooling
    return "mean"


def _verdict_tokens(files: SourceFiles) -> tuple[int, int]:
    for folder in _module_folders(files, "LogitScore"):
        settings = read_json(files, f"{folder}/config.json")
        return settings["true_token_id"], settings["false_token_id"]
    vocabulary = read_json(files, "tokenizer.json")["model"]["vocab"]
    return vocabulary["yes"], vocabulary["no"]
