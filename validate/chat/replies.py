"""What a model writes when it calls a tool or thinks, by its own template, as the ids that it would draw."""

import json

from ...core.tokenizer import Ids, Tokenizer
from ...text.chat.conversations import THINKING_ON, TIDES, assistant, call, user
from ...text.chat.dialect import ANSWER, ARGUMENT, QUESTION, THOUGHT
from ...text.chat.markup import shared_length, tag_pair
from ...text.chat.reasoning import after_question
from ...text.chat.render import Chat, Message, Renderer
from ...text.chat.roles import Behaviour, Roles

TOOL_NAME = TIDES["function"]["name"]
# Some templates write a call's id alone, and their models name the tool in it.
CALL_IDS = ("k3Xq9mT2b", f"functions.{TOOL_NAME}:0")
ARGUMENTS = {"port": ARGUMENT, "days": 2}


def call_text(renderer: Renderer, behaviour: Behaviour) -> str | None:
    """None if the template neither writes a call, nor names a tag for one."""
    if behaviour.dialect.shows_calls:
        callings = (assistant(None, tool_calls=[call(1, ARGUMENTS) | {"id": each}]) for each in CALL_IDS)
        texts = [_after_prompt(renderer, behaviour, calling, tools=True) for calling in callings]
        return next((text for text in texts if text and TOOL_NAME in text), texts[0])
    told = behaviour.turn.told_tags
    tag = next((tag for tag in told if "call" in tag.lower()), None)
    if not tag:
        return None
    # The instruction is in prose. All that we know of ask for this object.
    body = json.dumps({"name": TOOL_NAME, "arguments": ARGUMENTS})
    closing = tag_pair(tag)[1]
    text = f"{tag}\n{body}\n{closing}" if closing in told else f"{tag}[{body}]"
    return _after_prompt(renderer, behaviour, assistant(text), tools=True)


def thinking_text(renderer: Renderer, behaviour: Behaviour) -> str | None:
    block = behaviour.reasoning
    assert block
    if block.closing in after_question(renderer, Chat([user(QUESTION)], variables=THINKING_ON)):
        return None  # The prompt has closed the block already.
    answer = ANSWER.join(block.around_answer)
    text = _after_prompt(renderer, behaviour, assistant(answer, reasoning_content=THOUGHT), tools=False)
    if text is None or THOUGHT in text:
        return text
    return f"{block.opening}{block.padding}{THOUGHT}{block.padding}{block.closing}{block.gap}{text}"


def reply_ids(tokenizer: Tokenizer, roles: Roles, text: str) -> Ids:
    """Up to the first token that stops generation."""
    [ids] = tokenizer.encode_continuation([text])
    stops = roles.stops.reasons
    end = next((place + 1 for place, token in enumerate(ids) if token in stops), None)
    return ids[:end] if end else [*ids, *list(stops)[:1]]


def _after_prompt(renderer: Renderer, behaviour: Behaviour, message: Message, *, tools: bool) -> str | None:
    """What the template writes for the message, beyond its own prompt for it."""
    offered = [TIDES] if tools else None
    block = behaviour.reasoning
    prompt = after_question(renderer, Chat([user(QUESTION)], offered, True, THINKING_ON))
    finished = Chat([user(QUESTION), message], offered, False, THINKING_ON)
    text = after_question(renderer, behaviour.dialect.adapt(finished))
    if not text:
        return None
    is_open = bool(block and block.is_open(prompt))
    after_header = text.removeprefix(behaviour.turn.header)
    lead = after_header.partition(TOOL_NAME if tools else ANSWER)[0]
    if block and THOUGHT not in text and block.closing in lead:  # An empty block, which no model writes.
        reply = after_header.partition(block.closing)[2].lstrip()
    elif text.startswith(prompt):
        reply = text.removeprefix(prompt)
    elif text != after_header:
        reply = after_header
    else:
        reply = text[shared_length(prompt, text) :]
    if block and is_open and THOUGHT not in reply:
        return f"{THOUGHT}{block.padding}{block.closing}{block.gap}{reply}"
    return reply.removeprefix(block.opening) if block and is_open else reply
