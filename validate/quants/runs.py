"""What the checks of weights share: one pass over the tensors, and one run of each file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel, model_kind
from ...formats.output import Output
from ...formats.report import Check, Shortage, of_memory
from ...formats.vocab import vocabulary_keys
from ...measure.evaluation import PROSE, BadResults, Evaluation, make_evaluation
from ...measure.figures import MEASURES, compare_answers, figures_of_baseline
from ...measure.scratch_model import write_scratch_model
from ...measure.texts import builtin_prose
from ...runtime import importance
from ...runtime.library import runtime_child
from ..mapping.fused import fused_like
from ..subject import Resources, SharedWork, Source, Subject
from .baseline import Baseline, find_baseline, fits, memory_for_baseline, memory_to_run
from .compensation import Inputs
from .right_quant import have_same_tensors, in_types_of, matrix_for, takes_matrix
from .tensors import compare_tensors

SHORT_RUN_TOKENS = 32
OBSERVED_TOKENS = 128
UNMAPPED = "ggufpress cannot map this source's weights, so there is nothing to compare the file with."


@dataclass(frozen=True)
class Run:
    """`failure` says why a file did not work. `unmeasured` says why there is no `distance`.

    `right` is the distance of a right quant of the same types. A model that predicts nothing gets none.
    """

    evaluation: Evaluation | None = None
    failure: str = ""
    unmeasured: str = ""
    distance: Mapping[str, Any] = field(default_factory=dict)
    right: Mapping[str, Any] = field(default_factory=dict)
    baseline: Baseline | None = None
    shortage: Shortage | None = None


def stored_model(subject: Subject, _: SharedWork) -> MappedModel | None:
    """The mapped model, with those matrices joined that the files have joined."""
    names = {name for output in subject.built.outputs if not output.damage for name in output.tensors}
    if subject.source.model:
        return fused_like(subject.source.model, sorted(names))
    return None


def compared_tensors(subject: Subject, work: SharedWork) -> dict[Output, Check]:
    model = work.get(stored_model)
    readable = [output for output in subject.built.outputs if not output.damage]
    if not model or not readable:
        return {}
    observe = partial(_observe, subject.source, subject.resources, model)
    threads, kernels = subject.resources.threads, subject.resources.kernels
    checks = compare_tensors(
        model, readable, observe, threads=threads, kernels=kernels, is_ours=subject.built.planned
    )
    return dict(zip(readable, checks, strict=True))


def _observe(
    source: Source, resources: Resources, model: MappedModel, output: Output, names: Collection[str]
) -> Inputs | str:
    if not fits(model, output.size, resources.memory):
        return "the file is too large to run in the memory allowed"
    ids = source.encode(builtin_prose())[: min(OBSERVED_TOKENS, model.setting("context_length"))]
    try:
        with runtime_child() as child:
            return child.call(importance.inputs_of, output.paths[0], names, ids, resources.threads)
    except (ChildFailed, SourceError):
        return "the file does not run"


def run_outputs(subject: Subject, work: SharedWork) -> dict[Output, Run]:
    model = work.get(stored_model)
    compared = work.get(compared_tensors)
    runs, runnable = {}, []
    for output in subject.built.outputs:
        if output.damage:
            runs[output] = Run(failure=output.damage, unmeasured=f"{output.quant} does not load.")
        elif not fits(model, output.size, subject.resources.memory):
            allowed = f"{subject.resources.memory / 2**20:,.0f} MiB of memory allowed"
            runs[output] = Run(
                unmeasured=f"{output.quant} is too large to run in the {allowed}.",
                shortage=of_memory(memory_to_run(model, output.size)),
            )
        else:
            runnable.append(output)
    if not model or not runnable:
        return runs | {
            output: _run_briefly(subject.source, subject.resources.threads, output, UNMAPPED)
            for output in runnable
        }
    sound = [output for output in runnable if compared[output].status != "failed"]
    needed = memory_for_baseline(model)
    shortage = of_memory(needed) if needed > subject.resources.memory else None
    with scratch_folder(subject.resources.scratch) as folder:
        baseline = find_baseline(
            subject.source,
            subject.built.metadata,
            subject.resources,
            model,
            sound,
            folder,
            with_importance=any(map(takes_matrix, runnable)),
        )
        with step("Running each quant", len(runnable)) as advance:
            for output in runnable:
                if isinstance(baseline, Baseline):
                    runs[output] = run = _measure(output, baseline, subject.resources.threads)
                    if run.distance and baseline.predicts_prose is not False:
                        runs[output] = _with_right_quant(run, subject, model, output, folder / "right.gguf")
                else:
                    runs[output] = replace(
                        _run_briefly(subject.source, subject.resources.threads, output, baseline),
                        shortage=shortage,
                    )
                advance(1)
    return runs


def _measure(output: Output, baseline: Baseline, threads: int) -> Run:
    evaluation = baseline.answers.evaluation
    if output == baseline.output:
        return Run(evaluation, distance=figures_of_baseline(baseline.answers), baseline=baseline)
    try:
        distance = compare_answers(baseline.answers, evaluation.answers(output.paths, threads))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, distance=distance, baseline=baseline)


def _with_right_quant(run: Run, subject: Subject, model: MappedModel, output: Output, path: Path) -> Run:
    baseline, resources, table = run.baseline, subject.resources, subject.source.recipe.quality
    assert baseline
    if output == baseline.output:
        return replace(run, right=run.distance)
    has_own_bound = any(table.bound(measure, output.quant) is not None for measure in MEASURES)
    alike = in_types_of(model, output, may_be_ruined=has_own_bound)
    if not alike:
        return Run(run.evaluation, unmeasured=f"{output.quant} does not hold this model's tensors.")
    model, types = alike
    vocab = vocabulary_keys(subject.built.metadata)
    matrix = matrix_for(types, baseline.importance) if takes_matrix(output) else None
    write_scratch_model(
        model, vocab, types, path, resources.threads, kernels=resources.kernels, imatrix=matrix
    )
    right = Output(output.quant, (path,))
    # Somebody else's file may differ in its keys too.
    is_same = subject.built.planned and have_same_tensors(right, output)
    distance = run.distance if is_same else _measure(right, baseline, resources.threads).distance
    path.unlink()
    if not distance:
        reason = f"{output.quant} has no bound, since a right quant of its types does not run."
        return Run(failure=reason, unmeasured=reason)
    return replace(run, right=distance)


def _run_briefly(source: Source, threads: int, output: Output, unmeasured: str) -> Run:
    header = output.headers[0]
    kind = source.model.kind if source.model else model_kind(header)
    evaluation = make_evaluation(kind, header, {PROSE: builtin_prose()}, source.encode, SHORT_RUN_TOKENS)
    try:
        list(evaluation.answers(output.paths, threads))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, unmeasured=unmeasured)
