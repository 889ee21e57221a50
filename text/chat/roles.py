"""What a model's tokens mean to chats, stopping and infill."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ...core.errors import UsageError
from ...core.source import SourceFiles
from ...core.tokenizer import Tokenizer
from ...formats.header import string
from ...formats.vocab import TokenRoles
from ...recipes.chat_tables import ChatTable, InfillTable
from ..infill import EXTRAS, ORDER_KEY, Infill, find_infill
from ..naming import recipe_token
from .conversations import CONVERSATIONS
from .dialect import Dialect, find_dialect
from .embedded import template_keys, unsupplied_tokens, with_variables
from .markup import Markup
from .reasoning import Reasoning, Switch, find_reasoning, find_switch
from .render import Renderer, Rendering
from .stops import END_SLOTS, STOP_SPELLINGS, Stops, assign_slots, describe, listed_eos
from .turns import Turn, find_turn

EXTENSIONS = re.compile(r"\{%[-+]?\s*(generation|break|continue)\s*[-+]?%\}")
# Tags that only a recipe knows are kept in the file, so that it can be counted with alone.
REASONING_KEY = "ggufpress.chat.reasoning_tags"


@dataclass(frozen=True)
class Behaviour:
    """What the templates were seen to do.

    `renderings` has the result for each of `CONVERSATIONS`. `unsupplied` has, for each template, the special
    tokens that it reads and llama.cpp would not give it.
    """

    renderings: tuple[Rendering, ...] = ()
    unsupplied: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    dialect: Dialect = field(default_factory=Dialect)
    turn: Turn = field(default_factory=Turn)
    reasoning: Reasoning | None = None
    switch: Switch | None = None


@dataclass(frozen=True)
class Roles:
    """`tags` are the reasoning and tool tags, which must reach a client. `tokens` is what a file needs."""

    behaviour: Behaviour
    stops: Stops
    infill: Infill | None
    tags: tuple[str, ...]
    tokens: TokenRoles
    notes: tuple[str, ...] = ()


def find_roles(files: SourceFiles, tokenizer: Tokenizer, chat: ChatTable, infill: InfillTable) -> Roles:
    """A template that does not parse, or that passes a limit of the sandbox, is a `SourceError`."""
    eos, notes = listed_eos(files, tokenizer)
    roles = roles_of(tokenizer, eos, chat, find_infill(tokenizer, infill))
    return replace(roles, notes=(*notes, *_notes(tokenizer, roles)))


def roles_of(tokenizer: Tokenizer, eos: Mapping[int, str], chat: ChatTable, infill: Infill | None) -> Roles:
    """`eos` has the ids that are known to stop generation, each with the reason."""
    if "eos" in tokenizer.special_ids:
        eos = {tokenizer.special_ids["eos"]: "it is the tokenizer's EOS", **eos}
    behaviour = _observe(tokenizer, eos, chat)
    named_stops = [recipe_token(tokenizer.definition, text, "chat.stop_tokens") for text in chat.stop_tokens]
    wanted = [
        (behaviour.turn.answer_end, "the template ends an answer with it"),
        (infill and infill.end, "it ends an infill"),
        *((token, "the recipe names it") for token in named_stops),
        *eos.items(),
        *((token, "the template ends a tool call with it") for token in behaviour.turn.call_ends),
    ]
    reasons: dict[int, str] = {}
    for token, reason in wanted:
        if isinstance(token, int):
            reasons.setdefault(token, reason)
    for text in chat.not_stop_tokens:
        _unstop(tokenizer, reasons, text)
    # /infill writes the other two into its prompts, so they are spare only where there is no infill.
    spare = [slot for slot in EXTRAS if not infill or (slot == "fim_pad" and slot not in infill.slots)]
    stops = assign_slots(tokenizer, reasons, spare)
    block = (behaviour.reasoning.opening, behaviour.reasoning.closing) if behaviour.reasoning else ()
    named = dict.fromkeys([*block, *behaviour.turn.call_tags, *chat.tool_tags])
    tags = tuple(tag for tag in named if tokenizer.token_id(tag) not in reasons)
    tokens = _token_roles(tokenizer, behaviour, stops, infill, tags)
    if chat.reasoning_tags:
        tokens = replace(tokens, metadata={**tokens.metadata, REASONING_KEY: string(chat.reasoning_tags)})
    return Roles(behaviour, stops, infill, tags, tokens)


def _unstop(tokenizer: Tokenizer, reasons: dict[int, str], text: str) -> None:
    token = recipe_token(tokenizer.definition, text, "chat.not_stop_tokens")
    if text in STOP_SPELLINGS:
        raise UsageError(
            f"llama.cpp stops at {text} in any file, because of its name.",
            "Take it out of chat.not_stop_tokens.",
        )
    if token == tokenizer.special_ids.get("eos"):
        raise UsageError(
            f"{text} is the tokenizer's EOS, which always stops generation.",
            "Name another as tokenizer.eos_token.",
        )
    reasons.pop(token, None)


def rendered_chats(tokenizer: Tokenizer, roles: Roles) -> tuple[str, ...]:
    """The source's text for each conversation that it accepts, once each."""
    texts = [*roles.behaviour.renderings, *overridden_chats(tokenizer)]
    return tuple(dict.fromkeys(text for text in texts if isinstance(text, str) and text))


def overridden_chats(tokenizer: Tokenizer) -> list[str | None]:
    """What the class's own `apply_chat_template` makes of `CONVERSATIONS`; nothing if it has none."""
    if not tokenizer.overrides_chat:
        return []
    return tokenizer.render_override([chat.arguments() for chat in CONVERSATIONS.values()])


def _observe(tokenizer: Tokenizer, eos: Mapping[int, str], chat: ChatTable) -> Behaviour:
    templates, special = tokenizer.templates, tokenizer.special_tokens
    if not templates:
        return Behaviour(reasoning=Reasoning(*chat.reasoning_tags) if chat.reasoning_tags else None)
    with Renderer(templates, special) as renderer:
        unsupplied = {name: unsupplied_tokens(renderer.inputs(name), special) for name in templates}
        renderings = tuple(renderer.render(list(CONVERSATIONS.values())))
        markup = Markup(tokenizer.added_tokens, _written(tokenizer, renderings))
        dialect = find_dialect(renderer)
        reasoning = find_reasoning(renderer, markup, dialect, chat.reasoning_tags)
        turn = find_turn(renderer, markup, dialect, reasoning, eos)
        switch = find_switch(renderer)
    return Behaviour(renderings, unsupplied, dialect, turn, reasoning, switch)


def _written(tokenizer: Tokenizer, renderings: tuple[Rendering, ...]) -> str:
    """Text that holds every token which the templates can write."""
    return "\n".join([*tokenizer.templates.values(), *{text for text in renderings if isinstance(text, str)}])


def _token_roles(
    tokenizer: Tokenizer, behaviour: Behaviour, stops: Stops, infill: Infill | None, tags: tuple[str, ...]
) -> TokenRoles:
    templates = {
        name: with_variables(text, behaviour.unsupplied[name]) for name, text in tokenizer.templates.items()
    }
    slots = {**(infill.slots if infill else {}), **stops.slots}
    written = _written(tokenizer, behaviour.renderings)
    shown = "\n".join(tags)
    added = [token for token in tokenizer.added_tokens if token.text.strip()]
    visible = frozenset(t.id for t in added if t.special and t.text in shown and t.id not in stops.reasons)
    return TokenRoles(
        slots,
        visible,
        frozenset({*slots.values(), *stops.reasons, *visible, *(t.id for t in added if t.text in written)}),
        {**template_keys(templates), **({ORDER_KEY: string(infill.order)} if infill else {})},
    )


def _notes(tokenizer: Tokenizer, roles: Roles) -> Iterator[str]:
    behaviour, special = roles.behaviour, tokenizer.special_tokens
    if behaviour.reasoning and behaviour.turn.opens_reasoning:
        yield f"The template opens the reasoning block, so replies lack {behaviour.reasoning.opening}."
    names = sorted({name for variables in behaviour.unsupplied.values() for name in variables})
    if names:
        yield f"The embedded template starts by setting {', '.join(names)}, as llama.cpp would not."
    used = sorted({tag for text in tokenizer.templates.values() for tag in EXTENSIONS.findall(text)})
    if used:
        yield f"The template uses the tag {' and '.join(used)}, which runtimes with plain Jinja reject."
    borrowed = [token for slot, token in roles.stops.slots.items() if slot not in ("eos", *END_SLOTS)]
    if borrowed:
        yield f"Spare infill slots make {describe(tokenizer, borrowed)} stop generation."
    if roles.stops.left_over:
        yield f"GGUF has no slot left to make {describe(tokenizer, roles.stops.left_over)} stop generation."
    if not tokenizer.templates:
        return
    if special.get("pad_token") and special["pad_token"] == special.get("eos_token"):
        yield "The pad token is also EOS. That is harmless unless training masked it."
