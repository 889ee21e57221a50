"""Views of a report that the terminal, the card and the report page share."""

from collections.abc import Iterable
from dataclasses import dataclass

from .report import Check, Limit, Report, Status

WORST_FIRST: tuple[Status, ...] = ("failed", "waived", "not_run", "limited", "passed")


@dataclass(frozen=True)
class Quality:
    """One quant against the unquantized model."""

    quant: str
    size: int
    kl: float | None
    top1: float | None
    cosine: float | None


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
    summaries = {check.summary for check in passed}
    summary = (
        f"Each of {len(passed)} quants: {passed[0].summary}"
        if len(summaries) == 1
        else f"On {len(passed)} quants."
    )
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
    for check in report.checks:
        quant, size = check.figures.get("quant"), check.figures.get("size")
        if check.name == "quality" and isinstance(quant, str) and isinstance(size, int):
            found.append(Quality(quant, size, *(_number(check, name) for name in ("kl", "top1", "cosine"))))
    return sorted(found, key=lambda quality: -quality.size)


def _number(check: Check, name: str) -> float | None:
    value = check.figures.get(name)
    return float(value) if isinstance(value, int | float) else None
