"""What a downloader needs to know of a model, for the manifest and so for the card."""

import numpy as np

from ...core.tokenizer import Tokenizer
from ...formats.manifest import Guide
from ...formats.mapped import MappedModel
from ...text.chat.render import Chat, Renderer
from ..overrides import overrides_in_words
from ..request import Request
from ..source_text import SourceText

USUAL_CONTEXT = 8192
CACHE_VALUE_BYTES = 2
PROMPT = {"role": "user", "content": "{prompt}"}
SYSTEM = {"role": "system", "content": "{system_prompt}"}


def user_guide(request: Request, text: SourceText, model: MappedModel, left_out: tuple[str, ...]) -> Guide:
    context = min(USUAL_CONTEXT, model.setting("context_length", USUAL_CONTEXT))
    is_causal = model.kind == "causal"
    return Guide(
        context=context,
        cache_bytes=context * _cached_values(model) * CACHE_VALUE_BYTES if is_causal else 0,
        prompt_format=_prompt_format(text.tokenizer) if is_causal else None,
        overrides=overrides_in_words(request.recipe, text.changed_chats),
        left_out=left_out,
    )


def _cached_values(model: MappedModel) -> int:
    """For one token. Sliding windows and shared caches make the true number smaller."""

    def mean(key: str, default: float) -> float:  # Some settings differ by layer.
        return float(np.mean(model.setting(key, default)))

    heads = float(np.max(model.setting("attention.head_count", 0)))
    usual_width = mean("embedding_length", 0) / max(1, heads)
    width = sum(mean(f"attention.{part}_length", usual_width) for part in ("key", "value"))
    layers = mean("block_count", 0) / max(1, mean("full_attention_interval", 1))
    return round(layers * mean("attention.head_count_kv", heads) * width)


def _prompt_format(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.templates:
        return None
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        texts = [renderer.text(Chat(messages)) for messages in ([SYSTEM, PROMPT], [PROMPT])]
    return next((text for text in texts if PROMPT["content"] in text), None)
