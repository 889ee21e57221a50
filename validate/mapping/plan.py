"""How much of a model the proof can run within a cap on memory, and on how many tokens."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...formats.mapped import MappedModel, MappedTensor, predicts_tokens
from .lengths import Lengths

F32_BYTES = 4
TOKENS = 512
PAST_WINDOW = 128
# A window that llama.cpp ignores has nothing to prove, so it is passed only where that is cheap.
LONGEST_IGNORED_WINDOW = 1024
FEW_LAYERS = 4
VOCABULARY_STEPS = (32768, 8192)
# The interpreter with torch and transformers loaded.
BASE_MEMORY = 500 << 20

BLOCK = re.compile(r"\bblk\.(\d+)\.")
BY_TOKEN = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
BY_LAYER = ("per_layer_token_embd.weight", "per_layer_model_proj.weight")


@dataclass(frozen=True)
class Part:
    """These layers, with the first so many experts, and the first so many rows of the vocabulary."""

    layers: tuple[int, ...]
    experts: int
    vocabulary: int


@dataclass(frozen=True)
class ProofPlan:
    """`part` is None for the whole model. If not even a part `fits`, `memory` is the least that would."""

    description: str
    fits: bool = True
    scope: str = ""
    part: Part | None = None
    tokens: int = 0
    disk: int = 0
    memory: int = 0


def plan_proof(model: MappedModel, lengths: Lengths, memory: int, disk: int | None = None) -> ProofPlan:
    """With a cap on the `disk`, only a part is run: the whole needs all of the source's files at once."""
    least = 0
    for plan in proof_plans(model, lengths):
        least = plan.memory
        if plan.memory <= memory and (disk is None or (plan.part and plan.disk <= disk)):
            return plan
    return ProofPlan(
        f"Even the smallest part of the model needs {least / 2**30:.1f} GiB for the proof, "
        f"and the cap on memory is {memory / 2**30:.1f} GiB. Raise --memory.",
        fits=False,
        memory=least,
    )


def proof_plans(model: MappedModel, lengths: Lengths) -> Iterator[ProofPlan]:
    """The best first. Passing a sliding window counts for more than running every layer."""
    model = model.without_prediction_layers()
    whole = _whole(model)
    for tokens in _token_counts(model, lengths):
        for part in (whole, *_parts(model)):
            scope = _scope(model, part)
            weights = _bytes(model, part)
            description = f"Will compare {scope}, in F32, with transformers on {tokens:,} tokens."
            # An excerpt of the source is at most as large as its F32 file.
            disk = weights * (1 if part == whole else 2) + 2 * _answer_bytes(model, part)
            memory = _memory(model, part, tokens)
            yield ProofPlan(description, True, scope, None if part == whole else part, tokens, disk, memory)


def _whole(model: MappedModel) -> Part:
    layers = max(model.setting("block_count"), model.setting("decoder_block_count", 0))
    return Part(tuple(range(layers)), model.setting("expert_count", 0), model.embedding_rows)


def _token_counts(model: MappedModel, lengths: Lengths) -> list[int]:
    """The longest first. LongRoPE's short factors show only on inputs within their context."""
    ignored = [setting.agrees_up_to for setting in model.ignored]
    windows = [n for n in lengths.windows if n not in ignored]
    windows += [n for n in ignored if n <= LONGEST_IGNORED_WINDOW]
    widest = max((n for n in windows if n < lengths.short_context), default=0)
    counts = {min(lengths.short_context, n) for n in (TOKENS, max(TOKENS, widest + PAST_WINDOW))}
    return sorted(counts, reverse=True)


def _parts(model: MappedModel) -> Iterator[Part]:
    """Ever smaller parts: fewer layers, then fewer experts, then fewer rows of the vocabulary."""
    whole = _whole(model)
    layers = _first_of_each_kind(model)
    if len(layers) == 1:
        for count in range(min(FEW_LAYERS, len(whole.layers)), 1, -1):
            yield Part(whole.layers[:count], whole.experts, whole.vocabulary)
    experts = whole.experts
    yield Part(layers, experts, whole.vocabulary)
    if model.adapted or model.kind == "reranker":  # Their own tensors and tokens are not cut.
        return
    for experts in _fewer_experts(model):
        yield Part(layers, experts, whole.vocabulary)
    yield from (Part(layers, experts, rows) for rows in VOCABULARY_STEPS if rows < whole.vocabulary)


def _first_of_each_kind(model: MappedModel) -> tuple[int, ...]:
    contents = defaultdict(set)
    for tensor in model.tensors:
        block = BLOCK.search(tensor.name)
        if block:
            contents[int(block[1])].add((BLOCK.sub("", tensor.name), tensor.shape))
    firsts: dict[object, int] = {}
    for layer in sorted(contents):
        firsts.setdefault((frozenset(contents[layer]), model.layer_kinds[layer : layer + 1]), layer)
    return tuple(firsts.values())


def _fewer_experts(model: MappedModel) -> list[int]:
    """Counts that still leave the router a choice, among whole groups of at least two."""
    used = model.setting("expert_used_count", 0)
    groups = max(1, model.setting("expert_group_count", 1))
    chosen_groups = model.setting("expert_group_used_count", 1) if groups > 1 else 1
    counts = [groups * max(2, math.ceil(wanted / chosen_groups)) for wanted in (4 * used, 2 * used, used + 1)]
    return [count for count in counts if count < model.setting("expert_count", 0)]


def _scope(model: MappedModel, part: Part) -> str:
    whole = _whole(model)
    if part == whole:
        return "the whole model"
    cuts = [f"layer{'s' * (len(part.layers) > 1)} {', '.join(map(str, part.layers))} of {len(whole.layers)}"]
    if part.experts < whole.experts:
        cuts.append(f"the first {part.experts} of {whole.experts} experts")
    if part.vocabulary < whole.vocabulary:
        cuts.append(f"the first {part.vocabulary:,} of {whole.vocabulary:,} embedding rows")
    return f"a part of the model with every kind of layer ({'; '.join(cuts)})"


def _memory(model: MappedModel, part: Part, tokens: int) -> int:
    """transformers' peak, which is above llama.cpp's: the two never run at once."""
    # It reads 16-bit weights beside the F32 ones, and copies experts as it stacks them.
    weights = _bytes(model, part) * 3 // 2 + _bytes(model, part, only="_exps.")
    heads = model.setting("attention.head_count", 1)
    scores = 3 * F32_BYTES * (max(heads) if isinstance(heads, tuple) else heads) * tokens**2
    return int(BASE_MEMORY + weights + scores + 3 * _answer_bytes(model, part))


def _answer_bytes(model: MappedModel, part: Part) -> int:
    if predicts_tokens(model.kind):
        return F32_BYTES * TOKENS * part.vocabulary
    return 0


def _bytes(model: MappedModel, part: Part, only: str = "") -> int:
    whole = _whole(model)
    return F32_BYTES * sum(_weights(tensor, part, whole) for tensor in model.tensors if only in tensor.name)


def _weights(tensor: MappedTensor, part: Part, whole: Part) -> int:
    weights = math.prod(tensor.shape)
    block = BLOCK.search(tensor.name)
    if block and int(block[1]) not in part.layers:
        return 0
    if "_exps." in tensor.name:
        weights = weights * part.experts // whole.experts
    if tensor.name in BY_TOKEN:
        weights = weights * part.vocabulary // whole.vocabulary
    if tensor.name in BY_LAYER:
        weights = weights * len(part.layers) // len(whole.layers)
    return weights
