"""Reading a `Layout` off a template's renderings of chats whose values can be found again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product
from typing import Any

from ...text.chat.conversations import assistant, system, user
from ...text.chat.render import Chat, Message, Renderer
from ...text.chat.roles import Behaviour
from .layout import OPTIONAL, Case, Layout, Slot, Transitions, slots_of
from .requests import Offer
from .spellings import OF_OBJECTS, OF_TEXTS, SYSTEM, TOOLS, Spelling, ToolList, mark

# One letter a message: a question, an answer, one with a thought, a call, two calls, a call with a
# thought, with a preface, with both, and a result.
PLAIN_SCRIPTS = ("q", "qaqaq", "qtqtq")
TOOL_SCRIPTS = ("qcrcr", "qcrcraq", "qdrr", "qdrraq", "qxrxr", "qxrxrtq", "qyryr", "qyryraq", "qzr", "qzraq")
THOUGHTFUL = frozenset("txz")
# What Ollama's cutting of a long history, or a client, may put together, and the way round by empty messages.
DETOURS: dict[tuple[Slot, Slot], tuple[Slot, ...]] = {
    ("start", "answer"): ("question",),
    ("start", "name"): ("question",),
    ("start", "result"): ("question", "answer"),
    ("question", "result"): ("answer",),
    ("result", "question"): ("answer",),
}
# Where a template has no word on the first pair, it gets the text of the second.
STAND_INS: dict[tuple[Slot, Slot], tuple[Slot, Slot]] = {
    ("answer", "result"): ("arguments", "result"),
    ("arguments", "question"): ("arguments", "result"),
    ("arguments", "name"): ("result", "name"),
    ("result", "result"): ("arguments", "result"),
}


def _text(number: int) -> str:
    """Its white space shows what a template strips, and its quotes whether it is written as JSON."""
    return "\n" * 5 + f'\t\tQz"{number}"\t\t' + "\n" * 5


def _tool(name: str) -> dict[str, Any]:
    properties = {"qzkey": {"type": "string", "description": "Qz's é"}}
    parameters = {"type": "object", "required": ["qzkey"], "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Qz", "parameters": parameters}}


RULES, LISTED = _text(0), [_tool("qz_first"), _tool("qz_second")]


@dataclass(frozen=True)
class Learner:
    """`renderer` has a marked clock. `switch` is the template's variable that follows Ollama's `think`."""

    renderer: Renderer
    behaviour: Behaviour
    added_bos: str
    switch: str | None

    def layout(self, offer: Offer) -> Layout | None:
        tools = _tool_list(self._rendered([user("?")], LISTED, True)) if offer.tools else None
        if offer.tools and not tools:
            return None
        spellings: dict[str, Spelling] = {}
        layout = Layout({}, spellings, tools, shows_calls=offer.tools and self.behaviour.dialect.shows_calls)
        scripts = [*PLAIN_SCRIPTS, *(TOOL_SCRIPTS if offer.tools else ())]
        scripts = [script for script in scripts if offer.earlier_thoughts or THOUGHTFUL.isdisjoint(script)]
        for case, script in product(_cases(offer), scripts):
            if case.current:  # A rendering shows both values of that.
                continue
            messages = [*[system(RULES)] * case.system, *_messages(script, layout.shows_calls)]
            text = self._rendered(messages, LISTED if case.tools else None, case.thinks)
            if case.tools and tools:
                text = text.replace(tools.spell(LISTED), mark(TOOLS))
            _learn(layout, spellings, text, messages, case)
        if ("question", "end") not in layout.between:
            return None
        _complete(layout.between, _cases(offer))
        return layout

    def _rendered(self, messages: Sequence[Message], tools: Any, thinks: bool) -> str:
        chat = Chat(messages, tools, variables={self.switch: thinks} if self.switch else {})
        return self.renderer.text(self.behaviour.dialect.adapt(chat)).removeprefix(self.added_bos)


def _cases(offer: Offer) -> list[Case]:
    cases = [Case(*flags) for flags in product((False, True), repeat=len(Case._fields))]
    return [case for case in cases if offer.tools or not case.tools]


def _messages(script: str, shows_calls: bool) -> Iterator[Message]:
    numbers = count(1)

    def call() -> dict[str, Any]:
        number = next(numbers)
        function = {"name": f"qzname{number}z", "arguments": {"qzkey": f"é{number}", "qzsize": number}}
        return {"id": f"qzid{number:05}", "type": "function", "function": function}

    for letter in script:
        text = _text(next(numbers))
        thought = {"reasoning_content": _text(next(numbers))} if letter in THOUGHTFUL else {}
        if letter == "q":
            yield user(text)
        elif letter == "r":
            yield {"role": "tool", "content": text, "name": "qztool", "tool_call_id": "qzid00000"}
        elif letter in "at" or not shows_calls:
            yield assistant(text, **thought)
        else:
            calls = [call() for _ in range(2 if letter == "d" else 1)]
            yield assistant(text if letter in "yz" else "", tool_calls=calls, **thought)


def _tool_list(text: str) -> ToolList | None:
    for spelling in OF_OBJECTS:
        whole = ToolList(spelling)
        if whole.spell(LISTED) in text:
            return whole
    for bare, spelling in product((False, True), OF_OBJECTS):
        first, second = (spelling.spell(tool["function"] if bare else tool) for tool in LISTED)
        separator, found, _ = text.partition(first)[2].partition(second)
        if found:
            return ToolList(spelling, separator, bare)
    return None


def _learn(
    layout: Layout, spellings: dict[str, Spelling], text: str, messages: Sequence[Message], case: Case
) -> None:
    """Adds what this one rendering shows, unless the template rejected the chat or lost a value of it."""
    spelled: dict[str, Spelling] = {}
    if case.system and (spelling := next((each for each in OF_TEXTS if each.spell(RULES) in text), None)):
        text = text.replace(spelling.spell(RULES), mark(SYSTEM))
        spelled[SYSTEM] = spelling
    found: list[tuple[Slot, Slot, bool, str]] = []
    previous: Slot = "start"
    for slot, value, current in slots_of(messages, layout.shows_calls):
        if slot == "end":
            found.append((previous, slot, current, text))
            break
        candidates = OF_OBJECTS if slot == "arguments" else OF_TEXTS
        spelling = next((each for each in candidates if each.spell(value) in text), None)
        if not spelling:
            if slot in OPTIONAL:
                continue
            return
        lead, _, text = text.partition(spelling.spell(value))
        found.append((previous, slot, current, lead))
        previous = slot
        spelled[slot] = spelled.get(slot, spelling)
    for first, second, current, lead in found:
        layout.between.setdefault((first, second), {}).setdefault(case._replace(current=current), lead)
    for name, spelling in spelled.items():
        spellings.setdefault(name, spelling)


def _complete(between: Transitions, cases: Sequence[Case]) -> None:
    """Gives every message a text to stand behind, so that none is lost, whatever the template accepts."""
    for (first, second), texts in between.items():
        if second in OPTIONAL:  # Here a missing text means that the template leaves the slot out.
            continue
        known = dict(texts)
        for case in cases:
            nearest = min(known, key=lambda other: _distance(case, other))
            texts[case] = known[nearest]
            if first == "start" and case.system and not nearest.system:  # The source takes no system prompt.
                texts[case] += mark(SYSTEM) + "\n\n"
    for pair, other in STAND_INS.items():
        if pair not in between and other in between:
            between[pair] = between[other]
    for (first, last), stops in DETOURS.items():
        legs = list(zip((first, *stops), (*stops, last), strict=True))
        if (first, last) not in between and all(leg in between for leg in legs):
            between[first, last] = {case: "".join(between[leg][case] for leg in legs) for case in cases}


def _distance(case: Case, other: Case) -> list[bool]:
    return [mine != theirs for mine, theirs in zip(case, other, strict=True)]
