"""The model card of a release."""

from dataclasses import dataclass, replace

from huggingface_hub import ModelCardData

from ..formats import findings
from ..formats.manifest import Manifest
from ..formats.source_card import SourceCard
from .pages import Markdown, render
from .plot import PLOT, plot_quality

SEEING_TASKS = (
    "image-text-to-text",
    "image-to-text",
    "any-to-any",
    "visual-question-answering",
    "video-text-to-text",
)


@dataclass(frozen=True)
class Card:
    front_matter: str
    body: str


def render_card(manifest: Manifest, source: SourceCard, text: str, repo: str | None) -> Card:
    """`text` is the publisher's own Markdown. `repo` is where the card will stand, if on the Hub."""
    report = manifest.report
    quants = {q: manifest.of_quant(q) for q in manifest.quants}
    quants = dict(sorted(quants.items(), key=lambda item: -sum(entry.size for entry in item[1])))
    qualities = findings.qualities(report) if report else []
    body = render(
        "card.md.jinja",
        manifest=manifest,
        source=source,
        text=Markdown(text.strip()),
        repo=repo,
        quants=quants,
        weighted=[quant for quant, entries in quants.items() if "calibration" in entries[0].inputs],
        compensated=[quant for quant, entries in quants.items() if entries[0].rounding == "compensated"],
        beaten=findings.beaten_quants(qualities),
        suggested=manifest.suggested_quant,
        ollama=next((check for check in report.checks if check.name == "ollama"), None) if report else None,
        runtimes=findings.judging_runtimes(report) if report else [],
        documents=[entry.name for entry in manifest.with_role("document")],
        columns=findings.quality_columns(qualities),
        baselines=sorted({quality.baseline for quality in qualities} - {""}),
        depths=sorted({quality.tokens for quality in qualities} - {0}),
        texts=list(findings.columns_by_text(qualities)),
        warnings=findings.everyday_limits(report) if report else [],
        caveat=findings.caveat(report) if report else "",
        outputs_compared=report and findings.outputs_compared(report),
        plot=PLOT if report and plot_quality(report) else None,
        rows=findings.rows(report) if report else [],
        limits=findings.limits(report.checks) if report else [],
    )
    if source.pipeline_tag in SEEING_TASKS and not manifest.with_role("projector"):
        source = replace(source, pipeline_tag="text-generation")
    return Card(_front_matter(source), body)


def _front_matter(source: SourceCard) -> str:
    data = ModelCardData(
        base_model=source.base_model[0] if source.base_model else None,
        base_model_relation=source.relation if source.base_model else None,
        license=source.license,
        license_name=source.license_name,
        license_link=source.license_link,
        language=list(source.language) or None,
        pipeline_tag=source.pipeline_tag,
        tags=["gguf", "ggufpress"],
    )
    return f"---\n{data.to_yaml()}\n---\n\n"
