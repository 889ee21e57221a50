"""Views of a report that the terminal, the card and the report page share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .report import Check, Limit, Report, Status

WORST_FIRST: tuple[Status, ...] = ("failed", "waived", "not_run", "limited", "passed")
# The name of a result that is about a further runtime as a whole: that it is too old to judge.
RUNTIME = "runtime"
# A limit is an everyday one from this share of the test chats on, or of the tokens in a kind of text.
EVERYDAY_CHATS, EVERYDAY_TOKENS = 0.25, 0.005
MEASURES = {
    "kl": ("KL", ".2g"),
    "kl_standard_error": ("±", ".1g"),
    "fine_tune_kl": ("Fine-tune's KL from its base", ".2g"),
    "kl_p99": ("KL, 99th percentile", ".2g"),
    "top1": ("Same top token", ".1%"),
    "perplexity": ("Perplexity", ",.2f"),
    "cosine": ("Cosine", ".5f"),
    "score_difference": ("Score difference", ".2g"),
}


@dataclass(frozen=True)
class Quality:
    """One quant against the `baseline`, by whichever `MEASURES` suit the model."""

    quant: str
    size: int
    baseline: str
    measures: Mapping[str, float]
    tokens: int = 0
    by_text: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    question: str = ""
    answer: str = ""


def rows(report: Report) -> list[Check]:
    """One row a check, if it passed on every file. Otherwise a row for each file where it did not.

    Each further runtime has one row for all that it passed, and one for each other result.
    """
    by_name: dict[str, list[Check]] = {}
    for check in report.checks:
        if not check.runtime:
            by_name.setdefault(check.name, []).append(check)
    own = [row for checks in by_name.values() for row in _folded(checks)]
    return own + [row for runtime in other_runtimes(report) for row in _rows_of_runtime(report, runtime)]


def other_runtimes(report: Report) -> list[str]:
    return list(dict.fromkeys(check.runtime for check in report.checks if check.runtime))


def judging_runtimes(report: Report) -> list[str]:
    """Without those that are too old for the model."""
    too_old = {check.runtime for check in report.checks if check.name == RUNTIME}
    return [report.runtime, *(runtime for runtime in other_runtimes(report) if runtime not in too_old)]


def _rows_of_runtime(report: Report, runtime: str) -> list[Check]:
    checks = [check for check in report.checks if check.runtime == runtime]
    unsound = [check for check in checks if check.status not in ("passed", "limited")]
    found = [
        check
        if check.name == RUNTIME
        else check.model_copy(update={"summary": f"In {runtime}: {check.summary}"})
        for check in unsound
    ]
    sound = [check for check in checks if all(check.name != other.name for other in unsound)]
    if sound:
        summary = f"{runtime} passes {', '.join(dict.fromkeys(check.name for check in sound))}."
        found.insert(
            0,
            Check(
                name=RUNTIME, status=min((c.status for c in sound), key=WORST_FIRST.index), summary=summary
            ),
        )
    return found


def untried_engine(report: Report) -> str:
    check = result_of(report, "chat_server")
    if check and check.status in ("not_run", "waived") and not check.figures.get("conversations"):
        return "The chat template was not tried in llama.cpp's own template engine."
    return ""


def _folded(checks: list[Check]) -> list[Check]:
    passed = [check for check in checks if check.status == "passed"]
    if len(passed) < 2:
        return checks
    summary = f"All {len(passed)} quants pass. {passed[-1].summary}"
    together = Check(name=passed[0].name, status="passed", summary=summary)
    return [*(check for check in checks if check.status != "passed"), together]


def limits(checks: Iterable[Check]) -> list[Limit]:
    """Each limit once: as the first check gave it, or the last that measured it in ordinary use."""
    found: dict[str, Limit] = {}
    for check in checks:
        for limit in check.limits:
            earlier = found.setdefault(limit.name, limit)
            if limit.ordinary and not check.runtime and (limit.accepted or not earlier.accepted):
                found[limit.name] = limit.model_copy(update={"example": limit.example or earlier.example})
    return list(found.values())


def everyday_limits(report: Report) -> list[str]:
    """The limits that ordinary use meets, the accepted ones first. They stand before all else."""
    rates = _everyday_rates(report)
    sentences = []
    for limit in sorted(limits(report.checks), key=lambda limit: not limit.accepted):
        if limit.ordinary or limit.name in rates:
            reason = f"The publisher accepts this: {limit.accepted}" if limit.accepted else ""
            parts = (rates.get(limit.name, ""), limit.description, limit.alternative, reason)
            sentences.append(" ".join(filter(None, parts)))
    return list(dict.fromkeys(sentences))


def _everyday_rates(report: Report) -> dict[str, str]:
    """By a limit's name, how often the test chats or the ordinary texts meet it, if that is often."""
    rates = {}
    for check in report.checks:
        figures: Mapping[str, Any] = check.figures
        if check.runtime or check.status != "limited" or not check.limits:
            continue
        commonest = max(check.limits, key=lambda limit: limit.count).name
        if check.name == "chat" and figures["limited"] >= EVERYDAY_CHATS * figures["conversations"]:
            rates[commonest] = (
                f"In {figures['limited']} of {figures['conversations']} test chats, "
                "llama.cpp gives other token ids than the source."
            )
        elif check.name == "token_ids" and figures.get("share_affected", 0) >= EVERYDAY_TOKENS:
            rates[figures.get("in_ordinary_text", commonest)] = (
                "In ordinary text, llama.cpp gives other ids than the source for up to "
                f"{figures['share_affected']:.1%} of the tokens."
            )
    return rates


def result_of(report: Report, name: str) -> Check | None:
    """In the report's own runtime."""
    return next((check for check in report.checks if check.name == name and not check.runtime), None)


def ollama_obstacle(report: Report) -> Check | None:
    """The result which shows that the release does not work in Ollama."""
    return next((check for check in report.checks if check.figures.get("works") is False), None)


def qualities(report: Report) -> list[Quality]:
    """Largest first."""
    found = []
    measured: list[Mapping[str, Any]] = [
        check.figures for check in report.checks if check.name == "quality" and not check.runtime
    ]
    for figures in measured:
        quant = figures.get("quant")
        size = figures.get("size")
        by_text = {text: _measures(each) for text, each in figures.get("by_text", {}).items()}
        if isinstance(quant, str) and isinstance(size, int):
            baseline = str(figures.get("baseline", ""))
            tokens = figures.get("scored_tokens", figures.get("tokens", 0))
            sample = (str(figures.get(key, "")) for key in ("question", "answer"))
            found.append(Quality(quant, size, baseline, _measures(figures), tokens, by_text, *sample))
    return sorted(found, key=lambda quality: -quality.size)


def beaten_quants(qualities: Sequence[Quality]) -> dict[str, str]:
    """Each quant whose KL a smaller one undercuts by two standard errors, and the smallest such."""

    def beats(small: Quality, large: Quality) -> bool:
        if small.size >= large.size or (small.tokens, small.baseline) != (large.tokens, large.baseline):
            return False
        error = math.hypot(small.measures["kl_standard_error"], large.measures["kl_standard_error"])
        return small.measures["kl"] + 2 * error < large.measures["kl"]

    measured = [q for q in qualities if "kl_standard_error" in q.measures and q.quant != q.baseline]
    measured.sort(key=lambda quality: -quality.size)
    return {large.quant: small.quant for large in measured for small in measured if beats(small, large)}


def _measures(figures: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name in MEASURES if isinstance(value := figures.get(name), int | float)}


def columns_by_text(qualities: Sequence[Quality]) -> dict[str, dict[str, dict[str, str]]]:
    """`quality_columns` for each text, if there are several."""
    texts = dict.fromkeys(text for quality in qualities for text in quality.by_text)
    return {
        text: quality_columns([replace(q, measures=q.by_text.get(text, {})) for q in qualities])
        for text in texts
        if len(texts) > 1
    }


def outputs_compared(report: Report) -> bool:
    """Whether llama.cpp's results were held to transformers', and agreed."""
    return any(c.name == "source_outputs" and c.status in ("passed", "limited") for c in report.checks)


def caveat(report: Report) -> str:
    """What a reader must know before all else: how much less than the whole model was proved."""
    if report.reference_file:
        return (
            f"The reference is the GGUF file {report.reference_file}. Nothing was compared with the "
            "checkpoint that it was made from, so any fault of that file is in these too."
        )
    proof = result_of(report, "source_outputs")
    if not proof:
        return ""
    figures: Mapping[str, Any] = proof.figures
    if not figures:
        predicts_nothing = any(
            c.name == "quality" and c.figures.get("trained") is False for c in report.checks
        )
        if predicts_nothing:
            return "The model predicts nothing, and its weights were not compared with the source's."
        return "The weights were not compared with the source's."
    if figures.get("whole_model", True):  # Stored reports may hold a proof of only some layers.
        return ""
    ran = f"{len(figures['layers'])} of {figures.get('all_layers', 'its')} layers"
    if figures["experts"] < figures.get("all_experts", 0):
        ran += f", with {figures['experts']} of {figures['all_experts']} experts"
    return f"Only a part of the model was compared with the source: {ran}."


def quality_columns(qualities: Sequence[Quality]) -> dict[str, dict[str, str]]:
    """For each measure that was taken, its title and each quant's figure as text."""
    columns = {
        title: {q.quant: format(q.measures[name], layout) for q in qualities if name in q.measures}
        for name, (title, layout) in MEASURES.items()
    }
    return {title: cells for title, cells in columns.items() if cells}
