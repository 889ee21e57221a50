"""Each quant's distance from the baseline, against a cap and smaller files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...core.digests import digest_of
from ...formats.output import Output
from ...formats.quants import UNQUANTIZED
from ...formats.report import Check, not_run
from ...recipes.quant_tables import QUALITY_TOKENS, QualityTable
from ..definition import CheckDefinition
from ..quants.baseline import Baseline
from ..quants.runs import run_outputs
from ..subject import Subject

NAME = "quality"

# Right files are not ordered by size: a quant can have nearly twice the KL of a smaller one.
SMALLER_FILE_FACTOR = 3
SMALLER_FILE_SLACK = 0.01


def quality(subject: Subject) -> list[Check]:
    """One for each output. If a new, smaller file shows an earlier one to be bad, that one fails here too."""
    checks, fresh = [], []
    for output in subject.outputs:
        run = subject.shared(run_outputs)[output]
        if run.baseline:
            fresh.append(_measured(output, run.distance, run.baseline))
        else:
            checks.append(not_run(NAME, run.unmeasured, output.names))
    checks += judge(fresh, subject.earlier, subject.recipe.quality)
    order = {output.names: index for index, output in enumerate(subject.outputs)}
    return sorted(checks, key=lambda check: order.get(check.files, len(order)))


def _measured(output: Output, distance: Mapping[str, float], baseline: Baseline) -> Check:
    """The figures of one output, not yet judged."""
    evaluation = baseline.evaluation
    if "kl" in distance:
        found = f"a mean KL of {distance['kl']:.2g} and the same top token {distance['top1']:.1%} of the time"
    elif "cosine" in distance:
        found = f"embeddings at a mean cosine of {distance['cosine']:.5f}"
    else:
        found = f"scores that differ by {distance['score_difference']:.2g} on average"
    summary = f"{output.quant} has {found}, against {baseline.quant} over {evaluation.tokens:,} tokens."
    if output == baseline.source:
        summary = f"{output.quant} is the baseline that the other quants are measured against."
    if baseline.quant not in UNQUANTIZED:
        summary += " The unquantized model does not fit in the memory allowed."
    if baseline.trained is False:
        summary += " The model is untrained, so these figures block nothing."
    figures = {
        "quant": output.quant,
        "size": output.size,
        **distance,
        "tokens": evaluation.tokens,
        "inputs": digest_of(evaluation.inputs)[:12],
        "baseline": baseline.quant,
        "baseline_perplexity": baseline.perplexity and round(baseline.perplexity, 2),
        "trained": baseline.trained,
        "with_imatrix": output.with_imatrix,
    }
    return Check(name=NAME, status="passed", summary=summary, files=output.names, figures=figures)


def judge(fresh: Sequence[Check], known: Iterable[Check], table: QualityTable) -> list[Check]:
    """The fresh checks with their verdicts; then each known one that a fresh, smaller file outdoes."""
    renewed = {check.figures["quant"] for check in fresh}
    earlier = [c for c in known if c.name == NAME and "kl" in c.figures and c.figures["quant"] not in renewed]
    verdicts = [
        _failed(check, _over_cap(check.figures, table) or _outdone(check.figures, [*fresh, *earlier]))
        for check in fresh
    ]
    revised = [_failed(c, _outdone(c.figures, fresh)) for c in earlier if c.status == "passed"]
    return verdicts + [check for check in revised if check.status == "failed"]


def is_trained(checks: Iterable[Check]) -> bool | None:
    """None if nothing measured it: the model predicts no tokens, or did not run."""
    found = (check.figures.get("trained") for check in checks if check.name == NAME)
    return next((trained for trained in found if isinstance(trained, bool)), None)


def _failed(check: Check, reason: str) -> Check:
    verdict = {"status": "failed", "summary": f"{check.summary} {reason}", "effect": "weights"}
    return check.model_copy(update=verdict) if reason and check.figures["trained"] else check


def _over_cap(figures: Mapping[str, Any], table: QualityTable) -> str:
    cap = table.cap(figures["quant"])
    return f"The recipe caps its KL at {cap:g}." if cap is not None and figures.get("kl", 0) > cap else ""


def _outdone(figures: Mapping[str, Any], others: Iterable[Check]) -> str:
    if "kl" not in figures or figures["tokens"] < QUALITY_TOKENS:
        return ""
    candidates: list[Mapping[str, Any]] = [check.figures for check in others]
    for other in candidates:
        if (
            all(other.get(key) == figures[key] for key in ("with_imatrix", "inputs"))
            and (other["baseline"] in UNQUANTIZED) == (figures["baseline"] in UNQUANTIZED)
            and other["quant"] != other["baseline"]
            and other["size"] < figures["size"]
            and figures["kl"] > SMALLER_FILE_FACTOR * other["kl"] + SMALLER_FILE_SLACK
        ):
            return (
                f"The smaller {other['quant']} has a KL of only {other['kl']:.2g}, "
                f"so leave {figures['quant']} out or give its sensitive tensors a larger type."
            )
    return ""


CHECK = CheckDefinition(name=NAME, stage="weights", order=3, revision=1, run=quality, always_listed=True)
