"""What a release may contain. Nothing else decides that.

The list of kinds is closed: a file that is of none of them is never staged, and one that an earlier release
listed is withdrawn. A user's texts, and texts that the model wrote, are of no kind unless the recipe says so.
"""

import hashlib
from collections.abc import Iterable

from ...calibrate.default_text import builtin_text
from ...formats.manifest import MANIFEST, FileEntry, Manifest
from ...formats.ollama import OLLAMA_FILES
from ...formats.report import Check, Report
from ...formats.source_card import README
from ...hub.plot import PLOT
from ...validate.gate import BEFORE_WEIGHTS, CHECKS
from ..request import Request
from .licences import licence_files

REPORT_JSON, REPORT_HTML = "report.json", "report.html"
TYPES_SUFFIX = ".types.txt"
GGUF_KINDS = {
    "model": "quant",
    "vocab": "vocabulary",
    "projector": "projector",
    "adapter": "adapter",
    "draft": "draft",
    "imatrix": "importance matrix",
}
DOCUMENT_KINDS = {
    README: "card",
    MANIFEST: "manifest",
    REPORT_JSON: "report",
    REPORT_HTML: "report",
    PLOT: "plot",
    **dict.fromkeys(OLLAMA_FILES, "Ollama's settings"),
}
# What headers and the matrix call a user's calibration file, in place of its name.
UNNAMED_DATASET = "unpublished"
SAMPLED_DATASET = "sampled"


def kind_of(entry: FileEntry, request: Request) -> str | None:
    """None for a file that a release of this source may not hold."""
    if entry.role != "document":
        if entry.name.endswith(".gguf"):
            return GGUF_KINDS[entry.role]
        if entry.role == "imatrix" and may_hold_text(request, entry.sha256):
            return "calibration text"
        return None
    if entry.name.endswith(TYPES_SUFFIX):
        return "tensor types"
    return DOCUMENT_KINDS.get(entry.name) or ("licence" if entry.name in licence_files(request) else None)


def may_hold_text(request: Request, sha256: str) -> bool:
    """Of the calibration text with this hash."""
    return (
        request.recipe.imatrix.publish_text or sha256 == hashlib.sha256(builtin_text().encode()).hexdigest()
    )


def barred_files(manifest: Manifest, request: Request) -> tuple[str, ...]:
    return tuple(entry.name for entry in manifest.files if not kind_of(entry, request))


def admit(entries: Iterable[FileEntry], request: Request) -> None:
    """Called before anything is staged. A stage asks before it makes a file, so this is a last guard."""
    for entry in entries:
        if not kind_of(entry, request):
            raise AssertionError(f"{entry.name} is of no kind that a release may hold")


def without_corpus(report: Report, request: Request) -> Report:
    """With `--corpus`, the example of a difference in token ids may be a piece of the user's text."""
    if not request.options.corpus:
        return report
    checks = []
    for check in report.checks:
        if check.name in CHECKS and CHECKS[check.name].stage in BEFORE_WEIGHTS:
            limits = tuple(limit.model_copy(update={"example": None}) for limit in check.limits)
            check = check.model_copy(update={"examples": (), "limits": limits})
        checks.append(check)
    return report.model_copy(update={"checks": tuple(checks)})


def without_answers(report: Report) -> Report:
    """What the model wrote can repeat its training data, so it stays in the build folder's report."""
    return report.model_copy(update={"checks": tuple(map(_without_answer, report.checks))})


def _without_answer(check: Check) -> Check:
    figures = {name: value for name, value in check.figures.items() if name not in ("question", "answer")}
    is_generated = check.name in CHECKS and CHECKS[check.name].stage == "generation"
    return check.model_copy(update={"figures": figures, "examples": () if is_generated else check.examples})
