"""Names that tokenizer classes written for transformers 4 import, put back where they were."""

import importlib
from collections.abc import Sequence
from itertools import pairwise

from ..spelling import BYTE_LETTERS

# (where version 4 had them, where they are now, the names)
MOVED = (
    (
        "tokenization_utils",
        "tokenization_python",
        ("PreTrainedTokenizer", "Trie", "_is_control", "_is_punctuation", "_is_whitespace"),
    ),
    (
        "tokenization_utils",
        "tokenization_utils_base",
        ("AddedToken", "BatchEncoding", "EncodedInput", "PaddingStrategy", "TextInput", "TruncationStrategy"),
    ),
    (
        "models.bert.tokenization_bert",
        "models.bert.tokenization_bert_legacy",
        ("BasicTokenizer", "WordpieceTokenizer", "load_vocab", "whitespace_tokenize"),
    ),
)


def restore_version_4() -> None:
    for old, new, names in MOVED:
        source = importlib.import_module(f"transformers.{new}")
        for name in names:
            _provide(old, name, getattr(source, name))
    for module in ("models.gpt2.tokenization_gpt2", "models.qwen2.tokenization_qwen2"):
        _provide(module, "bytes_to_unicode", BYTE_LETTERS.copy)
        _provide(module, "get_pairs", _neighbours)


def _provide(module_name: str, name: str, value: object) -> None:
    module = importlib.import_module(f"transformers.{module_name}")
    if not hasattr(module, name):
        setattr(module, name, value)


def _neighbours(word: Sequence[str]) -> set[tuple[str, str]]:
    return set(pairwise(word))
