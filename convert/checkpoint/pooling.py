"""How sentence-transformers turns a model's token states into one embedding."""

from ...core.documents import parse_json, read_json, read_text
from ...core.errors import SourceError
from ...core.source import SourceFiles

MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "mean": "mean", "cls": "cls"}
# Normalizing is left to llama.cpp's programs, which do it by default.
KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")


def read_pooling(files: SourceFiles) -> str | None:
    """`mean`, `cls` or `last`; None if the source names no pooling."""
    folder = _pooling_folder(files)
    if folder is None:
        return None
    name = f"{folder}/config.json"
    if not (settings := read_json(files, name)):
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


def _pooling_folder(files: SourceFiles) -> str | None:
    if "modules.json" not in files.sizes:
        return "1_Pooling" if "1_Pooling/config.json" in files.sizes else None
    modules = parse_json(read_text(files, "modules.json"), "modules.json")
    if not (isinstance(modules, list) and all(isinstance(module, dict) for module in modules)):
        raise SourceError("modules.json is no list of modules.", "Restore the file from its origin.")
    folders = {str(module.get("type")).rpartition(".")[2]: str(module.get("path")) for module in modules}
    if unknown := [kind for kind in folders if kind not in KNOWN_MODULES]:
        raise SourceError(
            f"modules.json has a {unknown[0]:.80} module, which llama.cpp would not apply to this model.",
            "To publish the embeddings without it, remove it from modules.json in a copy of the model.",
        )
    return folders.get("Pooling")
