"""The header keys that describe a model: its licence, its origin and its sampling defaults."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Metadata, Value, f32, i32, string, u32
from ..source import Source

COMMIT_KEY = "ggufpress.source.commit"
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
LARGEST_SETTING = 2**31 - 1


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
    return keys | _sampling_defaults(source.files)


def commit_key(source: Source) -> Metadata:
    return {COMMIT_KEY: string(source.origin.commit)} if source.origin.commit else {}


def _sampling_defaults(files: SourceFiles) -> dict[str, Value]:
    config, keys = read_json(files, "generation_config.json"), {}
    for name, key in SAMPLING.items():
        if (value := config.get(name)) is None:
            continue
        if not isinstance(value, int | float) or not abs(value) <= LARGEST_SETTING:
            raise SourceError(
                f"generation_config.json: {name} is {value!r}.", "Make it a number, or remove it."
            )
        keys[f"general.sampling.{key}"] = i32(int(value)) if name == "top_k" else f32(value)
    return keys
