"""How sentence-transformers turns a model's token states into one embedding."""

from dataclasses import replace

from ...core.documents import parse_json, read_json, read_text
from ...core.errors import SourceError
from ...core.source import SourceFiles, require_file
from .lazy import Lazy
from .safetensors_header import read_safetensors_header

MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "mean": "mean", "cls": "cls"}
# Normalizing is left to llama.cpp's programs, which do it by default.
KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "Dense", "LogitScore")


def read_pooling(files: SourceFiles) -> str | None:
    """`mean`, `cls` or `last`; None if the source names no pooling."""
    folder = _pooling_folder(files)
    if folder is None:
        return None
    name = f"{folder}/config.json"
    settings = read_json(files, name)
    if not settings:
        raise SourceError(
            f"modules.json needs {name}, which is missing.", "Get a complete copy of the model."
        )
    named = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, on in settings.items()
        if key.startswith("pooling_mode_") and on
    ]
    modes = [str(mode) for mode in named] if isinstance(named, list) else [str(named)]
    if len(modes) != 1 or modes[0] not in MODES:
        raise SourceError(
            f"{name} asks for the pooling {' and '.join(modes) or 'nothing':.200}; "
            "llama.cpp pools by the mean, the first token or the last.",
            "No GGUF file would give this model's embeddings.",
        )
    return MODES[modes[0]]


def module_folders(files: SourceFiles, kind: str) -> list[str]:
    if "modules.json" not in files.sizes:
        return []
    modules = parse_json(read_text(files, "modules.json"), "modules.json")
    if not (isinstance(modules, list) and all(isinstance(module, dict) for module in modules)):
        raise SourceError("modules.json is no list of modules.", "Restore the file from its origin.")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    unknown = [each for each in kinds if each not in KNOWN_MODULES]
    if unknown:
        raise _unapplied(unknown[0])
    return [str(module.get("path")) for module, each in zip(modules, kinds, strict=True) if each == kind]


def refuse_dense_modules(files: SourceFiles) -> None:
    if module_folders(files, "Dense"):
        raise _unapplied("Dense")


def dense_matrices(files: SourceFiles) -> list[Lazy]:
    """llama.cpp applies them after pooling, without a bias or an activation."""
    matrices = []
    for folder in module_folders(files, "Dense"):
        settings = read_json(files, f"{folder}/config.json")
        name = f"{folder}/model.safetensors"
        require_file(files, name)
        tensors = read_safetensors_header(files, name)
        if len(tensors) != 1 or not str(settings.get("activation_function")).endswith(".Identity"):
            raise _unapplied("Dense (with a bias or an activation)")
        matrices.append(replace(tensors[0].lazy(files), derivation=f"{name} {files.digest(name)[:16]}"))
    return matrices


def _unapplied(kind: str) -> SourceError:
    return SourceError(
        f"modules.json has a {kind:.80} module, which llama.cpp would not apply to this model.",
        "To publish the embeddings without it, remove it from modules.json in a copy of the model.",
    )


def _pooling_folder(files: SourceFiles) -> str | None:
    if "modules.json" not in files.sizes:
        return "1_Pooling" if "1_Pooling/config.json" in files.sizes else None
    return next(iter(module_folders(files, "Pooling")), None)
