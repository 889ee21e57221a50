"""What our own card and headers say of the model: the source's card, under the recipe's `[card]` table."""

import re
from dataclasses import replace

from ..convert.checkpoint.parts import hears, sees
from ..convert.mapping.vision import has_audio_projector
from ..core.overlay import AdaptedFiles
from ..core.source import SourceFiles
from ..formats.source_card import AUDIO_TAG, SourceCard, joined_licences, read_source_card
from ..hub.files import HubFiles
from ..recipes.schema import Recipe
from .fine_tune import Base


def takes_sound(files: SourceFiles, recipe: Recipe) -> bool:
    """Whether the release gets a projector for audio."""
    return has_audio_projector(files) and not recipe.text_only and "audio" not in recipe.leave_out


def described(
    files: SourceFiles, recipe: Recipe, lineage: tuple[str | None, str], *, adapter_only: bool
) -> SourceCard:
    card = read_source_card(files)
    own = recipe.card
    if isinstance(files, AdaptedFiles) and (of_adapter := read_source_card(files.adapter)).license:
        # Merged files hold the base's weights too, and so stay under its licence.
        of_base = SourceCard() if adapter_only else card
        card = replace(
            card,
            license=joined_licences([*of_adapter.licences, *of_base.licences]),
            license_name=of_adapter.license_name or of_base.license_name,
            license_link=of_adapter.license_link or of_base.license_link,
        )
    if hears(files) and not takes_sound(files, recipe):
        card = card.without_claims(AUDIO_TAG, "image-text-to-text" if sees(files) else "text-generation")
    if own.license:
        listed = [own.license] if isinstance(own.license, str) else own.license
        card = replace(card, license=joined_licences(listed), license_name=None, license_link=None)
    base, relation = lineage
    return replace(
        card,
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
    place: SourceFiles, base: Base | None, named: str | None, *, adapter_only: bool
) -> tuple[str | None, str]:
    """The Hub's `base_model` and `base_model_relation`. Only the source itself is merely quantized."""
    known = named or (base and base.repo) or None
    if adapter_only:
        return known, "adapter"
    if isinstance(place, HubFiles):
        named = named or place.label
        return named, "quantized" if named.lower() == place.label.lower() else "finetune"
    if not known:
        return None, "quantized"
    is_copy = re.fullmatch(
        rf"{re.escape(known.rpartition('/')[2])}|[0-9a-f]{{40}}", place.label, re.IGNORECASE
    )
    return known, "quantized" if is_copy and not base else "finetune"
