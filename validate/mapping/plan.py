"""On how many tokens the proof runs, and what it needs for that. Each side holds one weight at a time."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from ...formats.mapped import MappedModel, predicts_tokens
from ...formats.proof import FEW_LOGITS, TOKENS
from ...reference.lengths import Lengths
from .distance import PAST_WINDOW

F32_BYTES = 4
# A window that llama.cpp ignores has nothing to prove, so it is passed only where that is cheap.
LONGEST_IGNORED_WINDOW = 1024
# An indexer must have this many tokens to choose from, for each one that it keeps.
INDEXER_CHOICE = 1.25
# The chat, the added tokens, the far positions and the experts take about so many tokens beside the prose.
OTHER_TOKENS = 1024
# The interpreter with torch and transformers loaded.
BASE_MEMORY = 500 << 20
# A layer with a state of its own cannot skip positions.
RECURRENT = re.compile(r"ssm_|shortconv|time_mix")
# transformers multiplies by all of these families' experts at once.
WHOLE_STACKS = ("llama4",)


@dataclass(frozen=True)
class ProofPlan:
    """If it does not fit, `memory` is the least that would."""

    description: str
    fits: bool
    lengths: Lengths
    tokens: int
    disk: int
    memory: int


def plan_proof(model: MappedModel, lengths: Lengths, memory: int) -> ProofPlan:
    """The longest text that is called for, if the memory holds it."""
    if any(RECURRENT.search(tensor.name) for tensor in model.tensors):
        lengths = replace(lengths, takes_positions=False)
    for tokens in _token_counts(model, lengths):
        needed = _memory(model, tokens)
        if needed <= memory:
            break
    description = f"Will compare the whole model, in F32, with transformers on {tokens:,} tokens."
    if needed > memory:
        description = (
            f"The proof needs {needed / 2**30:.1f} GiB for the largest weight and {tokens:,} tokens, "
            f"and the cap on memory is {memory / 2**30:.1f} GiB. Raise --memory."
        )
    # Answers wait on disk: llama.cpp's, and transformers' with and without the settings that it ignores.
    answers = _logit_bytes(model) + F32_BYTES * OTHER_TOKENS * min(FEW_LOGITS, model.embedding_rows)
    disk = answers * (2 + len({setting.above_context for setting in model.ignored}))
    routes = (
        F32_BYTES * (tokens + OTHER_TOKENS) * model.setting("expert_count", 0) * model.setting("block_count")
    )
    return ProofPlan(description, needed <= memory, lengths, tokens, disk + routes, needed)


def _token_counts(model: MappedModel, lengths: Lengths) -> list[int]:
    """The longest first. LongRoPE's short factors show only on inputs within their context.

    Far positions and `source_settings` also judge a window. Only a long text judges an indexer.
    """
    least = TOKENS
    if lengths.indexed_tokens and lengths.indexed_tokens < lengths.short_context:
        least = max(least, math.ceil(INDEXER_CHOICE * lengths.indexed_tokens))
    ignored = [setting.agrees_up_to for setting in model.ignored]
    windows = [n for n in lengths.windows if n not in ignored]
    windows += [n for n in ignored if n <= LONGEST_IGNORED_WINDOW]
    widest = max((n for n in windows if n < lengths.short_context), default=0)
    counts = {min(lengths.short_context, n) for n in (least, max(least, widest + PAST_WINDOW))}
    return sorted(counts, reverse=True)


def _memory(model: MappedModel, tokens: int) -> int:
    """The two sides never run at once. libllama clears a whole cache before the first layer runs."""
    largest = widest = 0
    for tensor in model.tensors:
        if tensor.name.endswith("embd.weight") and tensor.name != model.head:
            continue  # Only the rows that are looked up are read.
        is_by_expert = "_exps." in tensor.name and model.architecture not in WHOLE_STACKS
        largest = max(largest, math.prod(tensor.shape[-2:] if is_by_expert else tensor.shape))
        if "blk." in tensor.name:
            widest = max(widest, *tensor.shape)
    # A weight is read in 16 bits, and then widened.
    weight = F32_BYTES * largest * 3 // 2
    scores = 3 * F32_BYTES * int(np.max(model.setting("attention.head_count", 1))) * tokens**2
    activations = 4 * F32_BYTES * (tokens + OTHER_TOKENS) * widest
    cache = 2 * model.cache_bytes(tokens)
    return BASE_MEMORY + weight + max(scores, 2 * _logit_bytes(model), cache) + activations


def _logit_bytes(model: MappedModel) -> int:
    return F32_BYTES * TOKENS * model.embedding_rows if predicts_tokens(model.kind) else 0
