"""Each quant is close enough to the unquantized model, and not much worse than a smaller file.

`read_back` shows that a file was rounded from the right weights. This check measures what the rounding costs:
the KL divergence of the next-token probabilities, or for other kinds of model the cosine or the score. The
figure is held to a right quant's of the same types and to any bound in the recipe, and goes on the card.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...core.digests import digest_of
from ...formats.output import Output
from ...formats.quants import UNQUANTIZED
from ...formats.report import Check, not_run
from ...measure.figures import MEASURES
from ...recipes.quant_tables import QUALITY_TOKENS, QualityTable
from ..definition import CheckDefinition
from ..effects import has_random_weights
from ..quants.baseline import Baseline
from ..quants.right_quant import bound_from
from ..quants.runs import run_outputs
from ..quants.samples import sample_answer, sample_prompt
from ..subject import Results, SharedWork, Source

NAME = "quality"

# Right files are not ordered by size: a quant can have nearly twice the KL of a smaller one.
SMALLER_FILE_FACTOR = 3
SMALLER_FILE_SLACK = 0.01
RUINED_SHARE = 0.5
MISREAD = (
    "The model predicts no prose, although its weights are not random. So the source is damaged, or its "
    "packing, adapter or config was misread."
)
RECIPE_KEYS = {"kl": "max_kl", "cosine": "min_cosine", "score_difference": "max_score_difference"}


def quality(
    source: Source, outputs: Sequence[Output], threads: int, results: Results, work: SharedWork
) -> list[Check]:
    """One for each output. If a new, smaller file shows an earlier one to be bad, that one fails here too."""
    checks, fresh = [], []
    for output in outputs:
        run = work.get(run_outputs)[output]
        if run.baseline and source.model:
            sample = {}
            if run.baseline.predicts_prose and run.baseline.answers.evaluation.kind == "causal":
                sample = sample_answer(output, *work.get(sample_prompt), threads)
            fresh.append(
                _measured(
                    output,
                    {**run.distance, **sample, **_of_right_quant(run.right)},
                    run.baseline,
                    source.model.embedding_rows,
                )
            )
        else:
            skipped = not_run(NAME, run.unmeasured, output.names, run.shortage)
            checks.append(unmeasured(skipped, output.quant, source.recipe.quality))
    source_trained = _said_of_training([*results.this_run, *results.earlier], "source_outputs")
    predicts_nothing = any(check.figures["trained"] is False for check in fresh)
    if predicts_nothing and not source_trained and not has_random_weights(source.model):
        checks += [_failed(check, MISREAD) for check in fresh]
    else:
        checks += judge(fresh, results.earlier, source.recipe.quality, source_trained)
    order = {output.names: index for index, output in enumerate(outputs)}
    return sorted(checks, key=lambda check: order.get(check.files, len(order)))


def unmeasured(check: Check, quant: str, table: QualityTable) -> Check:
    """A quant that was not measured fails if the recipe sets a bound for it."""
    for measure in MEASURES:
        if table.bound(measure, quant) is not None:
            return _failed(check, f"So the recipe's {RECIPE_KEYS[measure]} cannot be tested.")
    return check


def _of_right_quant(right: Mapping[str, Any]) -> dict[str, float]:
    for measure in right.keys() & MEASURES:
        figures = {"right_quant": right[measure], "bound": round(bound_from(measure, right), 6)}
        if "scored_tokens" in right:
            figures["right_quant_tokens"] = right["scored_tokens"]
        return figures
    return {}


def _measured(output: Output, distance: Mapping[str, Any], baseline: Baseline, rows: int) -> Check:
    """The figures of one output, not yet judged."""
    evaluation = baseline.answers.evaluation
    scored = distance.get("scored_tokens", evaluation.tokens)
    against = f"against {baseline.quant} over {scored:,} tokens"
    summary = f"{output.quant} has {_in_words(distance)}, {against}."
    if output == baseline.output:
        summary = f"{output.quant} is the baseline that the other quants are measured against."
    if baseline.quant not in UNQUANTIZED:
        summary += " The unquantized model does not fit in the memory allowed."
    training = {}
    moved = baseline.fine_tune_kl
    if moved is not None:
        training = {"fine_tune_kl": moved}
        summary += f" Training moved the model by a KL of {moved:.2g}"
        summary += ", so this quant changes it more than the training did." if distance["kl"] > moved else "."
    figures = {
        **training,
        "quant": output.quant,
        "size": output.size,
        **distance,
        "tokens": evaluation.tokens,
        "inputs": digest_of([window.ids for window in evaluation.windows])[:12],
        "baseline": baseline.quant,
        "baseline_perplexity": round(baseline.answers.perplexity(), 3)
        if evaluation.predicts_tokens
        else None,
        "vocabulary": rows,
        "trained": baseline.predicts_prose,
        "with_imatrix": output.with_imatrix,
    }
    return Check(name=NAME, status="passed", summary=summary, files=output.names, figures=figures)


def _in_words(distance: Mapping[str, Any]) -> str:
    if "cosine" in distance:
        return f"embeddings at a mean cosine of {distance['cosine']:.5f}"
    if "score_difference" in distance:
        return f"scores that differ by {distance['score_difference']:.2g} on average"
    divergence = f"a mean KL of {distance['kl']:.2g} ± {distance['kl_standard_error']:.1g}"
    return f"{divergence} and the same top token {distance['top1']:.1%} of the time"


def judge(
    fresh: Sequence[Check], known: Iterable[Check], table: QualityTable, source_trained: bool | None = None
) -> list[Check]:
    """The fresh checks with their verdicts; then each known one that a fresh, smaller file outdoes."""
    renewed = {check.figures["quant"] for check in fresh}
    earlier = [c for c in known if c.name == NAME and "kl" in c.figures and c.figures["quant"] not in renewed]
    verdicts = [_verdict(check, [*fresh, *earlier], table, source_trained) for check in fresh]
    for check in earlier:
        reason = _outdone(check.figures, fresh)
        if reason and check.status == "passed" and check.figures["trained"]:
            verdicts.append(_failed(check, reason))
    return verdicts


def is_trained(checks: Sequence[Check]) -> bool | None:
    """As transformers finds the source. Without that, a baseline that predicts prose shows it too."""
    trained = _said_of_training(checks, "source_outputs")
    if trained is not None:
        return trained
    return _said_of_training(checks, NAME)


def _said_of_training(checks: Iterable[Check], name: str) -> bool | None:
    found = (check.figures.get("trained") for check in checks if check.name == name)
    return next((trained for trained in found if isinstance(trained, bool)), None)


def _verdict(
    check: Check, others: Sequence[Check], table: QualityTable, source_trained: bool | None
) -> Check:
    figures: Mapping[str, Any] = check.figures
    measure = next(name for name in MEASURES if name in figures)
    # A recipe that watches several kinds of model may have a bound for each.
    for other in MEASURES if table.bound(measure, figures["quant"]) is None else ():
        if table.bound(other, figures["quant"]) is not None:
            advice = f"Set {RECIPE_KEYS[measure]} in its place."
            return _failed(
                check, f"The recipe's {RECIPE_KEYS[other]} cannot be tested on this model. {advice}"
            )
    if figures["quant"] == figures["baseline"] and figures["baseline"] not in UNQUANTIZED:
        check = unmeasured(check, figures["quant"], table)
    own_bound = table.bound(measure, figures["quant"])
    if own_bound is not None and _exceeds(figures, measure, own_bound):
        return _failed(check, f"The recipe's {RECIPE_KEYS[measure]} is {own_bound:g}.")
    if figures["trained"] is False:
        return _of_unpredicting(check, source_trained, within_own_bound=own_bound is not None)
    if _exceeds(figures, measure, figures["bound"]):
        return _failed(
            check,
            f"With ggml's own rounding, a right quant of these types has {figures['right_quant']:.3g}, "
            f"so the bound is {figures['bound']:.3g}.",
        )
    if own_bound is None and _is_ruined(figures):
        advice = f"Leave it out, or set {RECIPE_KEYS[measure]} in the recipe's [quality] table."
        return _failed(check, f"These types ruin this model. {advice}")
    reason = _outdone(figures, others)
    return _failed(check, reason) if reason else check


def _is_ruined(figures: Mapping[str, Any]) -> bool:
    """Whether most of what the model knows is gone. Knowing nothing gives all tokens the same chance."""
    if "kl" in figures:
        known = max(1, math.log(figures["vocabulary"] / figures["baseline_perplexity"]))
        return bool(figures["kl"] > RUINED_SHARE * known)
    return bool(figures.get("cosine", 1) < 1 - RUINED_SHARE)


def _of_unpredicting(check: Check, source_trained: bool | None, within_own_bound: bool) -> Check:
    """A ruined conversion predicts as little as a random model. Only the source can tell them apart."""
    if source_trained:
        return _failed(check, "The converted model cannot predict prose, and the source can.")
    if source_trained is None:
        reason = "The model cannot predict prose, so these figures say nothing of its quality."
    elif within_own_bound:
        return check
    else:
        reason = "The source's weights are random, so only a bound in the recipe can judge these figures."
    return check.model_copy(update={"status": "not_run", "summary": f"{check.summary} {reason}"})


def _exceeds(figures: Mapping[str, Any], measure: str, bound: float) -> bool:
    return bool(figures[measure] < bound if measure == "cosine" else figures[measure] > bound)


def _failed(check: Check, reason: str) -> Check:
    return check.model_copy(
        update={"status": "failed", "summary": f"{check.summary} {reason}", "effect": "weights"}
    )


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


CHECK = CheckDefinition(
    name=NAME,
    stage="weights",
    order=3,
    revision=5,
    run=lambda subject, work: quality(
        subject.source, subject.built.outputs, subject.resources.threads, subject.results, work
    ),
    always_listed=True,
)
