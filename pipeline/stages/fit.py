"""Stage: for each mix that has a size in place of a base, choose the type of every tensor by measurement."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ...convert.quantize.allocation import CANDIDATES, Option, allocate, rounding_errors, stored_size
from ...convert.quantize.coverage import EXEMPT_TENSORS, usable_importance
from ...convert.quantize.plan import Mix, plan_types
from ...convert.quantize.pool import run_in_order
from ...convert.quantize.rounding import compensated_tensors, round_tensors, rounded_path
from ...convert.quantize.scratch import stored_quant
from ...convert.quantize.write import write_files
from ...core import events
from ...core.errors import UsageError
from ...core.files import scratch_folder
from ...core.sizes import human_size
from ...core.source import read_range
from ...formats.header import Header, TensorInfo, lay_out
from ...formats.imatrix import ImportanceMatrix
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.moments import Moments
from ...formats.vocab import vocabulary_keys
from ...runtime.ggml import Floats
from ...text.samples import natural_texts
from ...validate.quants.allowed import MEASURES
from ...validate.quants.evaluation import Evaluation, make_evaluation
from ...validate.quants.figures import KeptAnswers, compare_answers, keep_answers
from ..release.artifact import Artifact
from ..release.inputs import file_inputs
from ..release.reuse import derivations
from .calibrate import StoredMatrix
from .find_work import Work
from .plan import Plan, budget_and_base, plan_artifacts

PROBE_TYPE = "IQ4_NL"
PROBE_TOKENS, TRIAL_TOKENS = 512, 1024
# The search is not run again for a header that has shrunk by less than this share of the file.
UNUSED_SHARE = 0.01

Types = Mapping[str, str]


def fit(plan: Plan, work: Work, model: MappedModel | None, matrix: StoredMatrix | None) -> Plan:
    if not model or not matrix:
        return plan
    fitted = {}
    with scratch_folder(work.scratch) as folder:
        searches = {
            "ggml": _Search(plan, model, matrix.matrix, None, folder / "ggml"),
            "compensated": _Search(plan, model, matrix.matrix, matrix.moments, folder / "compensated"),
        }
        for artifact in plan.files:
            if artifact.mix and artifact.mix.size:
                earlier = _earlier(plan, work, model, matrix, artifact)
                fitted[artifact.label] = earlier or searches[artifact.rounding].best_types(artifact)
    return replace(plan, fitted=fitted)


def _earlier(
    plan: Plan, work: Work, model: MappedModel, matrix: StoredMatrix, artifact: Artifact
) -> Types | None:
    """Types that were chosen for the same tensors, matrix, rounding and size, if the header leaves room."""
    source = work.source
    inputs, bases = file_inputs(source, artifact), matrix.bases(source, artifact)
    for release in reversed(work.releases):
        entries, types = (
            release.manifest.of_quant(artifact.label),
            release.manifest.fitted.get(artifact.label),
        )
        if not entries or not types or entries[0].basis not in bases:
            continue
        if entries[0].inputs.get("mix") != inputs["mix"] or release.manifest.derivations != derivations(
            model
        ):
            continue
        allowed = artifact.mix and artifact.mix.size
        if not isinstance(allowed, int):
            return types
        trial = replace(plan, fitted={artifact.label: types})
        trial = replace(trial, files=plan_artifacts(trial, model, [artifact], matrix.matrix))
        size, before = sum(trial.file_sizes().values()), sum(entry.size for entry in entries)
        if before - UNUSED_SHARE * allowed <= size <= allowed:
            return types
    return None


@dataclass
class _Search:
    """It runs files on texts that the gate's quality is not measured on. `moments` is for compensation."""

    plan: Plan
    model: MappedModel
    imatrix: ImportanceMatrix
    moments: Callable[[], Moments] | None
    folder: Path

    def best_types(self, artifact: Artifact) -> Types:
        mix = artifact.mix
        assert mix
        budget, base = budget_and_base(self.plan, self.model, mix, artifact.split_size)
        standard = self._types_of(base, self.imatrix)
        fixed = sum(
            stored_size(t, standard[t.name]) for t in self.model.tensors if t.name not in self._errors
        )
        if not (chosen := allocate(self._options, budget - fixed)):
            least = fixed + sum(min(option.size for option in each) for each in self._options.values())
            raise UsageError(
                f"{mix.name} cannot be had: the smallest types that this model's rows allow "
                f"take {human_size(least, up=True)}.",
                "Ask for a larger size.",
            )
        uniform = ({**standard, **self._all_in(kind)} for kind in CANDIDATES)
        trials = {
            "the chosen types": {**standard, **chosen},
            base: standard,
            "one type for all layers": next(
                (each for each in uniform if self._size(each) <= budget), standard
            ),
        }
        with events.step(f"Comparing mixes for {mix.name}"):
            losses = {
                name: self._loss(types, self._held_out)
                for name, types in trials.items()
                if self._size(types) <= budget
            }
        best = min(losses, key=losses.__getitem__)
        compared = ", ".join(f"{loss:.2g} with {name}" for name, loss in losses.items())
        events.note(f"{mix.name} takes {best}. On held-out text the loss is {compared}.")
        return {name: kind for name, kind in trials[best].items() if kind != "F32"}

    @cached_property
    def _unquantized(self) -> Types:
        return self._types_of(stored_quant(self.model), False)

    @cached_property
    def _errors(self) -> dict[str, dict[str, float]]:
        """Of the tensors whose type is free."""
        importance, quantized = usable_importance(self.model, self.imatrix), self._types_of("Q8_0", False)
        free = [t for t in self.model.tensors if quantized[t.name] == "Q8_0" and not t.fixed_type]
        tasks = (partial(rounding_errors, tensor, importance.get(tensor.name)) for tensor in free)
        return dict(zip((t.name for t in free), run_in_order(tasks, self.plan.subject.threads), strict=True))

    @cached_property
    def _options(self) -> dict[str, list[Option]]:
        """Each kind of tensor is quantized alone, and its layers share that loss equally."""
        kinds: dict[str, list[MappedTensor]] = {}
        for tensor in self.model.tensors:
            if tensor.name in self._errors:
                kinds.setdefault(re.sub(r"\.\d+\.", ".", tensor.name), []).append(tensor)
        options: dict[str, list[Option]] = {}
        probe = self._baseline("probe", PROBE_TOKENS, first_half=True)
        with events.step("Measuring what each kind of tensor loses", len(kinds)) as advance:
            for tensors in kinds.values():
                loss = self._loss({**self._unquantized, **{t.name: PROBE_TYPE for t in tensors}}, probe)
                options |= {tensor.name: self._options_of(tensor, loss / len(tensors)) for tensor in tensors}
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
        halves = {
            title: text[: len(text) // 2] if first_half else text[len(text) // 2 :]
            for title, text in natural_texts().items()
        }
        evaluation = make_evaluation(
            self.model.kind, Header(self.model.metadata), halves, self.plan.subject.encode, tokens
        )
        (self.folder / name).mkdir(parents=True)
        return keep_answers(evaluation, self._answers(self._unquantized, evaluation), self.folder / name)

    def _loss(self, types: Types, baseline: KeptAnswers) -> float:
        figures = compare_answers(baseline, self._answers(types, baseline.evaluation))
        [measure] = figures.keys() & MEASURES
        return float(1 - figures[measure] if measure == "cosine" else figures[measure])

    def _answers(self, types: Types, evaluation: Evaluation) -> Iterator[Floats]:
        subject, path = self.plan.subject, self.folder / "trial.gguf"
        tensors = lay_out(TensorInfo(t.name, t.shape, types[t.name]) for t in self.model.tensors)
        header = Header({**vocabulary_keys(subject.metadata), **self.model.metadata}, tensors)
        with events.listening(lambda _: None):
            rounded = self._compensated(tensors)
            write_files(
                self.model,
                {path: header},
                threads=subject.threads,
                kernels=self.plan.source.options.kernels,
                imatrix=self.imatrix,
                reuse={(path, name): partial(read_range, file) for name, file in rounded.items()},
            )
        return evaluation.answers([path], subject.threads)

    def _compensated(self, tensors: Sequence[TensorInfo]) -> dict[str, Path]:
        """They stay beside the moments, where later trials and the final file find them."""
        wanted = compensated_tensors(self.model, self.imatrix, tensors)
        if not self.moments or not wanted:
            return {}
        moments, options = self.moments(), self.plan.source.options
        round_tensors(
            self.model, wanted, self.imatrix, moments, threads=options.thread_count, kernels=options.kernels
        )
        return {info.name: rounded_path(moments.folder, info) for info in wanted}

    def _types_of(self, quant: str, imatrix: ImportanceMatrix | bool) -> Types:
        return {info.name: info.type for info in plan_types(self.model, [Mix(quant, quant)], imatrix)[quant]}

    def _all_in(self, kind: str) -> Types:
        return {
            name: kind
            for name, errors in self._errors.items()
            if kind in errors and name not in EXEMPT_TENSORS
        }

    def _size(self, types: Types) -> int:
        return sum(stored_size(tensor, types[tensor.name]) for tensor in self.model.tensors)
