"""What a recipe puts in place of the source's chat template, stop tokens and sampling defaults."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..convert.checkpoint.generation import GENERATION_CONFIG, generation_keys
from ..core.digests import digest_of
from ..core.documents import read_json, read_user_text
from ..core.errors import SourceError, UsageError
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.gguf_set import GgufSet
from ..formats.report import ChatChange
from ..formats.sampling import SAMPLING_PREFIX, sampling_keys
from ..recipes.schema import Recipe
from ..text.chat.conversations import CONVERSATIONS
from ..text.chat.render import Renderer
from ..text.chat.roles import Roles
from ..text.settings import read_settings
from ..text.templates import read_templates


def read_own_template(path: Path) -> str:
    text = read_user_text(path)
    if not re.search(r"\{[{%]", text) or re.match(r'\s*\{\s*"', text):
        raise UsageError(
            f"{path} is not a Jinja template.", "Save the template alone, as in a chat_template.jinja."
        )
    return text


def overrides_in_words(recipe: Recipe, changes: Sequence[ChatChange]) -> tuple[str, ...]:
    sentences, chat = [], recipe.chat
    if chat.template:
        sentences.append(
            "The chat template is the publisher's, in place of the source's, "
            "and chats are checked against it. "
            f"It changes {len(changes)} of {len(CONVERSATIONS)} test conversations."
        )
    if chat.stop_tokens:
        sentences.append(f"The publisher made {', '.join(chat.stop_tokens)} stop generation.")
    if chat.not_stop_tokens:
        sentences.append(f"The publisher made {', '.join(chat.not_stop_tokens)} no longer stop generation.")
    keys = sampling_keys(recipe.metadata)
    if keys:
        settings = (f"{key.removeprefix(SAMPLING_PREFIX)} {value.data:g}" for key, value in keys.items())
        sentences.append(f"These sampling defaults are the publisher's: {', '.join(settings)}.")
    return tuple(sentences)


def requantized_in_words(gguf: GgufSet | None) -> tuple[str, ...]:
    if not gguf or not gguf.is_quantized:
        return ()
    return (
        f"These files were quantized again from {gguf.file_name}, which holds {gguf.precision} weights. They "
        "have its error as well as their own, and the figures here show only their own.",
    )


def replaced_inputs(files: SourceFiles, recipe: Recipe) -> dict[str, str]:
    """Hashes of what is replaced, so that a publisher hears when the source changes it."""
    inputs = {}
    if recipe.chat.template:
        inputs["source_template"] = digest_of(_source_templates(files))
    if recipe.chat.stop_tokens or recipe.chat.not_stop_tokens:
        listed = [read_json(files, name).get("eos_token_id") for name in (GENERATION_CONFIG, "config.json")]
        inputs["source_stops"] = digest_of(listed, read_settings(files).config.get("eos_token"))
    if sampling_keys(recipe.metadata):
        inputs["source_sampling"] = digest_of({k: v.data for k, v in generation_keys(files).items()})
    return inputs


def _source_templates(files: SourceFiles) -> dict[str, str]:
    try:
        return read_templates(files, read_settings(files))[0]
    except SourceError:  # That may be the very reason for replacing it.
        return {}


def changed_chats(files: SourceFiles, tokenizer: Tokenizer, roles: Roles) -> tuple[ChatChange, ...]:
    before: Sequence[object] = [None] * len(CONVERSATIONS)
    templates = _source_templates(files)
    if templates:
        with suppress(SourceError), Renderer(templates, tokenizer.special_tokens) as renderer:
            before = renderer.render(list(CONVERSATIONS.values()))
    changes = []
    for name, *renderings in zip(CONVERSATIONS, before, roles.behaviour.renderings, strict=True):
        old, new = (text if isinstance(text, str) else None for text in renderings)
        if old != new:
            changes.append(ChatChange(conversation=name, source=old, replaced=new))
    return tuple(changes)
