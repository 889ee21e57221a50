"""The model card of a release."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from huggingface_hub import ModelCardData

from ..formats import findings
from ..formats.manifest import Guide, Manifest
from ..formats.quants import FILE_TYPES
from ..formats.report import Report
from ..formats.source_card import SourceCard
from .card_claims import claims, waivers
from .card_files import distance_column, quant_rows
from .card_layout import Layout, with_placeholders
from .pages import Markdown, render_blocks
from .plot import PLOT, plot_quality

TOKEN_ID = re.compile(r"(?<=[>\]']) \(\d+\)")
ADVICE = re.compile(r"recipe|[Ii]nstall|--[a-z]|\b[a-z_]+\.[a-z_]+ = |\b[Ss]et [a-z_]+(\.[a-z_]+| = )")


@dataclass(frozen=True)
class Card:
    front_matter: str
    body: str


def render_card(
    manifest: Manifest,
    source: SourceCard,
    text: str,
    repo: str | None,
    *,
    layout: Layout | None = None,
    licences: Sequence[str] = (),
    left_out: Sequence[str] = (),
) -> Card:
    """`text` is the publisher's own Markdown. `repo` is where the card will stand, if on the Hub.

    `left_out` has a sentence for each part of the model that the files lack.
    """
    quants = quant_rows(manifest)
    values = {
        "name": manifest.name,
        "source": manifest.source.id,
        "commit": manifest.source.commit or "",
        "repo": repo or "",
        "license": " and ".join(_licence_names(source)),
        "suggested": manifest.suggested_quant or "",
    }
    sections = render_blocks(
        "card.md.jinja",
        **values | {"source": source},
        **_from_report(manifest),
        manifest=manifest,
        guide=manifest.guide or Guide(),
        text=Markdown(with_placeholders(text.strip(), values)),
        licences=licences,
        left_out=left_out,
        calibration=_calibration_origin(manifest),
        quants=quants,
        measure=distance_column(manifest)[0],
        weighted=[q.name for q in quants if manifest.of_quant(q.name)[0].uses_imatrix],
        compensated=[q.name for q in quants if manifest.of_quant(q.name)[0].rounding != "ggml"],
        documents=[entry.name for entry in manifest.with_role("document")],
        standard_quants=FILE_TYPES,
    )
    body = layout.render(values, sections, quants) if layout else "\n\n".join(filter(None, sections.values()))
    return Card(front_matter(source), body + "\n")


def _licence_names(source: SourceCard) -> list[str]:
    """`license_name` says what the Hub's `other` stands for."""
    if not source.license_name:
        return source.licences
    listed = [name for name in source.licences if name != "other"] if len(source.licences) > 1 else []
    return list(dict.fromkeys([*listed, source.license_name]))


def _calibration_origin(manifest: Manifest) -> str:
    """Who wrote the text of the importance matrix. Empty if the publisher supplied the matrix itself."""
    entry = next((entry for entry in manifest.files if entry.uses_imatrix), None)
    if not entry or not entry.settings or "imatrix.file" in entry.settings.values:
        return ""
    authors = []
    if "imatrix.calibration" in entry.settings.values:
        authors.append("the publisher")
    if "imatrix.sample" in entry.settings.values or not authors:
        authors.append("the model itself" if manifest.kind == "causal" else "ggufpress")
    return " and from ".join(authors)


def _from_report(manifest: Manifest) -> dict[str, Any]:
    report = manifest.report or Report(source="", runtime="", checks=())
    qualities = findings.qualities(report)
    overrides = manifest.guide.overrides if manifest.guide else ()
    return {
        "ollama_was_tried": any(check.figures.get("works") for check in report.checks),
        "ollama_fails": bool(findings.ollama_obstacle(report)),
        "drafts": [c for c in report.checks if c.name == "draft" and c.status == "passed" and not c.runtime],
        "claims": [Markdown(claim) for claim in claims(report)],
        "runtimes": findings.judging_runtimes(report),
        "too_old": [check.summary for check in report.checks if check.name == findings.RUNTIME],
        "baselines": sorted({quality.baseline for quality in qualities} - {""}),
        "depths": sorted({quality.tokens for quality in qualities} - {0}),
        "texts": list(findings.columns_by_text(qualities)),
        "warnings": [*findings.everyday_limits(report), *waivers(report)],
        "caveat": findings.caveat(report),
        "outputs_compared": findings.outputs_compared(report),
        "plot": PLOT if plot_quality(report) else None,
        "limits": [limit for limit in findings.limits(report.checks) if not limit.ordinary],
        "notes": [said for note in report.notes if note not in overrides and (said := for_downloaders(note))],
    }


def for_downloaders(text: str) -> str:
    """Without token ids, and without sentences that advise whoever builds the files. The report has both."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", TOKEN_ID.sub("", text))
    return " ".join(sentence for sentence in sentences if not ADVICE.search(sentence))


def front_matter(source: SourceCard) -> str:
    licence: Any = (
        source.licences if len(source.licences) > 1 else source.license
    )  # The Hub takes a list too.
    data = ModelCardData(
        base_model=source.base_model[0] if source.base_model else None,
        base_model_relation=source.relation if source.base_model else None,
        license=licence,
        license_name=source.license_name,
        license_link=source.license_link,
        language=list(source.language) or None,
        pipeline_tag=source.pipeline_tag,
        tags=["gguf", "ggufpress", *source.tags],
        quantized_by=source.quantized_by,
    )
    return f"---\n{data.to_yaml()}\n---\n\n"
