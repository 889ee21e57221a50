"""When the model calls a tool or thinks, it writes no token that llama.cpp would keep from the client."""

from gguf.constants import TokenType

from ...core.child import ChildFailed
from ...core.events import step
from ...formats import vocab as keys
from ...formats.mapped import model_kind
from ...formats.report import Check, Example
from ...runtime.model import open_model
from ...text.chat.conversations import CONVERSATIONS, THINKING_OFF, THINKING_ON, TIDES, user
from ...text.chat.render import Chat, Renderer
from ...text.chat.stops import describe
from ..definition import CheckDefinition
from ..effects import is_untrained
from ..serving import context_of, largest_runnable
from ..subject import Subject

NAME = "printed_tokens"
BUDGET = 48
QUESTION = user("When is high water in Brest over the next two days?")


def printed_tokens(subject: Subject) -> list[Check]:
    if model_kind(subject.outputs[0].headers[0]) != "causal" or is_untrained(subject):
        return []
    output = largest_runnable(subject, NAME)
    if isinstance(output, Check):
        return [output]
    tokenizer, prompts = subject.tokenizer, _prompts(subject)
    context = context_of(output, max(map(len, prompts), default=0) + BUDGET)
    try:
        with (
            step("Having the model call a tool, or think"),
            open_model(output.paths, threads=subject.threads, exact=False, context=context) as model,
        ):
            replies = [model.generate(ids, BUDGET) for ids in prompts]
    except ChildFailed as failure:
        return [Check(name=NAME, status="failed", summary=failure.cause, effect="chat")]

    types = output.headers[0].get(keys.TYPES)
    # A client needs none of the tokens that frame every turn.
    plain = dict(zip(CONVERSATIONS, subject.roles.behaviour.renderings, strict=False))["two turns"]
    framing = tokenizer.encode([plain])[0] if isinstance(plain, str) else []
    for reply in replies:
        written = dict.fromkeys(reply.ids[:-1] if reply.stopped else reply.ids)
        if hidden := [
            token for token in written if types[token] == TokenType.CONTROL and token not in framing
        ]:
            summary = (
                f"The model writes {describe(tokenizer, hidden)}, which llama.cpp does not print. "
                "List that in the recipe's chat.tool_tags."
            )
            example = Example(text=reply.text[:400], cause="The model wrote this.")
            return [Check(name=NAME, status="failed", summary=summary, examples=(example,), effect="chat")]
    count = sum(len(reply.ids) for reply in replies)
    summary = (
        f"Offered a tool or told to think, the model wrote {count} tokens, and llama.cpp hides none of them."
    )
    return [Check(name=NAME, status="passed", summary=summary, figures={"tokens": count})]


def _prompts(subject: Subject) -> list[list[int]]:
    behaviour, chats = subject.roles.behaviour, []
    if behaviour.dialect.shows_tools:
        chats.append(Chat([QUESTION], [TIDES], variables=THINKING_OFF))
    if behaviour.switch or behaviour.reasoning:
        chats.append(Chat([QUESTION], variables=THINKING_ON))
    with Renderer(subject.tokenizer.templates, subject.tokenizer.special_tokens) as renderer:
        return subject.tokenizer.encode([text for chat in chats if (text := renderer.text(chat))])


def _has_tools_or_thinking(subject: Subject) -> bool:
    if not subject.outputs or not subject.tokenizer.templates:
        return False
    behaviour = subject.roles.behaviour
    return bool(behaviour.dialect.shows_tools or behaviour.switch or behaviour.reasoning)


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=2,
    revision=1,
    run=printed_tokens,
    applies=_has_tools_or_thinking,
    in_each_runtime=False,
)
