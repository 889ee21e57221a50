"""The mapped model, written in F32 and run by llama.cpp, against transformers."""

import math

from ...convert.mapping.families import map_model
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...core.source import FolderFiles
from ...formats.mapped import IgnoredSetting
from ...formats.report import Check, Limit, not_run
from ...formats.vocab import vocabulary_keys
from ..definition import CheckDefinition
from ..mapping.comparison import Comparison, compare_with_source
from ..mapping.excerpt import bound_to, write_excerpt
from ..mapping.inputs import make_inputs
from ..mapping.plan import ProofPlan, plan_proof
from ..subject import Subject

NAME = "source_outputs"


def source_outputs(subject: Subject) -> list[Check]:
    model, files, vocab = subject.model, subject.files, vocabulary_keys(subject.metadata)
    assert model
    plan = plan_proof(model, subject.memory)
    if not plan.fits:
        return [not_run(NAME, plan.description)]
    with scratch_folder(subject.scratch) as folder, step("Proving the mapping against transformers"):
        if plan.part:
            write_excerpt(model, files, plan.part, folder / "excerpt")
            files, vocab = FolderFiles(folder / "excerpt"), {}
            try:
                model = bound_to(model, map_model(files), plan.part)
            except SourceError as error:
                reason = f"The model is too large for memory, and a part of it is not valid: {error.cause}"
                return [not_run(NAME, reason)]
        inputs = make_inputs(model.kind, subject.encode, plan.tokens, model.embedding_rows)
        try:
            comparison = compare_with_source(model, files, inputs, vocab, folder, subject.threads)
        except ChildFailed as failure:
            summary = f"The F32 conversion could not be compared with the source: {failure.cause}"
            return [Check(name=NAME, status="failed", summary=summary, effect="weights")]
    return [_verdict(comparison, plan, sum(len(each.ids) for each in inputs))]


def _verdict(comparison: Comparison, plan: ProofPlan, tokens: int) -> Check:
    proved, ignored = comparison.proved, comparison.ignored
    summary = f"In F32, {plan.scope} gives {proved.text} on {tokens:,} tokens, against transformers"
    summary += " run with llama.cpp's settings." if ignored else "."
    figures = dict(proved.figures)
    if ignored:
        figures |= {f"true_{name}": value for name, value in comparison.true.figures.items()}
    if routed := comparison.routed:
        figures |= {f"routed_{name}": value for name, value in routed.figures.items()}
        summary += (
            " That is with every expert switched on. With the router choosing, rounding tips some close "
            f"choices, which gives {routed.text} and a median of {routed.figures['median_kl']:.2g}."
        )
    if not proved.close:
        summary += f" A right mapping is {proved.bound}."
    return Check(
        name=NAME,
        status="failed" if not proved.close else "limited" if ignored else "passed",
        summary=summary,
        # JSON has no NaN, which is what a file that computes nonsense gives.
        figures={name: value if math.isfinite(value) else None for name, value in figures.items()}
        | {"tokens": tokens, "whole_model": plan.part is None}
        | ({"layers": list(plan.part.layers), "experts": plan.part.experts} if plan.part else {}),
        limits=tuple(_limit(setting, comparison, tokens, plan) for setting in ignored if proved.close),
        effect=None if proved.close else "weights",
    )


def _limit(setting: IgnoredSetting, comparison: Comparison, tokens: int, plan: ProofPlan) -> Limit:
    sentences = [setting.description]
    if setting.agrees_up_to:
        sentences.append(f"The two agree on inputs of up to {setting.agrees_up_to:,} tokens.")
    if setting.agrees_up_to < plan.tokens:
        subject = "this gives" if len(comparison.ignored) == 1 else "this and the other settings give"
        where = " in the part that was run" if plan.part else ""
        sentences.append(f"On {tokens:,} tokens{where}, {subject} {comparison.true.text}.")
    return Limit(name=setting.name, description=" ".join(sentences))


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=1,
    revision=1,
    run=source_outputs,
    applies=lambda subject: subject.model,
    needs="torch",
    if_missing="torch is not installed. Install the `reference` extra: pip install 'ggufpress[reference]'.",
    needed_to_publish=True,
    always_listed=True,
)
