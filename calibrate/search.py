"""Choosing each tensor's type, so that a file of a given size loses least.

Each kind of tensor is quantized alone, and so is each band of layers, and the model is run. That shows how
much each kind matters, and how that is spread over the depth. The rounding error of each type then predicts
its loss, and `allocate` spends the bytes. A prediction can be wrong, so that choice is run beside two plain
ones on other text, and gives way to one that is clearly better.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType

from ..convert.checkpoint.lazy import Array
from ..convert.quantize.coverage import EXEMPT_TENSORS, usable_importance
from ..convert.quantize.plan import Mix, plan_types
from ..convert.quantize.pool import run_in_order
from ..convert.quantize.rounding import compensated_tensors
from ..convert.quantize.write import Kernels
from ..core import events
from ..core.errors import UsageError
from ..core.sizes import human_size
from ..formats.header import Header, Metadata, TensorInfo, lay_out
from ..formats.imatrix import ImportanceMatrix
from ..formats.mapped import MappedModel, MappedTensor
from ..measure.evaluation import Encoder, Evaluation, make_evaluation
from ..measure.figures import MEASURES, KeptAnswers, compare_rows, keep_answers
from ..measure.scratch_model import calibration_quant, write_scratch_model
from ..runtime.ggml import Floats
from ..text.samples import natural_texts
from .allocation import CANDIDATES, Option, allocate, rounding_errors, stored_size
from .compensation import Compensation
from .depth import depth_bands, layer_of

PROBE_TYPE = "IQ4_NL"
PROBE_TOKENS, TRIAL_TOKENS = 512, 1024
TRIED_MIXES = 3
STANDARD_ERRORS = 2
LEAST_LOSS = 1e-9
# A tensor that takes no part in the output cannot be measured, so it gets no less than this mix gives it.
LEAST_UNMEASURED_MIX = "Q4_K_M"

# The type of each tensor, by its name.
Types = Mapping[str, str]
# The files of tensors that are compensated.
Rounded = Mapping[TensorInfo, Path]
NONE_ROUNDED: Rounded = MappingProxyType({})


def first_unless_beaten(losses: Mapping[str, Array]) -> str:
    """A few tokens can make up most of a trial's loss, so a lower mean alone may be chance."""
    first = next(iter(losses))
    better = []
    for name, by_row in losses.items():
        gains = losses[first] - by_row
        if gains.mean() > STANDARD_ERRORS * gains.std() / math.sqrt(len(gains)):
            better.append(name)
    return min(better, key=lambda name: losses[name].mean(), default=first)


def _without_first_tokens(evaluation: Evaluation) -> Evaluation:
    """Nobody uses what a model predicts from a single token, yet that can be nearly all of a layer's loss.

    The first token has huge activations, which a late layer must cancel exactly. What other tokens read from
    it still counts, in their own loss.
    """
    windows = [replace(window, scored=window.scored[1:]) for window in evaluation.windows]
    return replace(evaluation, windows=tuple(windows))


@dataclass
class TypeSearch:
    """It runs files on texts that the gate does not measure on."""

    model: MappedModel
    vocab: Metadata
    encode: Encoder
    imatrix: ImportanceMatrix
    folder: Path
    threads: int
    kernels: Kernels

    def best_types(self, quant: str, budget: int, base: str, compensation: Compensation | None) -> Types:
        """The tensors may take `budget` bytes. `base` is the standard mix that comes nearest to that."""
        standard = self._with_unmeasured_protected(self._types_of(base, self.imatrix))
        trials = {
            "the chosen types": {**standard, **self._allocated(quant, standard, budget)},
            base: standard,
            "one type for all layers": self._largest_uniform(standard, budget),
        }
        trials = {name: types for name, types in trials.items() if self._size(types) <= budget}
        rounded: dict[TensorInfo, Path] = {}
        if compensation:  # One pass serves all trials, and the file itself unless its rounding is `best`.
            tried = [info for types in trials.values() for info in self._infos(types)]
            rounded = compensation.round(compensated_tensors(self.model, self.imatrix, tried))
        losses = {}
        with events.step(f"Comparing mixes for {quant}"):
            for name, types in trials.items():
                losses[name] = self._losses(types, self._held_out, rounded)
        best = first_unless_beaten(losses)
        compared = ", ".join(f"{by_row.mean():.2g} with {name}" for name, by_row in losses.items())
        events.note(f"{quant} takes {best}. On held-out text the loss is {compared}.")
        return {name: kind for name, kind in trials[best].items() if kind != "F32"}

    def _with_unmeasured_protected(self, standard: Types) -> Types:
        types = dict(standard)
        least = self._types_of(LEAST_UNMEASURED_MIX, self.imatrix)
        for tensor in self.model.tensors:
            if tensor.name in self._unmeasured:
                choices = (standard[tensor.name], least[tensor.name])
                types[tensor.name] = max(choices, key=partial(stored_size, tensor))
        return types

    @cached_property
    def _unmeasured(self) -> set[str]:
        """Prediction layers, and whatever else in a layer the calibration never reached."""
        running = {tensor.name for tensor in self.model.without_prediction_layers().tensors}
        unmeasured = set()
        for tensor in self.model.tensors:
            entry = self.imatrix.entries.get(tensor.name)
            is_reached = layer_of(tensor.name) is None or (entry and entry.counts.any())
            if tensor.name not in running or not is_reached:
                unmeasured.add(tensor.name)
        return unmeasured

    def _allocated(self, quant: str, standard: Types, budget: int) -> Types:
        fixed_bytes = 0
        for tensor in self.model.tensors:
            if tensor.name not in self._errors:
                fixed_bytes += stored_size(tensor, standard[tensor.name])
        chosen = allocate(self._options, budget - fixed_bytes)
        if chosen:
            return chosen
        least = fixed_bytes
        for options in self._options.values():
            least += min(option.size for option in options)
        raise UsageError(
            f"{quant} cannot be had: the smallest types that this model's rows allow "
            f"take {human_size(least, up=True)}.",
            "Ask for a larger size.",
        )

    def _largest_uniform(self, standard: Types, budget: int) -> Types:
        for kind in CANDIDATES:
            types = dict(standard)
            for name, errors in self._errors.items():
                if kind in errors and name not in EXEMPT_TENSORS:
                    types[name] = kind
            if self._size(types) <= budget:
                return types
        return standard

    @cached_property
    def _unquantized(self) -> Types:
        return self._types_of(calibration_quant(self.model), False)

    @cached_property
    def _errors(self) -> dict[str, dict[str, float]]:
        """For each tensor whose type is free, its rounding error in each type that it allows."""
        importance = usable_importance(self.model, self.imatrix)
        in_8_bits = self._types_of("Q8_0", False)
        tasks = {}
        for tensor in self.model.tensors:
            is_free = in_8_bits[tensor.name] == "Q8_0" and not tensor.fixed_type
            if is_free and tensor.name not in self._unmeasured:
                tasks[tensor.name] = partial(rounding_errors, tensor, importance.get(tensor.name))
        return dict(zip(tasks, run_in_order(tasks.values(), self.threads), strict=True))

    @cached_property
    def _options(self) -> dict[str, list[Option]]:
        """A kind's loss is shared among its layers as the loss of all kinds together is."""
        free = [tensor for tensor in self.model.tensors if tensor.name in self._errors]
        kinds: dict[str, list[MappedTensor]] = {}
        for tensor in free:
            without_layer = re.sub(r"\.\d+\.", ".", tensor.name)
            kinds.setdefault(without_layer, []).append(tensor)
        bands = depth_bands(free)
        baseline = self._baseline("probe", PROBE_TOKENS, first_half=True)

        def probe(tensors: Sequence[MappedTensor]) -> float:
            probed = dict.fromkeys((tensor.name for tensor in tensors), PROBE_TYPE)
            loss = float(self._losses({**self._unquantized, **probed}, baseline).mean())
            advance(1)
            return loss

        options = {}
        with events.step(
            "Measuring what each kind of tensor and each depth loses", len(kinds) + len(bands)
        ) as advance:
            depth_weights = {tensor.name: 1.0 for tensor in free}
            for band in bands:
                layers = len({layer_of(tensor.name) for tensor in band})
                loss_per_layer = max(probe(band) / layers, LEAST_LOSS)
                depth_weights |= {tensor.name: loss_per_layer for tensor in band}
            for tensors in kinds.values():
                loss_per_weight = probe(tensors) / sum(depth_weights[tensor.name] for tensor in tensors)
                for tensor in tensors:
                    options[tensor.name] = self._options_of(
                        tensor, loss_per_weight * depth_weights[tensor.name]
                    )
        return options

    def _options_of(self, tensor: MappedTensor, probe_loss: float) -> list[Option]:
        errors = self._errors[tensor.name]
        per_error = probe_loss / (errors[PROBE_TYPE] or 1)
        return [Option(kind, stored_size(tensor, kind), per_error * error) for kind, error in errors.items()]

    @cached_property
    def _held_out(self) -> KeptAnswers:
        return self._baseline("held-out", TRIAL_TOKENS, first_half=False)

    def _baseline(self, name: str, tokens: int, first_half: bool) -> KeptAnswers:
        halves = {}
        for title, text in natural_texts().items():
            middle = len(text) // 2
            halves[title] = text[:middle] if first_half else text[middle:]
        evaluation = make_evaluation(
            self.model.kind, Header(self.model.metadata), halves, self.encode, tokens
        )
        if evaluation.kind == "causal":
            evaluation = _without_first_tokens(evaluation)
        (self.folder / name).mkdir(parents=True)
        return keep_answers(evaluation, self._answers(self._unquantized, evaluation), self.folder / name)

    def _losses(self, types: Types, baseline: KeptAnswers, rounded: Rounded = NONE_ROUNDED) -> Array:
        """One for each token, or for each input of an encoder."""
        by_row = compare_rows(baseline, self._answers(types, baseline.evaluation, rounded))
        [measure] = by_row.keys() & MEASURES
        return 1 - by_row[measure] if measure == "cosine" else by_row[measure]

    def _answers(
        self, types: Types, evaluation: Evaluation, rounded: Rounded = NONE_ROUNDED
    ) -> Iterator[Floats]:
        path = self.folder / "trial.gguf"
        tensors = self._infos(types)
        with events.listening(lambda _: None):
            write_scratch_model(
                self.model,
                self.vocab,
                tensors,
                path,
                self.threads,
                kernels=self.kernels,
                imatrix=self.imatrix,
                rounded={info.name: rounded[info] for info in tensors if info in rounded},
            )
        return evaluation.answers([path], self.threads)

    def _infos(self, types: Types) -> tuple[TensorInfo, ...]:
        return lay_out(TensorInfo(each.name, each.shape, types[each.name]) for each in self.model.tensors)

    def _types_of(self, quant: str, imatrix: ImportanceMatrix | bool) -> Types:
        tensors = plan_types(self.model, [Mix(quant, quant)], imatrix)[quant]
        return {info.name: info.type for info in tensors}

    def _size(self, types: Types) -> int:
        return sum(stored_size(tensor, types[tensor.name]) for tensor in self.model.tensors)
