"""Whether a fault changes what llama.cpp does. This shares no input and no bound with the gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufpress.convert.checkpoint.lazy import Array
from ggufpress.core.child import Child, ChildFailed
from ggufpress.formats.mapped import MappedModel, ModelKind, predicts_tokens
from ggufpress.measure.metrics import log_softmax
from ggufpress.runtime import model as session
from ggufpress.runtime.library import llama

TEXTS = ("Don't  panic: 12345 + 0.5\n\n\tend ", "<|im_start|>Größe , 满潮 .<|im_end|>", "")
ROLES = ("fim_pre", "fim_suf", "fim_mid")
# A fault counts if it at least doubles the right file's own distance from F32.
NOISE_FACTOR = 2


@dataclass(frozen=True)
class Behaviour:
    """`rows` are results on every token, in a random order. `vocabulary` is what happens to some texts."""

    rows: Array
    vocabulary: object


class Observer:
    """One process runs file after file."""

    def __init__(self, model: MappedModel) -> None:
        self.kind, self.child = (
            model.kind,
            Child("llama.cpp", env={"PYTHONPATH": str(Path(__file__).parents[1])}),
        )
        ids = np.random.default_rng(0).permutation(model.embedding_rows).tolist()
        self.inputs = (
            [ids[at : at + 30] for at in range(0, len(ids), 30)] if self.kind == "reranker" else [ids]
        )

    def observe(self, path: Path) -> Behaviour | None:
        """None for a file that does not run."""
        try:
            return self.child.call(_observe, path, self.kind, self.inputs)
        except ChildFailed:
            return None

    def differs(self, exact: Behaviour, right: Behaviour, mutant: Behaviour) -> bool:
        if mutant.vocabulary != right.vocabulary or mutant.rows.shape != right.rows.shape:
            return True
        noise, error = (self._errors(exact.rows, each.rows) for each in (right, mutant))
        return not (error.mean() <= NOISE_FACTOR * noise.mean() and error.max() <= NOISE_FACTOR * noise.max())

    def _errors(self, exact: Array, found: Array) -> Array:
        if predicts_tokens(self.kind):
            return (np.exp(exact) * (exact - found)).sum(axis=1)
        return np.square(exact - found).sum(axis=1)


def _observe(path: Path, kind: ModelKind, inputs: Sequence[list[int]]) -> Behaviour:
    session._load([path], 1, False, 512, kind == "reranker")
    loaded, api = session._session, llama()
    try:
        return Behaviour(np.concatenate([_rows(kind, ids) for ids in inputs]), _vocabulary(loaded.vocab))
    finally:
        for context in loaded.contexts.values():
            api.llama_free(context)
        api.llama_model_free(loaded.model)


def _rows(kind: ModelKind, ids: list[int]) -> Array:
    if kind == "reranker":
        return session._embeddings(ids, "pooled").copy()
    if kind == "embedding":
        pooled = session._embeddings(ids, "pooled").mean(axis=0, keepdims=True)
        return np.concatenate([pooled, session._embeddings(ids, "states")])
    ids = session._begin(ids)
    starts = range(0, len(ids), session.BATCH)
    return log_softmax(
        np.concatenate([session._logits(ids[at : at + session.BATCH], at).copy() for at in starts])
    )


def _vocabulary(vocab: Any) -> object:
    api, encoded = llama(), []
    for text in map(str.encode, TEXTS):
        ids = (api.llama_token * 100)()
        encoded.append(ids[: api.llama_tokenize(vocab, text, len(text), ids, len(ids), True, True)])
    stops = [
        token for token in range(api.llama_vocab_n_tokens(vocab)) if api.llama_vocab_is_eog(vocab, token)
    ]
    return encoded, stops, [getattr(api, f"llama_vocab_{role}")(vocab) for role in ROLES]
