"""Choosing each tensor's type, so that a file of a given size loses least.

Each kind of tensor is quantized alone, and the model is run, which shows how much that kind matters. The
rounding error of each type then predicts its loss, and `allocate` spends the bytes. A prediction can be
wrong, so that choice is run beside two plain ones on other text, and the best of the three is taken.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ..convert.quantize.coverage import EXEMPT_TENSORS, usable_importance
from ..convert.quantize.plan import Mix, plan_types
from ..convert.quantize.pool import run_in_order
from ..convert.quantize.rounding import compensated_tensors, round_tensors, rounded_path
from ..convert.quantize.write import Kernels
from ..core import events
from ..core.errors import UsageError
from ..core.sizes import human_size
from ..formats.header import Header, Metadata, TensorInfo, lay_out
from ..formats.imatrix import ImportanceMatrix
from ..formats.mapped import MappedModel, MappedTensor
from ..formats.moments import Moments
from ..measure.evaluation import Encoder, Evaluation, make_evaluation
from ..measure.figures import MEASURES, KeptAnswers, compare_answers, keep_answers
from ..measure.scratch_model import stored_quant, write_scratch_model
from ..runtime.ggml import Floats
from ..text.samples import natural_texts
from .allocation import CANDIDATES, Option, allocate, rounding_errors, stored_size

PROBE_TYPE = "IQ4_NL"
PROBE_TOKENS, TRIAL_TOKENS = 512, 1024

# The type of each tensor, by its name.
Types = Mapping[str, str]


@dataclass
class TypeSearch:
    """It runs files on texts that the gate does not measure on. With `moments`, they are compensated."""

    model: MappedModel
    vocab: Metadata
    encode: Encoder
    imatrix: ImportanceMatrix
    moments: Moments | None
    folder: Path
    threads: int
    kernels: Kernels

    def best_types(self, quant: str, budget: int, base: str) -> Types:
        """The tensors may take `budget` bytes. `base` is the standard mix that comes nearest to that."""
        standard = self._types_of(base, self.imatrix)
        trials = {
            "the chosen types": {**standard, **self._allocated(quant, standard, budget)},
            base: standard,
            "one type for all layers": self._largest_uniform(standard, budget),
        }
        losses = {}
        with events.step(f"Comparing mixes for {quant}"):
            for name, types in trials.items():
                if self._size(types) <= budget:
                    losses[name] = self._loss(types, self._held_out)
        best = min(losses, key=losses.__getitem__)
        compared = ", ".join(f"{loss:.2g} with {name}" for name, loss in losses.items())
        events.note(f"{quant} takes {best}. On held-out text the loss is {compared}.")
        return {name: kind for name, kind in trials[best].items() if kind != "F32"}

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
        return self._types_of(stored_quant(self.model), False)

    @cached_property
    def _errors(self) -> dict[str, dict[str, float]]:
        """For each tensor whose type is free, its rounding error in each type that it allows."""
        importance = usable_importance(self.model, self.imatrix)
        in_8_bits = self._types_of("Q8_0", False)
        tasks = {}
        for tensor in self.model.tensors:
            if in_8_bits[tensor.name] == "Q8_0" and not tensor.fixed_type:
                tasks[tensor.name] = partial(rounding_errors, tensor, importance.get(tensor.name))
        return dict(zip(tasks, run_in_order(tasks.values(), self.threads), strict=True))

    @cached_property
    def _options(self) -> dict[str, list[Option]]:
        """Each kind of tensor is quantized alone, and its layers share that loss equally."""
        kinds: dict[str, list[MappedTensor]] = {}
        for tensor in self.model.tensors:
            if tensor.name in self._errors:
                without_layer = re.sub(r"\.\d+\.", ".", tensor.name)
                kinds.setdefault(without_layer, []).append(tensor)
        options = {}
        baseline = self._baseline("probe", PROBE_TOKENS, first_half=True)
        with events.step("Measuring what each kind of tensor loses", len(kinds)) as advance:
            for tensors in kinds.values():
                probed = dict.fromkeys((tensor.name for tensor in tensors), PROBE_TYPE)
                loss = self._loss({**self._unquantized, **probed}, baseline)
                for tensor in tensors:
                    options[tensor.name] = self._options_of(tensor, loss / len(tensors))
                advance(1)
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
        (self.folder / name).mkdir(parents=True)
        return keep_answers(evaluation, self._answers(self._unquantized, evaluation), self.folder / name)

    def _loss(self, types: Types, baseline: KeptAnswers) -> float:
        figures = compare_answers(baseline, self._answers(types, baseline.evaluation))
        [measure] = figures.keys() & MEASURES
        if measure == "cosine":
            return 1 - float(figures[measure])
        return float(figures[measure])

    def _answers(self, types: Types, evaluation: Evaluation) -> Iterator[Floats]:
        path = self.folder / "trial.gguf"
        tensors = lay_out(TensorInfo(each.name, each.shape, types[each.name]) for each in self.model.tensors)
        with events.listening(lambda _: None):
            write_scratch_model(
                self.model,
                self.vocab,
                tensors,
                path,
                self.threads,
                kernels=self.kernels,
                imatrix=self.imatrix,
                rounded=self._compensated(tensors),
            )
        return evaluation.answers([path], self.threads)

    def _compensated(self, tensors: Sequence[TensorInfo]) -> dict[str, Path]:
        """They stay beside the moments, where later trials and the final file find them."""
        wanted = compensated_tensors(self.model, self.imatrix, tensors)
        if not self.moments or not wanted:
            return {}
        round_tensors(
            self.model, wanted, self.imatrix, self.moments, threads=self.threads, kernels=self.kernels
        )
        return {info.name: rounded_path(self.moments.folder, info) for info in wanted}

    def _types_of(self, quant: str, imatrix: ImportanceMatrix | bool) -> Types:
        tensors = plan_types(self.model, [Mix(quant, quant)], imatrix)[quant]
        return {info.name: info.type for info in tensors}

    def _size(self, types: Types) -> int:
        return sum(stored_size(tensor, types[tensor.name]) for tensor in self.model.tensors)
