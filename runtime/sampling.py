"""Sampling many texts side by side, at temperature 1. For use in a child process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import SourceError
from .batch import Entry, evaluate, evaluate_entries
from .library import llama
from .loading import load_model, new_context

_model: Any = None
_steps: Iterator[list[int]]


def load(path: Path) -> None:
    global _model
    _model = load_model([path]) or _give_up()


def start(prompts: Sequence[Sequence[int]], count: int, choices: int, seed: int, threads: int) -> None:
    """With room for `count` more tokens in each text, from the first `choices` of the vocabulary."""
    global _steps
    _steps = _sampled_steps(prompts, count, choices, seed, threads)


def next_tokens() -> list[int]:
    """One for each text. None stops early."""
    return next(_steps)


def _sampled_steps(
    prompts: Sequence[Sequence[int]], count: int, choices: int, seed: int, threads: int
) -> Iterator[list[int]]:
    api = llama()
    vocabulary_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(_model))
    longest = count + max(map(len, prompts))
    context = new_context(_model, threads, n_seq_max=len(prompts), n_ctx=len(prompts) * longest) or _give_up()
    random = np.random.default_rng(seed)
    texts = [list(prompt) for prompt in prompts]
    for sequence, ids in enumerate(texts):
        if ids[:-1] and evaluate("decode", context, ids[:-1], 0, all_outputs=False, sequence=sequence):
            _give_up()
    for still_to_come in reversed(range(count)):
        entries = [Entry(ids[-1], len(ids) - 1, sequence, True) for sequence, ids in enumerate(texts)]
        if evaluate_entries("decode", context, entries):
            _give_up()
        rows = np.ctypeslib.as_array(api.llama_get_logits(context), (len(texts), vocabulary_size))
        for ids, logits in zip(texts, rows[:, :choices], strict=True):
            totals = np.cumsum(np.exp(logits - logits.max()))
            if not np.isfinite(totals[-1]):
                _give_up()
            ids.append(int(np.searchsorted(totals, np.float32(random.random()) * totals[-1])))
        if not still_to_come:
            api.llama_free(context)
        yield [ids[-1] for ids in texts]


def _give_up() -> Any:
    raise SourceError(
        "llama.cpp could not sample a calibration text from the model.",
        "Build Q8_0 alone, and the gate will name the cause.",
    )
