"""The drafts that a release gets, and what each is made from."""

import re

from ...core.digests import digest_of
from ...core.documents import read_json
from ...formats.file_names import DRAFT_KINDS, MTP, SMALL_MODEL, draft_kind
from ...formats.gguf_set import GgufSet
from ...recipes.schema import OWN_DRAFT
from ..request import Request

# A file to copy, another model to convert, or None for the model's own prediction layers.
DraftOrigin = GgufSet | Request | None
# The drafts that read the model's states, as their classes and llama.cpp's architectures name them.
READERS_OF_STATES = re.compile("dspark|dflash|eagle3")


def drafts_of(request: Request) -> dict[str, DraftOrigin]:
    """By kind. The recipe's replaces one of the same kind that came with a GGUF source."""
    if "drafts" in request.recipe.leave_out:
        return {}
    companions = request.checkpoint.companions
    drafts: dict[str, DraftOrigin] = {kind: companions[kind] for kind in DRAFT_KINDS if kind in companions}
    if request.recipe.draft == OWN_DRAFT:
        drafts[MTP] = None
    elif request.draft:
        drafts[_kind(request.draft)] = request.draft
    return drafts


def _kind(draft: GgufSet | Request) -> str:
    if isinstance(draft, Request):
        config = read_json(draft.checkpoint.files, "config.json")
        named = READERS_OF_STATES.search(f"{config.get('architectures')} {list(config)}".lower())
        return named[0] if named else "eagle3" if "draft_vocab_size" in config else SMALL_MODEL
    named = READERS_OF_STATES.search(str(draft.header.get("general.architecture")))
    has_first_layer = any("blk.0." in tensor.name for tensor in draft.header.tensors)
    return draft_kind(draft.file_name) or (named[0] if named else SMALL_MODEL if has_first_layer else MTP)


def draft_digest(origin: DraftOrigin) -> str:
    if isinstance(origin, Request):
        source = origin.checkpoint
        return digest_of(source.weights_digest, source.config_digest, source.tokenizer_digest)
    return digest_of([origin.files.digest(name) for name in origin.names] if origin else OWN_DRAFT)
