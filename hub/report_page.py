"""`report.html`: a report as one page that needs no other file."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from markupsafe import Markup

from ..core.visible import visible
from ..formats import findings
from ..formats.report import Example, Report
from .pages import render
from .plot import plot_quality

Token = tuple[int, str]


@dataclass(frozen=True)
class Column:
    """A stretch of tokens on which the two sides agree, or differ."""

    differs: bool
    source: list[Token]
    runtime: list[Token]


def render_report(report: Report) -> str:
    plot = plot_quality(report)
    return render(
        "report.html.jinja",
        report=report,
        runtimes=findings.judging_runtimes(report),
        rows=sorted(findings.rows(report), key=lambda check: findings.WORST_FIRST.index(check.status)),
        limits=findings.limits(report.checks),
        qualities=findings.qualities(report),
        columns=findings.quality_columns(findings.qualities(report)),
        by_text=findings.columns_by_text(findings.qualities(report)),
        warnings=findings.everyday_limits(report),
        caveat=findings.caveat(report),
        plot=Markup(plot) if plot else None,
        align=align,
        spelled=spelled,
    )


def spelled(text: str) -> str:
    return visible(text).replace(" ", "␣")


def align(example: Example) -> list[Column]:
    source = _tokens(example.source_ids, example.source_pieces)
    runtime = _tokens(example.runtime_ids, example.runtime_pieces)
    matcher = SequenceMatcher(None, example.source_ids, example.runtime_ids, autojunk=False)
    columns = []
    for kind, start, stop, other_start, other_stop in matcher.get_opcodes():
        ours, theirs = source[start:stop], runtime[other_start:other_stop]
        if kind == "equal":
            columns += [Column(a != b, [a], [b]) for a, b in zip(ours, theirs, strict=True)]
        else:
            columns.append(Column(True, ours, theirs))
    return columns


def _tokens(ids: tuple[int, ...], pieces: tuple[str, ...]) -> list[Token]:
    return [(token, pieces[n] if n < len(pieces) else "") for n, token in enumerate(ids)]
