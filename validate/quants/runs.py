"""What the checks of weights share: one pass over the tensors, and one run of each file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel, model_kind
from ...formats.output import Output
from ...formats.report import Check, Shortage, of_memory
from ...measure.evaluation import PROSE, BadResults, Evaluation, make_evaluation
from ...measure.figures import compare_answers, figures_of_baseline
from ...measure.texts import builtin_prose
from ...runtime import importance
from ...runtime.library import runtime_child
from ..mapping.fused import fused_like
from ..subject import Resources, SharedWork, Source, Subject
from .baseline import Baseline, find_baseline, fits, memory_for_baseline, memory_to_run
from .compensation import Inputs
from .tensors import compare_tensors

SHORT_RUN_TOKENS = 32
OBSERVED_TOKENS = 128
UNMAPPED = "ggufpress cannot map this source's weights, so there is nothing to compare the file with."


@dataclass(frozen=True)
class Run:
    """`failure` says why a file did not work. `unmeasured` says why there is no `distance`."""

    evaluation: Evaluation | None = None
    failure: str = ""
    unmeasured: str = ""
    distance: Mapping[str, Any] = field(default_factory=dict)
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
    checks = compare_tensors(
        model, readable, observe, threads=subject.resources.threads, kernels=subject.resources.kernels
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
            subject.source, subject.built.metadata, subject.resources, model, sound, folder
        )
        with step("Running each quant", len(runnable)) as advance:
            for output in runnable:
                if isinstance(baseline, Baseline):
                    runs[output] = _measure(output, baseline, subject.resources.threads)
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


def _run_briefly(source: Source, threads: int, output: Output, unmeasured: str) -> Run:
    header = output.headers[0]
    kind = source.model.kind if source.model else model_kind(header)
    evaluation = make_evaluation(kind, header, {PROSE: builtin_prose()}, source.encode, SHORT_RUN_TOKENS)
    try:
        list(evaluation.answers(output.paths, threads))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, unmeasured=unmeasured)
