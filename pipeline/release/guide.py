"""What a downloader needs to know of a model, for the manifest and so for the card."""

from ...core.tokenizer import Tokenizer
from ...formats.manifest import Guide
from ...formats.mapped import MappedModel
from ...text.chat.render import Chat, Renderer
from ..overrides import overrides_in_words, requantized_in_words
from ..request import Request
from ..source_text import SourceText

USUAL_CONTEXT = 8192
PROMPT = {"role": "user", "content": "{prompt}"}
SYSTEM = {"role": "system", "content": "{system_prompt}"}


def user_guide(request: Request, text: SourceText, model: MappedModel, left_out: tuple[str, ...]) -> Guide:
    context = min(USUAL_CONTEXT, model.setting("context_length", USUAL_CONTEXT))
    is_causal = model.kind == "causal"
    return Guide(
        context=context,
        cache_bytes=model.cache_bytes(context) if is_causal else 0,
        prompt_format=_prompt_format(text.tokenizer) if is_causal else None,
        overrides=(
            *requantized_in_words(request.checkpoint.gguf),
            *overrides_in_words(request.recipe, text.changed_chats),
            *_origin_of_draft(request),
        ),
        left_out=left_out,
    )


def _prompt_format(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.templates:
        return None
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        texts = [renderer.text(Chat(messages)) for messages in ([SYSTEM, PROMPT], [PROMPT])]
    return next((text for text in texts if PROMPT["content"] in text), None)


def _origin_of_draft(request: Request) -> list[str]:
    draft = request.draft
    if isinstance(draft, Request):
        name, licence = draft.checkpoint.origin.id, draft.card.license_name or draft.card.license
    elif draft:
        name, licence = draft.file_name, draft.header.get("general.license")
    else:
        return []
    return [f"The draft is {name}" + (f", under its own licence ({licence})." if licence else ".")]
