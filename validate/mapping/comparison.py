"""Running a mapped model in llama.cpp and its source in transformers, one after the other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...convert.checkpoint.lazy import Array
from ...formats.header import Metadata, u32
from ...formats.mapped import (
    TOKEN_TYPES,
    IgnoredSetting,
    MappedModel,
    MappedTensor,
    ModelKind,
    predicts_tokens,
)
from ...measure.metrics import log_softmax, perplexity
from ...measure.scratch_model import EXACT, write_scratch_model
from ...runtime.model import open_model
from .distance import Answer, Distance, measure, runtime_answer
from .inputs import Input, without_token_types
from .plan import TOKENS
from .reference import Checkpoint, Variation, load_answers, reference_child, save_answers

CONTEXT_STEP = 256  # llama.cpp rounds a context up to this.
ROUTER, ROUTER_BIAS = "ffn_gate_inp.weight", "ffn_gate_inp.bias"
# With rows this long, each token goes mostly to one expert, so that a single wrong one shows.
ROUTER_ROW_LENGTH = 4
USED_EXPERTS_KEYS = ("num_experts_per_tok", "top_k_experts")

Settings = tuple[IgnoredSetting, ...]


@dataclass(frozen=True)
class Comparison:
    """`proved` is against transformers with llama.cpp's values for the `ignored` settings, `true` without.

    `perplexity` is the source's own, on prose. If `proved` had every expert switched on, `routed` is the same
    with the router choosing. In `experts`, both sides had random routers, to reach them all.
    """

    proved: Distance
    true: Distance
    ignored: Settings
    perplexity: float | None
    routed: Distance | None = None
    experts: Distance | None = None


@dataclass(frozen=True)
class Proof:
    """Needs nothing of the architecture but its keys and tensors. A crash of either side is `ChildFailed`."""

    source: Checkpoint
    pooling: str
    vocab: Metadata
    scratch: Path
    threads: int
    lora: Path | None = None

    def compare(self, model: MappedModel, inputs: Sequence[Input]) -> Comparison:
        first = self._run(model, inputs, Variation())
        experts = model.setting("expert_count")
        assert first
        if not experts or not (first.proved.close or first.proved.mostly_close):
            return first
        settings = dict.fromkeys(USED_EXPERTS_KEYS, experts) | {"n_group": 1, "topk_group": 1}
        keys = {"expert_used_count": experts, "expert_group_count": 1, "expert_group_used_count": 1}
        metadata = {f"{model.architecture}.{key}": u32(count) for key, count in keys.items()}
        model = replace(model, metadata={**model.metadata, **metadata})
        # Where two experts all but tie, rounding picks the other one, and that token's logits jump. The
        # median has shown that the choice is made rightly. With no choice left, the mean must show the rest.
        if not first.proved.close and (all_on := self._run(model, inputs, Variation(settings))):
            first = replace(first, proved=all_on.proved, routed=first.proved)
        if first.proved.close and self._can_switch_experts_on:
            return replace(first, experts=self._with_random_routers(model, inputs[0], settings))
        return first

    def _with_random_routers(
        self, model: MappedModel, prose: Input, settings: Mapping[str, int]
    ) -> Distance | None:
        """The worse of two runs. An expert that one router shuns for all tokens, its negative prefers."""
        router = _random_router(model.setting("expert_count"), model.setting("embedding_length"))
        inputs = [Input(prose.ids[:TOKENS])]
        found = []
        for rows in (router, -router):
            comparison = self._run(_with_router(model, rows), inputs, Variation(settings, rows))
            if not comparison:
                return None
            found.append(comparison.proved)
        return max(found, key=lambda distance: (not distance.close, distance.error))

    @property
    def _can_switch_experts_on(self) -> bool:
        return not self.source.settings.keys().isdisjoint(USED_EXPERTS_KEYS)

    def _run(self, model: MappedModel, inputs: Sequence[Input], variation: Variation) -> Comparison | None:
        """None if the routers cannot be replaced on both sides alike."""
        contexts = _contexts(model, inputs)
        path = self.scratch / "proof.gguf"
        saved, routers = self._references(variation, [(), *contexts.values()], inputs)
        if variation.router is not None and routers != sum(t.name.endswith(ROUTER) for t in model.tensors):
            return None
        write_scratch_model(model, self.vocab, EXACT, path, self.threads)
        for context, ignored in contexts.items():
            # transformers takes LongRoPE's long factors at far positions, and llama.cpp in a long context.
            given = [each for each in inputs if context == max(contexts) or not each.positions]
            references = [saved[names] for names in dict.fromkeys([_names(ignored), ()])]
            with open_model(
                path, threads=self.threads, exact=True, context=context, lora=self.lora
            ) as running:
                found = (runtime_answer(model.kind, running, each) for each in given)
                distances = measure(model.kind, given, found, references)
            if not distances[0].close:
                break
        perplexity = prose_perplexity(model.kind, inputs[0], saved[()][0])
        return Comparison(distances[0], distances[-1], ignored, perplexity)

    def _references(
        self, variation: Variation, variants: Sequence[Settings], inputs: Sequence[Input]
    ) -> tuple[dict[tuple[str, ...], list[Answer]], int]:
        """transformers' answers when it ignores each set of settings, and how many routers it replaced."""
        saved: dict[tuple[str, ...], list[Answer]] = {}
        has_types = any(TOKEN_TYPES in _names(ignored) for ignored in variants)
        with reference_child(self.source.code) as child:
            for names, ignored in {_names(ignored): ignored for ignored in variants}.items():
                folder = self.scratch / f"answers-{len(saved)}"
                values = {key: value for setting in ignored for key, value in setting.runtime_values.items()}
                changed = replace(variation, settings={**values, **variation.settings})
                given = inputs if has_types and TOKEN_TYPES not in names else without_token_types(inputs)
                routers = child.call(save_answers, self.source, changed, given, folder, self.threads)
                saved[names] = load_answers(folder, len(inputs), self.pooling, self.source.dense)
        return saved, routers


def prose_perplexity(kind: ModelKind, prose: Input, answer: Answer) -> float | None:
    """On its start, since a long input repeats itself."""
    if not predicts_tokens(kind):
        return None
    targets = prose.ids[kind == "causal" : TOKENS // 2]
    return perplexity(
        [log_softmax(np.array(row))[target] for row, target in zip(answer.rows, targets, strict=False)]
    )


def _contexts(model: MappedModel, inputs: Sequence[Input]) -> dict[int, Settings]:
    """The contexts at which llama.cpp computes different things, each with the settings that it ignores."""
    shortest = math.ceil(max(len(each.ids) for each in inputs) / CONTEXT_STEP) * CONTEXT_STEP
    contexts = sorted({shortest, *(max(shortest, setting.above_context + 1) for setting in model.ignored)})
    return {context: tuple(s for s in model.ignored if context > s.above_context) for context in contexts}


def _names(settings: Sequence[IgnoredSetting]) -> tuple[str, ...]:
    return tuple(setting.name for setting in settings)


def _random_router(experts: int, width: int) -> Array:
    rows = np.random.default_rng(0).standard_normal((experts, width), np.float32)
    return rows * np.float32(ROUTER_ROW_LENGTH / math.sqrt(width))


def _with_router(model: MappedModel, router: Array) -> MappedModel:
    def replaced(tensor: MappedTensor) -> MappedTensor:
        if tensor.name.endswith(ROUTER_BIAS):
            return replace(tensor, read=lambda *_: np.zeros((1, len(router)), np.float32))
        is_router = tensor.name.endswith(ROUTER) and tensor.shape == router.shape
        if is_router:
            return replace(tensor, read=lambda start, stop: router[start:stop])
        return tensor

    return replace(model, tensors=tuple(map(replaced, model.tensors)))
