"""What the checks of weights share: one pass over the tensors, and one run of each file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.child import ChildFailed
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel, model_kind
from ...formats.output import Output
from ...formats.report import Check
from ..mapping.fused import fused_like
from ..subject import Subject
from .baseline import Baseline, find_baseline, fits
from .evaluation import BadResults, Evaluation, builtin_prose, make_evaluation
from .tensors import compare_tensors

SHORT_RUN_TOKENS = 32
UNMAPPED = "ggufpress cannot map this source's weights, so there is nothing to compare the file with."


@dataclass(frozen=True)
class Run:
    """`failure` says why a file did not work. `unmeasured` says why there is no `distance`."""

    evaluation: Evaluation | None = None
    failure: str = ""
    unmeasured: str = ""
    distance: Mapping[str, float] = field(default_factory=dict)
    baseline: Baseline | None = None


def stored_model(subject: Subject) -> MappedModel | None:
    """The mapped model, with those matrices joined that the files have joined."""
    names = {name for output in subject.outputs if not output.damage for name in output.tensors}
    return fused_like(subject.model, sorted(names)) if subject.model else None


def compared_tensors(subject: Subject) -> dict[Output, Check]:
    model = subject.shared(stored_model)
    readable = [output for output in subject.outputs if not output.damage]
    if not model or not readable:
        return {}
    return dict(zip(readable, compare_tensors(model, readable, subject.threads), strict=True))


def run_outputs(subject: Subject) -> dict[Output, Run]:
    model, compared = subject.shared(stored_model), subject.shared(compared_tensors)
    runs, runnable = {}, []
    for output in subject.outputs:
        if output.damage:
            runs[output] = Run(failure=output.damage, unmeasured=f"{output.quant} does not load.")
        elif not fits(model, output.size, subject.memory):
            allowed = f"{subject.memory / 2**20:,.0f} MiB of memory allowed"
            runs[output] = Run(unmeasured=f"{output.quant} is too large to run in the {allowed}.")
        else:
            runnable.append(output)
    if not model or not runnable:
        return runs | {output: _run_briefly(subject, output, UNMAPPED) for output in runnable}
    sound = [output for output in runnable if compared[output].status != "failed"]
    with scratch_folder(subject.scratch) as folder:
        baseline = find_baseline(subject, model, sound, folder)
        with step("Running each quant", len(runnable)) as advance:
            for output in runnable:
                if isinstance(baseline, Baseline):
                    runs[output] = _measure(output, baseline, subject.threads)
                else:
                    runs[output] = _run_briefly(subject, output, baseline)
                advance(1)
    return runs


def _measure(output: Output, baseline: Baseline, threads: int) -> Run:
    evaluation = baseline.evaluation
    answers = baseline.answers() if output == baseline.source else evaluation.answers(output.paths, threads)
    try:
        return Run(evaluation, distance=evaluation.distance(baseline.answers(), answers), baseline=baseline)
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")


def _run_briefly(subject: Subject, output: Output, unmeasured: str) -> Run:
    header = output.headers[0]
    kind = subject.model.kind if subject.model else model_kind(header)
    evaluation = make_evaluation(kind, header, builtin_prose(), subject.encode, SHORT_RUN_TOKENS)
    try:
        list(evaluation.answers(output.paths, subject.threads))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, unmeasured=unmeasured)
