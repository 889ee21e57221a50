"""Whether a fault changes what llama.cpp does, in any use. It shares no input or bound with the gate."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggufpress.convert.checkpoint.lazy import Array
from ggufpress.core.child import Child, ChildFailed
from ggufpress.formats.mapped import PREDICTION_LAYERS, MappedModel, predicts_tokens
from ggufpress.formats.proof import Input
from ggufpress.measure.metrics import log_softmax
from ggufpress.runtime import exact
from ggufpress.runtime.library import llama
from ggufpress.runtime.loading import load_model

TEXTS = ("Don't  panic: 12345 + 0.5\n\n\tend ", "<|im_start|>Größe , 满潮 .<|im_end|>", "")
ROLES = ("fim_pre", "fim_suf", "fim_mid")
# A fault counts if it at least doubles the right file's own distance from F32.
NOISE_FACTOR = 2
PASSAGE_TOKENS, IMAGE_HEIGHT, IMAGE_WIDTH = 30, 12, 20


@dataclass(frozen=True)
class Behaviour:
    """`rows` are the results in each use. `served` is what llama-server makes of texts, stops and lengths."""

    rows: Mapping[str, Array]
    served: object


class Observer:
    """One process runs file after file."""

    def __init__(self, model: MappedModel, folder: Path) -> None:
        self.kind, self.folder = model.kind, folder / "observed"
        self.child = Child("llama.cpp", env={"PYTHONPATH": str(Path(__file__).parents[1])})
        random = np.random.default_rng(0)
        every_token = tuple(random.permutation(model.embedding_rows).tolist())
        self.uses = {"every token": [Input(every_token)]}
        if self.kind == "reranker":
            starts = range(0, len(every_token), PASSAGE_TOKENS)
            self.uses = {"passages": [Input(every_token[at : at + PASSAGE_TOKENS]) for at in starts]}
        if self.kind == "causal":
            ids = random.integers(model.embedding_rows, size=model.setting("context_length"))
            self.uses["a full context"] = [Input(tuple(ids.tolist()))]
        if model.setting("rope.dimension_sections"):
            rows, columns = np.divmod(np.arange(IMAGE_HEIGHT * IMAGE_WIDTH), IMAGE_WIDTH)
            axes = tuple(tuple(axis.tolist()) for axis in (0 * rows, rows, columns))
            self.uses["an image"] = [Input(every_token[: len(rows)], image_positions=axes)]
        if model.setting(PREDICTION_LAYERS):
            self.uses["a draft"] = [Input(every_token)]

    def observe(self, path: Path) -> Behaviour | None:
        """None for a file that does not run."""
        try:
            return self.child.call(_observe, exact.ExactRun((path,), self.kind, 1), self.uses, self.folder)
        except ChildFailed:
            return None

    def differs(self, exact: Behaviour, right: Behaviour, mutant: Behaviour) -> bool:
        if mutant.served != right.served:
            return True
        for use, rows in exact.rows.items():
            if mutant.rows[use].shape != rows.shape:
                return True
            noise, error = (self._errors(rows, each.rows[use]) for each in (right, mutant))
            if not (
                error.mean() <= NOISE_FACTOR * noise.mean() and error.max() <= NOISE_FACTOR * noise.max()
            ):
                return True
        return False

    def _errors(self, exact: Array, found: Array) -> Array:
        if predicts_tokens(self.kind):
            return (np.exp(exact) * (exact - found)).sum(axis=1)
        return np.square(exact - found).sum(axis=1)


def _observe(run: exact.ExactRun, uses: Mapping[str, Sequence[Input]], folder: Path) -> Behaviour:
    rows = {}
    for use, inputs in uses.items():
        exact.save_answers(replace(run, prediction_layer=0) if use == "a draft" else run, inputs, folder)
        answers = exact.load_answers(folder, len(inputs))
        pooled = [answer.pooled[None] for answer in answers if answer.pooled is not None]
        found = np.concatenate([*pooled, *(answer.rows for answer in answers)])
        rows[use] = log_softmax(found) if predicts_tokens(run.kind) else found
    model = load_model(run.paths)
    served = _served(model, run.kind == "reranker")
    llama().llama_model_free(model)
    return Behaviour(rows, served)


def _served(model: Any, ranks: bool) -> object:
    api, encoded = llama(), []
    vocab = api.llama_model_get_vocab(model)
    for text in map(str.encode, TEXTS):
        ids = (api.llama_token * 100)()
        encoded.append(ids[: api.llama_tokenize(vocab, text, len(text), ids, len(ids), True, True)])
    stops = [
        token for token in range(api.llama_vocab_n_tokens(vocab)) if api.llama_vocab_is_eog(vocab, token)
    ]
    infill = [getattr(api, f"llama_vocab_{role}")(vocab) for role in ROLES]
    count = ctypes.c_int32()
    suppressed = api.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))[: count.value]
    separates = ranks and api.llama_vocab_get_add_sep(vocab)
    # The server takes no longer prompt than the context, and an image must have the width of the inputs.
    sizes = api.llama_model_n_ctx_train(model), api.llama_model_n_embd_inp(model)
    return encoded, stops, infill, suppressed, separates, sizes
