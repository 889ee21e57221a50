"""Which files of a source can affect its tokenizer, chat templates or stop ids."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ..core.errors import SourceError

TEMPLATE_FOLDER = "additional_chat_templates/"

# A repository's class may read any of the loosely named ones.
TOP_LEVEL = (
    "config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.*", "tekken*.json", "*tokenizer*", "*vocab*", "merges.txt", "bpe.codes",
    "*.model", "*.spm", "*.tiktoken", "*.py",
)  # fmt: skip
EXACT_NAMES = (
    *(name for name in TOP_LEVEL if "*" not in name), "tokenizer.json", "tokenizer_config.json",
    "tokenizer.model", "chat_template.jinja", "chat_template.json", "vocab.json", "vocab.txt", "tekken.json",
    "adapter_config.json", "modules.json", "preprocessor_config.json",
)  # fmt: skip
NEVER = ("*.safetensors", "*.bin", "*.gguf", "*.onnx", "*.pt", "*.pth", "*.md", ".*")


def tokenizer_files(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(filter(_matters, names)))


def _matters(name: str) -> bool:
    if "/" in name:
        return name.count("/") == 1 and name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja")
    return any(fnmatchcase(name, p) for p in TOP_LEVEL) and not any(fnmatchcase(name, p) for p in NEVER)


def refuse_miscased(names: Collection[str]) -> None:
    """transformers reads such a file on macOS and passes it over on Linux, so the source has two meanings."""
    for name in names:
        if name.lower() in EXACT_NAMES and name.lower() not in names:
            raise SourceError(
                f"{name} would be passed over, as its name has capitals.", f"Rename it to {name.lower()}."
            )
