"""The check `source_outputs`: the mapped model, written in F32 and run by llama.cpp, against transformers."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from ...convert.mapping.families import map_model
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...core.files import scratch_folder
from ...core.source import FolderFiles, SourceFiles
from ...formats.header import Metadata
from ...formats.mapped import IgnoredSetting, MappedModel
from ...formats.report import Check, Limit
from .comparison import Comparison, compare_with_source
from .excerpt import bound_to, write_excerpt
from .inputs import Encoder, make_inputs
from .plan import ProofPlan, plan_proof

NAME = "source_outputs"


def source_outputs(
    model: MappedModel,
    files: SourceFiles,
    *,
    vocab: Metadata,
    encode: Encoder,
    scratch: Path,
    threads: int,
    memory: int,
    remap: Callable[[SourceFiles], MappedModel] = map_model,
) -> Check:
    """`remap` is how `model` was made from `files`. It is used on an excerpt, if the whole is too large."""
    if find_spec("torch") is None:
        summary = "torch is not installed. Install the `reference` extra: pip install 'ggufpress[reference]'."
        return Check(name=NAME, status="not_run", summary=summary, needs="torch")
    plan = plan_proof(model, memory)
    if not plan.fits:
        return Check(name=NAME, status="not_run", summary=plan.description)
    with scratch_folder(scratch) as folder, step("Proving the mapping against transformers"):
        if plan.part:
            write_excerpt(model, files, plan.part, folder / "excerpt")
            files, vocab = FolderFiles(folder / "excerpt"), {}
            try:
                model = bound_to(model, remap(files), plan.part)
            except SourceError as error:
                summary = f"The model is too large for memory, and a part of it is not valid: {error.cause}"
                return Check(name=NAME, status="not_run", summary=summary)
        inputs = make_inputs(model.kind, encode, plan.tokens, model.embedding_rows)
        try:
            comparison = compare_with_source(model, files, inputs, vocab, folder, threads)
        except ChildFailed as failure:
            summary = f"The F32 conversion could not be compared with the source: {failure.cause}"
            return Check(name=NAME, status="failed", summary=summary, effect="weights")
    return _verdict(comparison, plan, sum(len(each.ids) for each in inputs))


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
