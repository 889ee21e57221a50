"""Views of a report that the terminal, the card and the report page share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .report import Check, Limit, Report, Status

WORST_FIRST: tuple[Status, ...] = ("failed", "waived", "not_run", "limited", "passed")
MEASURES = {
    "kl": ("KL", ".2g"),
    "top1": ("Same top token", ".1%"),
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


def rows(report: Report) -> list[Check]:
    """One row a check, if it passed on every file. Otherwise a row for each file where it did not."""
    by_name: dict[str, list[Check]] = {}
    for check in report.checks:
        by_name.setdefault(check.name, []).append(check)
    return [row for checks in by_name.values() for row in _folded(checks)]


def _folded(checks: list[Check]) -> list[Check]:
    passed = [check for check in checks if check.status == "passed"]
    if len(passed) < 2:
        return checks
    summary = f"All {len(passed)} quants pass. {passed[-1].summary}"
    together = Check(name=passed[0].name, status="passed", summary=summary)
    return [*(check for check in checks if check.status != "passed"), together]


def limits(checks: Iterable[Check]) -> list[Limit]:
    """Each limit once, as the first check that met it gave it."""
    found: dict[str, Limit] = {}
    for check in checks:
        for limit in check.limits:
            found.setdefault(limit.name, limit)
    return list(found.values())


def qualities(report: Report) -> list[Quality]:
    """Largest first."""
    found = []
    for figures in (check.figures for check in report.checks if check.name == "quality"):
        quant, size = figures.get("quant"), figures.get("size")
        measures = {name: value for name in MEASURES if isinstance(value := figures.get(name), int | float)}
        if isinstance(quant, str) and isinstance(size, int):
            found.append(Quality(quant, size, str(figures.get("baseline", "")), measures))
    return sorted(found, key=lambda quality: -quality.size)


def quality_columns(qualities: Sequence[Quality]) -> dict[str, dict[str, str]]:
    """For each measure that was taken, its title and each quant's figure as text."""
    columns = {
        title: {q.quant: format(q.measures[name], layout) for q in qualities if name in q.measures}
        for name, (title, layout) in MEASURES.items()
    }
    return {title: cells for title, cells in columns.items() if cells}
