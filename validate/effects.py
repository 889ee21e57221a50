"""What a difference between llama.cpp and the source does to a user, and from where on it is material.

The bounds are those up to which a card calls a quant "very close to the original". A limit may cost a user
what such a quant does, and no more.
"""

from collections.abc import Sequence

import numpy as np

from ..core.tokenizer import Ids
from ..formats.mapped import MappedModel, MappedTensor
from ..formats.quants import VERY_CLOSE_COSINE, VERY_CLOSE_KL
from ..measure.metrics import kl_divergence, log_softmax
from ..runtime.ggml import widen
from ..runtime.model import Model
from .subject import Results

MATERIAL_KL, MATERIAL_COSINE = VERY_CLOSE_KL, VERY_CLOSE_COSINE
# In log odds. It moves an even chance of relevance by six points.
MATERIAL_SCORE = 0.25
ANSWER_TOKENS = 24
SAMPLED_ROWS = 2048
# Noise reaches 1, give or take a few hundredths. The trained models that we measured reach 2.6 or more.
STRUCTURE_OF_NOISE = 1.5


def answer_divergence(model: Model, expected: Ids, actual: Ids) -> float:
    """The mean KL over the answer to the `expected` prompt, when the model is given the `actual` one."""
    answer = model.generate(expected, ANSWER_TOKENS).ids
    right, found = (log_softmax(model.answer_logits(prompt, answer)) for prompt in (expected, actual))
    return float(np.mean([abs(kl_divergence(*rows)) for rows in zip(right, found, strict=True)]))


def is_untrained(model: MappedModel | None, results: Results) -> bool:
    """Whether no difference can be felt, since the model predicts nothing and its weights are noise."""
    predicts = any(check.figures.get("trained") for check in (*results.earlier, *results.this_run))
    return not predicts and has_random_weights(model)


def has_random_weights(model: MappedModel | None) -> bool:
    """Whether the embeddings are mere noise.

    `source_rows` holds these rows to the source's. A model that cannot be looked at counts as trained.
    """
    tensors: Sequence[MappedTensor] = model.tensors if model else ()
    table = next((tensor for tensor in tensors if tensor.name == "token_embd.weight"), None)
    if table is None:
        return False
    chunks = [widen(table.read(start, stop)) for start, stop in table.chunks() if start < SAMPLED_ROWS]
    rows = np.nan_to_num(np.concatenate(chunks)[:SAMPLED_ROWS]).astype(np.float64)
    # Independent values have no direction that stands out: their largest singular value is this edge.
    edge = np.sqrt(np.mean(rows**2)) * sum(map(np.sqrt, rows.shape))
    return bool(np.linalg.norm(rows, 2) < STRUCTURE_OF_NOISE * edge)
