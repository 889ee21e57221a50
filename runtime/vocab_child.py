"""The child's side of `vocab`: the calls into libllama."""

import ctypes
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .library import llama
from .loading import load_with_log

ROLES = (
    "bos",
    "eos",
    "eot",
    "sep",
    "pad",
    "mask",
    "fim_pre",
    "fim_suf",
    "fim_mid",
    "fim_pad",
    "fim_rep",
    "fim_sep",
)
TEXTS_A_TASK = 64

_models: list[Any] = []


def load(path: Path) -> str | None:
    """llama.cpp's reason, if it refuses the file."""
    api = llama()
    while _models:
        api.llama_model_free(_models.pop())
    model, log = load_with_log(path, vocab_only=True)
    if model:
        _models.append(model)
        return None
    reasons = [line for line in log.splitlines() if "error" in line or "failed" in line]
    reason = re.sub(r"^\w+: (error loading [\w ]+: )*", "", reasons[0]) if reasons else "it gave no reason"
    return reason.replace(str(path), path.name)


def describe(plain: int) -> tuple[int, dict[int, int], frozenset[int], dict[str, int]]:
    api = llama()
    vocab = _vocab()
    size = api.llama_vocab_n_tokens(vocab)
    attributes = {
        token: bits for token in range(size) if (bits := api.llama_vocab_get_attr(vocab, token)) != plain
    }
    stop_ids = frozenset(token for token in range(size) if api.llama_vocab_is_eog(vocab, token))
    roles = {role: token for role in ROLES if (token := getattr(api, f"llama_vocab_{role}")(vocab)) >= 0}
    return size, attributes, stop_ids, roles


def tokenize(cases: Sequence[tuple[bytes, bool, bool]], threads: int) -> list[list[int]]:
    if len(cases) <= TEXTS_A_TASK:
        return _tokenize_all(cases)
    tasks = [cases[start : start + TEXTS_A_TASK] for start in range(0, len(cases), TEXTS_A_TASK)]
    with ThreadPoolExecutor(threads) as pool:
        return [ids for rows in pool.map(_tokenize_all, tasks) for ids in rows]


def detokenize(batch: Sequence[Sequence[int]], special: bool) -> list[bytes]:
    call = llama().llama_detokenize
    vocab = _vocab()
    buffer = ctypes.create_string_buffer(1 << 16)
    texts = []
    for ids in batch:
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        while (length := call(vocab, tokens, len(ids), buffer, len(buffer), False, special)) < 0:
            buffer = ctypes.create_string_buffer(-2 * length)
        texts.append(ctypes.string_at(buffer, length))
    return texts


def _tokenize_all(cases: Sequence[tuple[bytes, bool, bool]]) -> list[list[int]]:
    call = llama().llama_tokenize
    vocab = _vocab()
    buffer = (ctypes.c_int32 * 4096)()
    rows = []
    for text, add_special, parse_special in cases:
        while (count := call(vocab, text, len(text), buffer, len(buffer), add_special, parse_special)) < 0:
            buffer = (ctypes.c_int32 * -count)()
        rows.append(buffer[:count])
    return rows


def _vocab() -> Any:
    return llama().llama_model_get_vocab(_models[-1])
