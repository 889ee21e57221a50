"""When the model calls a tool or thinks, it writes no token that llama.cpp would keep from the client.

llama.cpp never prints a CONTROL token. The tags that must be printed are found from the template, but a model
may have learnt to write one that its template never shows. So the model itself is offered a tool and told to
think, and what it writes is looked at.
"""

from collections.abc import Sequence

from gguf.constants import TokenType

from ...core.child import ChildFailed
from ...core.events import step
from ...formats import vocab as keys
from ...formats.mapped import model_kind
from ...formats.output import Output
from ...formats.report import Check, Example
from ...runtime.model import open_model
from ...text.chat.conversations import CONVERSATIONS, THINKING_OFF, THINKING_ON, TIDES, user
from ...text.chat.render import Chat, Renderer
from ...text.chat.stops import describe
from ..definition import CheckDefinition
from ..effects import is_untrained
from ..serving import context_of, largest_runnable
from ..subject import Resources, Results, Source

NAME = "printed_tokens"
BUDGET = 48
QUESTION = user("When is high water in Brest over the next two days?")


def printed_tokens(
    source: Source, outputs: Sequence[Output], resources: Resources, results: Results
) -> list[Check]:
    if model_kind(outputs[0].headers[0]) != "causal" or is_untrained(source.model, results):
        return []
    output = largest_runnable(outputs, resources.memory, results, NAME)
    if isinstance(output, Check):
        return [output]
    tokenizer = source.tokenizer
    prompts = _prompts(source)
    context = context_of(output, max(map(len, prompts), default=0) + BUDGET)
    try:
        with (
            step("Having the model call a tool, or think"),
            open_model(output.paths, threads=resources.threads, exact=False, context=context) as model,
        ):
            replies = [model.generate(ids, BUDGET) for ids in prompts]
    except ChildFailed as failure:
        return [Check(name=NAME, status="failed", summary=failure.cause, effect="chat")]

    types = output.headers[0].get(keys.TYPES)
    # A client needs none of the tokens that frame every turn.
    plain = dict(zip(CONVERSATIONS, source.roles.behaviour.renderings, strict=False))["two turns"]
    framing = tokenizer.encode([plain])[0] if isinstance(plain, str) else []
    for reply in replies:
        written = dict.fromkeys(reply.ids[:-1] if reply.stopped else reply.ids)
        hidden = [token for token in written if types[token] == TokenType.CONTROL and token not in framing]
        if hidden:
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


def _prompts(source: Source) -> list[list[int]]:
    behaviour, chats = source.roles.behaviour, []
    if behaviour.dialect.shows_tools:
        chats.append(Chat([QUESTION], [TIDES], variables=THINKING_OFF))
    if behaviour.switch or behaviour.reasoning:
        chats.append(Chat([QUESTION], variables=THINKING_ON))
    with Renderer(source.tokenizer.templates, source.tokenizer.special_tokens) as renderer:
        texts = [renderer.text(chat) for chat in chats]
    return source.tokenizer.encode(list(filter(None, texts)))


def _has_tools_or_thinking(source: Source, outputs: Sequence[Output]) -> bool:
    if not outputs or not source.tokenizer.templates:
        return False
    behaviour = source.roles.behaviour
    return bool(behaviour.dialect.shows_tools or behaviour.switch or behaviour.reasoning)


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=2,
    revision=1,
    run=lambda subject, _: printed_tokens(
        subject.source, subject.built.outputs, subject.resources, subject.results
    ),
    applies=lambda subject: _has_tools_or_thinking(subject.source, subject.built.outputs),
    in_each_runtime=False,
)
