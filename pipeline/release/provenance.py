"""The header keys that describe a model: its licence, its origin and its sampling defaults."""

import math

from gguf.metadata import Metadata as NameParser
from gguf.utility import size_label

from ...convert.checkpoint.generation import generation_keys
from ...convert.checkpoint.sentences import prompt_keys
from ...formats.header import Metadata, string, u32
from ...formats.mapped import MappedModel
from ...formats.sampling import sampling_keys
from ...formats.source_card import SEEING_TASKS
from ..request import Request

COMMIT_KEY = "ggufpress.source.commit"


def descriptive_keys(request: Request) -> Metadata:
    """Without the source's commit, which moves whenever any file of the source does."""
    card = request.card
    texts = {
        "general.type": "model",
        "general.license": card.license,
        "general.license.name": card.license_name,
        "general.license.link": card.license_link,
        "general.quantized_by": card.quantized_by,
        **dict(sorted(request.recipe.metadata.items())),
    }
    keys = {key: string(text) for key, text in texts.items() if text and isinstance(text, str)}
    task = [card.pipeline_tag] if card.pipeline_tag and card.pipeline_tag not in SEEING_TASKS else []
    lists = {"general.tags": list(dict.fromkeys([*card.tags, *task])), "general.languages": card.language}
    keys |= {key: string(texts) for key, texts in lists.items() if texts}
    for base in card.base_model:
        owner, _, name = base.rpartition("/")
        keys |= {
            "general.base_model.count": u32(1),
            "general.base_model.0.name": string(name),
            "general.base_model.0.organization": string(owner),
            "general.base_model.0.repo_url": string(f"https://huggingface.co/{base}"),
        }
    sampling = generation_keys(request.checkpoint.files) | sampling_keys(request.recipe.metadata)
    return {**keys, **sampling, **prompt_keys(request.checkpoint.files)}


def name_keys(name: str, model: MappedModel) -> Metadata:
    """The parts of a name that GGUF's naming convention knows. A size in the name wins over the count."""
    sizes = [(tensor.name, math.prod(tensor.shape)) for tensor in model.tensors]
    total = sum(size for _, size in sizes)
    experts = model.setting("expert_count", 0)
    in_experts = sum(size for tensor, size in sizes if "_exps." in tensor)
    counted = size_label(total, total - in_experts, in_experts // max(experts, 1), experts)
    _, _, basename, finetune, version, named_size = NameParser.get_model_id_components(name, total)
    parts = {
        "basename": basename or name,
        "finetune": finetune,
        "version": version,
        "size_label": named_size or counted,
    }
    return {f"general.{key}": string(text) for key, text in parts.items() if text}


def commit_key(request: Request) -> Metadata:
    if request.checkpoint.origin.commit:
        return {COMMIT_KEY: string(request.checkpoint.origin.commit)}
    return {}
