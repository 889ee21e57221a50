"""A report in the terminal."""

from collections.abc import Sequence
from functools import partial

from ..core.sizes import human_size
from ..formats import findings
from ..formats.report import Check, Example, Report
from .progress import said
from .tables import say, show_table


def show_report(report: Report, *, stderr: bool = False, ending: str = "") -> None:
    write = partial(say, stderr=stderr)
    rows = [(check.status.replace("_", " "), check.name, _detail(check)) for check in findings.rows(report)]
    show_table(["", "", ""], rows, stderr=stderr)
    qualities = findings.qualities(report)
    if qualities:
        write()
        _show_qualities(qualities, stderr)
    for check in report.failures:
        for example in check.examples:
            write()
            _show_example(check, example, stderr)
    write()
    if not report.passed:  # Then a note may explain the failure. Otherwise the report alone has them.
        for note in report.notes:
            if note not in said:
                write(f"Note: {note}")
    limits = findings.limits(report.checks)
    if limits:
        write(f"Limits of llama.cpp that apply: {', '.join(limit.name for limit in limits)}.")
    for sentence in findings.everyday_limits(report) if report.passed else ():
        write(sentence)
    if any(check.repairable for check in report.failures):
        write("Another header would fix this: see `ggufpress repair --help`.")
    runtimes = findings.judging_runtimes(report)
    if not report.passed:
        runtimes = list(dict.fromkeys(check.runtime or report.runtime for check in report.failures))
    verdict = f"{'Passed' if report.passed else 'Failed'} in {' and in '.join(runtimes)}."
    caveats = [findings.untried_engine(report), findings.caveat(report)] if report.passed else []
    write(" ".join(filter(None, [verdict, *caveats, ending])), "bold")


def _detail(check: Check) -> str:
    where = f"{check.files[0]}: " if check.files else ""
    return where + check.summary + (f" Waived because: {check.waiver}" if check.waiver else "")


def _show_qualities(qualities: Sequence[findings.Quality], stderr: bool) -> None:
    columns = findings.quality_columns(qualities)
    rows = [
        (q.quant, human_size(q.size), *(cells.get(q.quant, "-") for cells in columns.values()))
        for q in qualities
    ]
    show_table(["Quant", "Size>", *(f"{title}>" for title in columns)], rows, stderr=stderr)
    for quant, smaller in findings.beaten_quants(qualities).items():
        say(f"{smaller} is smaller than {quant}, and has a lower KL.", stderr=stderr)


def _show_example(check: Check, example: Example, stderr: bool) -> None:
    rows = [("text", repr(example.text))]
    if example.source_ids or example.runtime_ids:
        rows += [
            ("source", f"{list(example.source_ids)} {list(example.source_pieces) or ''}"),
            ("llama.cpp", f"{list(example.runtime_ids)} {list(example.runtime_pieces) or ''}"),
        ]
    if example.cause:
        rows.append(
            ("likely cause" if example.source_ids or example.runtime_ids else "what happened", example.cause)
        )
    say(f"{check.name}:", "bold", stderr=stderr)
    show_table(["", ""], [(f"  {label}", text) for label, text in rows], stderr=stderr)
