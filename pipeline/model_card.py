"""What our own card and headers say of the model: the source's card, under the recipe's `[card]` table."""

import re
from dataclasses import replace

from ..convert.checkpoint.adapter import AdaptedFiles
from ..core.source import SourceFiles
from ..formats.manifest import Origin
from ..formats.source_card import SourceCard, read_source_card
from ..recipes.schema import Recipe
from .fine_tune import Base


def described(files: SourceFiles, recipe: Recipe, lineage: tuple[str | None, str]) -> SourceCard:
    card, own = read_source_card(files), recipe.card
    if isinstance(files, AdaptedFiles) and (of_adapter := read_source_card(files.adapter)).license:
        card = replace(
            card, **{key: value for key, value in vars(of_adapter).items() if key.startswith("license")}
        )
    if own.license:
        card = replace(card, license=own.license, license_name=None, license_link=None)
    base, relation = lineage
    return replace(
        card,
        license=card.license and card.license.lower(),  # The Hub knows its licences in lower case alone.
        license_name=own.license_name or card.license_name,
        license_link=own.license_link or card.license_link,
        pipeline_tag=own.pipeline_tag or card.pipeline_tag,
        language=own.language or card.language,
        tags=tuple(dict.fromkeys([*card.tags, *own.tags])),
        quantized_by=own.quantized_by or str(recipe.metadata.get("general.quantized_by", "")) or None,
        base_model=(base,) if base else (),
        relation=own.base_model_relation or relation,
    )


def lineage_of(
    origin: Origin, base: Base | None, named: str | None, *, adapter_only: bool
) -> tuple[str | None, str]:
    """The Hub's `base_model` and `base_model_relation`. Only the source itself is merely quantized."""
    known = named or (base and base.repo) or None
    if adapter_only:
        return known, "adapter"
    if origin.commit:
        named = named or origin.id
        return named, "quantized" if named.lower() == origin.id.lower() else "finetune"
    if not known:
        return None, "quantized"
    is_copy = re.fullmatch(rf"{re.escape(known.rpartition('/')[2])}|[0-9a-f]{{40}}", origin.id, re.IGNORECASE)
    return known, "quantized" if is_copy and not base else "finetune"
