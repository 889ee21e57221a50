"""Running a mapped model in llama.cpp and its source in transformers, one after the other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...convert.quantize.encode import checked_rows
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Header, Metadata
from ...formats.mapped import TOKEN_TYPES, IgnoredSetting, MappedModel, ModelKind, predicts_tokens
from ...formats.output import write_header_only
from ...formats.proof import TOKENS, Answer, Input
from ...measure.metrics import log_softmax, perplexity
from ...measure.scratch_model import EXACT, bare_vocabulary, tensors_in
from ...reference.answers import Variation, load_answers, save_answers
from ...reference.checkpoint import Checkpoint, reference_child
from ...runtime import exact
from ...runtime.exact import ExactRun, Usage
from ...runtime.library import runtime_child
from ...runtime.model import failures_explained
from .distance import Distance, measure
from .inputs import without_token_types

CONTEXT_STEP = 256  # llama.cpp rounds a context up to this.

Settings = tuple[IgnoredSetting, ...]


class NoReference(SourceError):
    """The source cannot be run, so nothing is known of the conversion."""


@dataclass(frozen=True)
class Comparison:
    """`proved` is against transformers with llama.cpp's values for the `ignored` settings, `true` without.

    `perplexity` is the source's own, on prose.
    """

    proved: Distance
    true: Distance
    ignored: Settings
    perplexity: float | None
    usage: Usage


@dataclass(frozen=True)
class Proof:
    """Needs nothing of the architecture but its keys and tensors. A crash of either side is `ChildFailed`."""

    files: SourceFiles
    source: Checkpoint
    vocab: Metadata
    scratch: Path
    threads: int
    lora: Path | None = None
    prediction_layer: int | None = None

    def compare(self, model: MappedModel, inputs: Sequence[Input]) -> Comparison:
        contexts = _contexts(model, inputs)
        folders = self._run_source(model, [(), *contexts.values()], inputs)
        true = load_answers(self.source, folders[()], len(inputs))
        path = self.scratch / "proof.gguf"
        keys = {**(self.vocab or bare_vocabulary(model)), **model.metadata}
        write_header_only(path, Header(keys, tensors_in(model, EXACT)))
        tensors = {tensor.name: tensor for tensor in model.tensors}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}

        def read_rows(name: str, start: int, stop: int) -> object:
            return checked_rows(tensors[name], (start, stop), ["F32"])

        used: dict[str, set[int]] = {}
        for context, ignored in contexts.items():
            # transformers takes LongRoPE's long factors at far positions, and llama.cpp in a long context.
            given = [each for each in inputs if context == max(contexts) or not each.positions]
            folder = folders[_names(ignored)]
            run = ExactRun(
                (path,), model.kind, self.threads, shapes, context, self.lora, self.prediction_layer, folder
            )
            found, usage = runtime_answers(run, given, self.scratch / "runtime", read_rows)
            used = usage.weights = used | usage.weights
            proved = measure(model.kind, given, found, load_answers(self.source, folder, len(inputs)))
            if not proved.close:
                break
        of_true = measure(model.kind, given, found, true) if ignored else proved
        return Comparison(proved, of_true, ignored, prose_perplexity(model.kind, inputs[0], true[0]), usage)

    def _run_source(
        self, model: MappedModel, variants: Sequence[Settings], inputs: Sequence[Input]
    ) -> dict[tuple[str, ...], Path]:
        """For each set of settings, the folder with transformers' answers when it ignores them."""
        folders: dict[tuple[str, ...], Path] = {}
        has_types = any(TOKEN_TYPES in _names(ignored) for ignored in variants)
        experts = None
        if model.setting("expert_count"):
            experts = model.setting("expert_count"), int(np.max(model.setting("expert_used_count", 0)))
        with reference_child(self.files, self.source.code) as child:
            for names, ignored in {_names(ignored): ignored for ignored in variants}.items():
                folder = folders[names] = self.scratch / f"source-{len(folders)}"
                values = {key: value for setting in ignored for key, value in setting.runtime_values.items()}
                variation = Variation(values, experts=experts, prediction_layer=self.prediction_layer)
                given = inputs if has_types and TOKEN_TYPES not in names else without_token_types(inputs)
                try:
                    child.call(save_answers, self.source, variation, given, folder, self.threads)
                except (ChildFailed, SourceError) as failure:
                    if self.prediction_layer is None:
                        raise
                    raise NoReference(
                        f"The source's prediction layer does not run. {failure.cause}"
                    ) from None
        return folders


def runtime_answers(
    run: ExactRun, inputs: Sequence[Input], folder: Path, read_rows: Callable[..., object] | None = None
) -> tuple[list[Answer], Usage]:
    """`read_rows` gives the weights that the run wants supplied."""
    with (
        runtime_child(numpy_threads=run.threads, answer=read_rows) as child,
        failures_explained(child, run.paths[0].parent),
    ):
        usage = child.call(exact.save_answers, run, inputs, folder)
    return exact.load_answers(folder, len(inputs)), usage


def prose_perplexity(kind: ModelKind, prose: Input, answer: Answer) -> float | None:
    """On its start, since a long input repeats itself."""
    if not predicts_tokens(kind):
        return None
    targets = prose.ids[kind == "causal" : TOKENS // 2]
    return perplexity(
        [log_softmax(np.array(row))[target] for row, target in zip(answer.rows, targets, strict=False)]
    )


def _contexts(model: MappedModel, inputs: Sequence[Input]) -> dict[int, Settings]:
    """The least contexts at which llama.cpp computes different things, with the settings that it ignores."""
    shortest = math.ceil(max(len(each.ids) for each in inputs) / CONTEXT_STEP) * CONTEXT_STEP
    limits = sorted({setting.above_context for setting in model.ignored} - {0})
    contexts = {} if limits and limits[0] < shortest else {0: 0}
    contexts |= {limit + 1: limit for limit in limits}
    return {
        context: tuple(setting for setting in model.ignored if setting.above_context <= limit)
        for context, limit in contexts.items()
    }


def _names(settings: Sequence[IgnoredSetting]) -> tuple[str, ...]:
    return tuple(setting.name for setting in settings)
