"""What the checks of weights share: one pass over the tensors, and one run of each file."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

from ...convert.quantize.pool import run_in_order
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
from ...runtime.choice import gpu_layers
from ...runtime.library import runtime_child
from ..mapping.fused import fused_like
from ..subject import Resources, SharedWork, Source, Subject
from .baseline import Baseline, find_baseline, fits, memory_for_baseline, memory_to_run
from .compensation import Inputs
from .right_quant import are_right_quants, in_types_of, matrix_for, run_right_quant, takes_matrix
from .tensors import compare_tensors

SHORT_RUN_TOKENS = 32
OBSERVED_TOKENS = 128
THREADS_FOR_A_FILE = 4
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
        if isinstance(baseline, Baseline):
            runs |= _measure_all(subject, model, runnable, baseline, folder)
        else:
            for output in runnable:
                brief = _run_briefly(subject.source, subject.resources.threads, output, baseline)
                runs[output] = replace(brief, shortage=shortage)
    return runs


def _measure_all(
    subject: Subject, model: MappedModel, outputs: Sequence[Output], baseline: Baseline, folder: Path
) -> dict[Output, Run]:
    resources = subject.resources
    at_once = files_at_once([memory_to_run(model, output.size) for output in outputs], resources)
    runs = {}
    with step("Running each quant", len(outputs)) as advance:
        for first in range(0, len(outputs), at_once):
            group, is_over = outputs[first : first + at_once], threading.Event()
            threads_each = resources.threads // len(group)
            tasks = [partial(_measure, output, baseline, threads_each, is_over) for output in group]
            for output, run in zip(group, run_in_order(tasks, len(group), is_over), strict=True):
                runs[output] = run
                advance(1)
    if baseline.predicts_prose is False:
        return runs

    bounded = [output for output in outputs if runs[output].distance]
    # Somebody else's file may differ in its keys too.
    ours = [output for output in bounded if subject.built.planned and output != baseline.output]
    own_bounds = {baseline.output, *are_right_quants(model, ours, resources.threads, resources.kernels)}
    with step("Running a right quant for each", len(bounded)) as advance:
        for output in bounded:
            if output in own_bounds:
                runs[output] = replace(runs[output], right=runs[output].distance)
            else:
                runs[output] = _with_right_quant(runs[output], subject, model, output, folder / "right.gguf")
            advance(1)
    return runs


def files_at_once(memory_of_each: Sequence[int], resources: Resources) -> int:
    """Within one run, ggml's threads wait for each other, so many threads do better on several files."""
    fitting = sum(total <= resources.memory for total in accumulate(sorted(memory_of_each, reverse=True)))
    return 1 if gpu_layers() else max(1, min(fitting, resources.threads // THREADS_FOR_A_FILE))


def _measure(output: Output, baseline: Baseline, threads: int, is_over: threading.Event) -> Run:
    evaluation = baseline.answers.evaluation
    if output == baseline.output:
        return Run(evaluation, distance=figures_of_baseline(baseline.answers), baseline=baseline)
    try:
        with closing(evaluation.answers(output.paths, threads)) as answers:
            distance = compare_answers(baseline.answers, takewhile(lambda _: not is_over.is_set(), answers))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, distance=distance, baseline=baseline)


def _with_right_quant(run: Run, subject: Subject, model: MappedModel, output: Output, path: Path) -> Run:
    baseline, resources, table = run.baseline, subject.resources, subject.source.recipe.quality
    assert baseline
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
    try:
        return replace(run, right=run_right_quant(path, baseline.answers, run.distance, resources.threads))
    except (ChildFailed, BadResults):
        reason = f"{output.quant} has no bound, since a right quant of its types does not run."
        return Run(failure=reason, unmeasured=reason)
    finally:
        path.unlink()


def _run_briefly(source: Source, threads: int, output: Output, unmeasured: str) -> Run:
    header = output.headers[0]
    kind = source.model.kind if source.model else model_kind(header)
    evaluation = make_evaluation(kind, header, {PROSE: builtin_prose()}, source.encode, SHORT_RUN_TOKENS)
    try:
        list(evaluation.answers(output.paths, threads))
    except (ChildFailed, BadResults) as error:
        return Run(failure=error.cause, unmeasured=f"{output.quant} does not run.")
    return Run(evaluation, unmeasured=unmeasured)
