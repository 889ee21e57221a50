"""Which files of a source can affect its tokenizer, chat templates or stop ids."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

TEMPLATE_FOLDER = "additional_chat_templates/"

# A repository's class may read any of the loosely named ones.
TOP_LEVEL = (
    "config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.*", "tekken*.json", "*tokenizer*", "*vocab*", "merges.txt", "bpe.codes",
    "*.model", "*.spm", "*.tiktoken", "*.py",
)  # fmt: skip
NEVER = ("*.safetensors", "*.bin", "*.gguf", "*.onnx", "*.pt", "*.pth", "*.md", ".*")


def tokenizer_files(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(filter(_matters, names)))


def _matters(name: str) -> bool:
    if "/" in name:
        return name.count("/") == 1 and name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja")
    return any(fnmatchcase(name, p) for p in TOP_LEVEL) and not any(fnmatchcase(name, p) for p in NEVER)
