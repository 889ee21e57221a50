"""The card's table of files: what each quant needs, and what it is good for."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ..core.sizes import human_size
from ..formats import findings
from ..formats.manifest import Manifest
from ..formats.quants import UNQUANTIZED, VERY_CLOSE_COSINE, VERY_CLOSE_KL

# Plain words for a mean KL up to each bound.
BY_KL = (
    (0.01, "Nearly exact"),
    (VERY_CLOSE_KL, "Very close to the original"),
    (0.12, "Close to the original"),
    (0.3, "Clearly weaker"),
    (1, "Much weaker: only if nothing larger fits"),
    (math.inf, "Far from the original"),
)
BY_COSINE = (
    (0.9995, "Nearly exact"),
    (VERY_CLOSE_COSINE, "Very close to the original"),
    (0.98, "Close to the original"),
    (-1, "Clearly weaker"),
)
# A type with fewer of the weights than this, as F32 has for the norms, is not worth naming.
LEAST_SHARE = 0.005


@dataclass(frozen=True)
class QuantRow:
    """A recipe's `card.layout` sees these fields, so they are a promise. A text may be empty."""

    name: str
    file: str
    shards: int
    size: str
    memory: str
    bits: str
    distance: str
    advice: str
    holds: str


def quant_rows(manifest: Manifest) -> list[QuantRow]:
    """Largest first."""
    qualities = findings.qualities(manifest.report) if manifest.report else []
    beaten = findings.beaten_quants(qualities)
    measured = {q.quant: q for q in qualities}
    distances = distance_column(manifest)[1]
    sizes = {quant: sum(entry.size for entry in manifest.of_quant(quant)) for quant in manifest.quants}
    projector = sum(entry.size for entry in manifest.with_role("projector"))
    rows = []
    for quant in sorted(sizes, key=lambda quant: -sizes[quant]):
        entries = manifest.of_quant(quant)
        weights = sum((Counter(entry.weights) for entry in entries), Counter[str]())
        if entries[0].role != "model":
            advice = {
                "projector": f"For {'audio' if manifest.takes_sound else 'images'}: load it beside any quant",
                "draft": "A draft, for faster answers: load it beside any quant",
            }.get(entries[0].role, "")
        elif original := manifest.repeated_quants.get(quant):
            advice = f"The same tensors as {original}"
        elif quant in beaten:
            advice = f"Take {beaten[quant]}: it is smaller and closer"
        else:
            advice = _in_words(measured[quant]) if quant in measured and _is_trained(manifest) else ""
        guide = manifest.guide if entries[0].role == "model" else None
        rows.append(
            QuantRow(
                name=quant,
                file=entries[0].name,
                shards=len(entries),
                size=human_size(sizes[quant]),
                memory=human_size(sizes[quant] + projector + guide.cache_bytes, up=True) if guide else "",
                bits=f"{8 * sizes[quant] / weights.total():.2f}" if weights else "",
                distance=distances.get(quant, ""),
                advice=advice,
                holds=_shares(weights),
            )
        )
    return rows


def distance_column(manifest: Manifest) -> tuple[str, Mapping[str, str]]:
    """The title of the model's main measure, and each quant's figure."""
    columns = findings.quality_columns(findings.qualities(manifest.report)) if manifest.report else {}
    return next(iter(columns.items()), ("", {}))


def _is_trained(manifest: Manifest) -> bool:
    checks = manifest.report.checks if manifest.report else ()
    return not any(check.figures.get("trained") is False for check in checks)


def _in_words(quality: findings.Quality) -> str:
    if quality.quant == quality.baseline:
        if quality.quant in UNQUANTIZED:
            return "Not quantized"
        return "The others are measured against this"
    if "kl" in quality.measures:
        return next((words for most, words in BY_KL if quality.measures["kl"] <= most), "")
    return next((words for least, words in BY_COSINE if quality.measures.get("cosine", -2) >= least), "")


def _shares(weights: Counter[str]) -> str:
    shares = ((name, count / weights.total()) for name, count in weights.most_common())
    return ", ".join(f"{share:.0%} {name}" for name, share in shares if share > LEAST_SHARE)
