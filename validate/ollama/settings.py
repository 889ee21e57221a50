"""The settings that bring Ollama to the source's prompt. They come from the source alone."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from ...convert.checkpoint.generation import sampling_defaults
from ...formats.ollama import OllamaSettings, can_be_quoted
from ...formats.sampling import SAMPLING_PREFIX, sampling_keys
from ...text.chat.render import Renderer
from ...text.chat.roles import Behaviour
from ...text.chat.sandbox import TODAY
from ...text.chat.stops import STOP_SPELLINGS
from ..chat.replies import TOOL_NAME, call_text
from ..subject import Source
from .go_template import NoGoEquivalent, go_template
from .layout import Layout
from .learning import Learner
from .requests import Offer, requests
from .spellings import MARK, SYSTEM, mark, with_marked_clock

SAMPLING = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}
NOT_IN_OLLAMA = (f"{SAMPLING_PREFIX}xtc", f"{SAMPLING_PREFIX}mirostat")


@dataclass(frozen=True)
class OllamaSetup:
    """There are no `settings` if no Go template gives the source's prompts. Ollama adds `added_bos`."""

    settings: OllamaSettings | None
    added_bos: str
    sampling: dict[str, int | float]
    offer: Offer = field(default_factory=Offer)


def ollama_setup(source: Source) -> OllamaSetup:
    tokenizer = source.tokenizer
    sampling = _sampling(source)
    added_bos = "".join(tokenizer.definition.tokens[token] for token in tokenizer.framing[0])
    if not tokenizer.templates:
        return OllamaSetup(OllamaSettings(sampling=sampling), added_bos, sampling)
    found = _fullest_template(source, added_bos)
    if not found:
        return OllamaSetup(None, added_bos, sampling)
    template, system, offer = found
    stops = [token.text for token in tokenizer.added_tokens if token.id in source.roles.stops.reasons]
    stop = tuple(text for text in stops if text.isprintable() and '"' not in text)
    settings = OllamaSettings(template=template, system=system, stop=stop, sampling=sampling)
    return OllamaSetup(settings, added_bos, sampling, offer)


def _fullest_template(source: Source, added_bos: str) -> tuple[str, str | None, Offer] | None:
    """The Go template that offers most and gives the source's prompts, and its default system prompt."""
    tokenizer, behaviour = source.tokenizer, source.roles.behaviour
    thought_tags = _thought_tags(behaviour)
    switch = behaviour.switch.name if behaviour.switch and thought_tags else None
    with (
        Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer,
        Renderer(with_marked_clock(dict(tokenizer.templates)), tokenizer.special_tokens) as marked,
    ):
        learner = Learner(marked, behaviour, added_bos, switch)
        call_tag = _call_tag(renderer, behaviour)
        for tools, earlier_thoughts in product((True, False) if call_tag else (False,), (True, False)):
            offer = Offer(tools, bool(thought_tags), earlier_thoughts)
            layout = learner.layout(offer)
            if layout and _gives_the_sources_prompts(layout, renderer, behaviour, offer, added_bos):
                with suppress(NoGoEquivalent):
                    template = go_template(layout, call_tag if tools else None, thought_tags)
                    return template, _default_system(layout), offer
    return None


def _sampling(source: Source) -> dict[str, int | float]:
    sampling = {}
    for key, value in (sampling_defaults(source.files) | sampling_keys(source.recipe.metadata)).items():
        if not key.startswith(NOT_IN_OLLAMA):
            name = key.removeprefix(SAMPLING_PREFIX)
            # Without the digits that F32 adds.
            sampling[SAMPLING.get(name, name)] = (
                value.data if isinstance(value.data, int) else float(f"{value.data:.6g}")
            )
    return sampling


def _thought_tags(behaviour: Behaviour) -> tuple[str, str] | None:
    """Once Ollama knows them, it has the model think unasked. So it gets them only if the source does."""
    block, switch = behaviour.reasoning, behaviour.switch
    if not block or (switch and not switch.default):
        return None
    tags = (block.opening, block.closing)
    if all(map(_is_plain_text, tags)) and block.closing not in STOP_SPELLINGS:
        return tags
    return None


def _call_tag(source: Renderer, behaviour: Behaviour) -> str | None:
    """What a call starts with. Ollama then looks for a tool's name, and for a JSON object."""
    if not behaviour.dialect.shows_tools or not (text := call_text(source, behaviour)):
        return None
    if behaviour.reasoning:
        text = text.rpartition(behaviour.reasoning.closing)[2]
    lead = text.partition(TOOL_NAME)[0].strip()
    if lead.startswith(("{", "[{")):
        return f"{lead[0]} "  # The space keeps a brace from joining those of the next action.
    tag = re.split(r"\s|\[?\{", lead)[0]
    return tag if tag and _is_plain_text(tag) else None


def _is_plain_text(tag: str) -> bool:
    return can_be_quoted(tag) and not {"{", "}"} & {*tag}


def _gives_the_sources_prompts(
    layout: Layout, source: Renderer, behaviour: Behaviour, offer: Offer, added_bos: str
) -> bool:
    """For each test conversation that the source accepts, of which there must be some."""
    asked = requests(behaviour, offer)
    texts = source.render([behaviour.dialect.adapt(request.chat) for request in asked])
    results = [
        layout.render(request.chat, request.thinks, TODAY) == text.removeprefix(added_bos)
        for request, text in zip(asked, texts, strict=True)
        if isinstance(text, str)
    ]
    return bool(results) and all(results)


def _default_system(layout: Layout) -> str | None:
    """The system prompt that the template writes if it is given none, in every case alike."""
    openings = layout.between["start", "question"]
    defaults = set()
    for case, text in openings.items():
        if not case.system:
            before, slot, after = openings[case._replace(system=True)].partition(mark(SYSTEM))
            found = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", text, re.DOTALL)
            defaults.add(found[1] if slot and found else "")
    default = defaults.pop()
    is_kept = layout.spelling(SYSTEM).spell(default) == default and can_be_quoted(default)
    if default and not defaults and is_kept and not MARK.search(default):
        return default
    return None
