"""The header keys that describe a model: its licence, its origin and its sampling defaults."""

from ...convert.checkpoint.generation import sampling_defaults
from ...convert.checkpoint.sentences import prompt_keys
from ...formats.header import Metadata, string, u32
from ..source import Source

COMMIT_KEY = "ggufpress.source.commit"


def descriptive_keys(source: Source) -> Metadata:
    """Without the source's commit, which moves whenever any file of the source does."""
    card = source.card
    texts = {
        "general.type": "model",
        "general.license": card.license,
        "general.license.name": card.license_name,
        "general.license.link": card.license_link,
        **dict(sorted(source.recipe.metadata.items())),
    }
    keys = {key: string(text) for key, text in texts.items() if text}
    for base in card.base_model:
        owner, _, name = base.rpartition("/")
        keys |= {
            "general.base_model.count": u32(1),
            "general.base_model.0.name": string(name),
            "general.base_model.0.organization": string(owner),
            "general.base_model.0.repo_url": string(f"https://huggingface.co/{base}"),
        }
    return {**keys, **sampling_defaults(source.files), **prompt_keys(source.files)}


def commit_key(source: Source) -> Metadata:
    return {COMMIT_KEY: string(source.origin.commit)} if source.origin.commit else {}
