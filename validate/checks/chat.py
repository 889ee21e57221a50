"""The file's template and libllama give the ids that the source gives.

A model answers well only to prompts like those that it was trained on, and one token too many, such as a
second BOS, is enough to harm it. So each test conversation is rendered with both templates, and the file's
text is tokenized as llama-server would do it. If the two templates are not the same text, generated
conversations look for a branch in which they differ.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...core.errors import SourceError
from ...core.tokenizer import Ids
from ...formats.header import Header
from ...formats.mapped import model_kind, predicts_tokens
from ...formats.report import Check, Example
from ...runtime.vocab import Case
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.embedded import embedded_templates, stored_name
from ...text.chat.render import DEFAULT, TOOL_USE, Rejection, Renderer, Rendering
from ...text.chat.roles import overridden_chats
from ..chat.generated import explore_templates
from ..chat.pair import ChatPair, Finding, compare_pair, first_examples, status_of
from ..definition import CheckDefinition
from ..limits.chat import CHAT_BOS, CHAT_EOS, CHAT_OVERRIDE
from ..limits.definition import RuntimeLimit
from ..vocab.examples import fault_examples, ids_example

NAME = "chat"


@dataclass(frozen=True)
class Rendered:
    """One conversation. `source` differs from `bare` only where a class overrides the template."""

    name: str
    source: str
    bare: Rendering
    file: Rendering


@dataclass(frozen=True)
class Fault:
    """`split` is the text, where only its ids are wrong. No new header can fix a `lasting` fault."""

    cause: str
    split: Case | None = None
    lasting: bool = False


def check_chat(pair: ChatPair) -> Check | None:
    source, embedded = pair.source, pair.file.tokenizer.templates
    mismatch = _other_names({stored_name(name) for name in source.templates}, set(embedded))
    if mismatch:
        return _failed(mismatch)
    if not embedded:
        reason = "The source's class writes chats in code, and has no template that a file could hold."
        if source.overrides_chat:
            return Check(name=NAME, status="not_run", summary=reason)
        return None
    try:
        chats = list(_render(pair))
    except SourceError as error:
        return _failed(f"In the file: {error.cause}")
    chats = chats or _generated_chats(pair)
    if not chats:
        reason = next((r.reason for r in pair.roles.behaviour.renderings if isinstance(r, Rejection)), "")
        summary = f"The source's template rejects every conversation, so no chat can work. {reason}"
        return Check(name=NAME, status="failed", summary=summary.strip(), effect="chat")
    check = _compare(pair, chats)
    for name in _rewritten_templates(pair):
        check = _with_exploration(check, pair, name)
    return check


def _generated_chats(pair: ChatPair) -> list[Rendered]:
    """For a template that takes only conversations of its own form. The file's must write the same."""
    name = DEFAULT if DEFAULT in pair.source.templates else min(pair.source.templates)
    found = explore_templates(pair.source, pair.file.tokenizer, name, pair.seed)
    chats = [Rendered("a generated conversation", text, text, text) for text in found.samples]
    if found.difference and (text := found.difference["source"]):
        written = found.difference["file"] or Rejection("it gives no text")
        chats.append(Rendered("a generated conversation", text, text, written))
    return chats


def _rewritten_templates(pair: ChatPair) -> list[str]:
    """A file may set, before the source's text, the special tokens that llama.cpp does not supply."""
    written = embedded_templates(Header(pair.roles.tokens.metadata))
    return [
        name
        for name, text in pair.source.templates.items()
        if pair.file.tokenizer.templates[stored_name(name)] not in (text, written.get(stored_name(name)))
    ]


def _with_exploration(check: Check, pair: ChatPair, name: str) -> Check:
    which = "template" if name == DEFAULT else f"template {name}"
    summary = f"{check.summary} The file's {which} is not the source's."
    figures = {**check.figures, "same_template": False}
    if check.status == "failed":
        return check.model_copy(update={"summary": summary, "figures": figures})
    found = explore_templates(pair.source, pair.file.tokenizer, name, pair.seed)
    figures |= {"generated": found.rendered, "branches": found.branches, "untaken_branches": found.untaken}
    if not found.difference:
        summary += (
            f" The two write the same for {found.rendered:,} generated conversations, which take "
            f"{found.branches - found.untaken} of their {found.branches} branches."
        )
        return check.model_copy(update={"summary": summary, "figures": figures})
    ours, theirs = found.difference["source"], found.difference["file"]
    how = (
        "accepts what the source's refuses"
        if ours is None
        else "rejects it"
        if theirs is None
        else "writes other text"
    )
    cause = f"For a generated conversation it {how}."
    expected = pair.source.encode([ours or ""])[0]
    actual = pair.file.encode([theirs or ""], parse_special=True)[0]
    example = pair.example(expected, actual, f"{cause} {found.difference['conversation']:.2000}")
    return Check(
        name=NAME,
        status="failed",
        summary=f"The file's {which} is not the source's. {cause}",
        figures=figures,
        examples=(example,),
        limits=check.limits,
        effect="chat",
        repairable=True,
    )


def _compare(pair: ChatPair, chats: Sequence[Rendered]) -> Check:
    faults: list[tuple[Fault, Example]] = []
    limited: list[list[Finding]] = []
    for chat, expected in zip(chats, pair.source.encode([chat.source for chat in chats]), strict=True):
        actual = [] if isinstance(chat.file, Rejection) else pair.file.encode_chats([chat.file])[0]
        if actual == expected:
            continue
        verdict = _judge(pair, chat, actual)
        if isinstance(verdict, Fault):
            faults.append((verdict, pair.example(expected, actual, verdict.cause)))
        else:
            limited.append([(limit, pair.example(expected, actual)) for limit in verdict])
    splits = [fault.split for fault, _ in faults if fault.split]
    shrunk = fault_examples(pair.judge, splits, pair.judge.explain, ids_example)
    examples = first_examples([*(example for fault, example in faults if not fault.split), *shrunk])
    repairable = bool(faults) and not any(fault.lasting for fault, _ in faults)
    return Check(
        name=NAME,
        status=status_of(faults, limited),
        summary=_summary(len(chats), len(faults), len(limited), examples),
        figures={"conversations": len(chats), "limited": len(limited), "failed": len(faults)},
        examples=examples,
        limits=pair.limits([finding for findings in limited for finding in findings]),
        effect="chat" if faults else None,
        repairable=repairable and (not splits or pair.vocab_file.is_repairable()),
    )


def _failed(summary: str) -> Check:
    return Check(name=NAME, status="failed", summary=summary, effect="chat", repairable=True)


def _other_names(source: set[str], file: set[str]) -> str | None:
    lacking = sorted(source - file)
    if lacking:
        return f"The file lacks the source's chat template ({', '.join(lacking)})."
    added = sorted(file - source)
    if added:
        return f"The file has a chat template that the source lacks ({', '.join(added)})."
    return None


def _summary(count: int, failed: int, limited: int, examples: Sequence[Example]) -> str:
    if failed:
        return f"{failed} of {count} conversations get other ids than the source gives. {examples[0].cause}"
    if limited:
        return f"Of {count} conversations, {limited} get other ids than the source's, through limits alone."
    return f"All {count} conversations get the source's ids."


def _render(pair: ChatPair) -> Iterator[Rendered]:
    """Each conversation that the source accepts, then the same under each template that is picked by name."""
    source = pair.source
    file = pair.file.tokenizer
    chats = list(CONVERSATIONS.values())
    with Renderer(file.templates, file.special_tokens) as renderer:
        for name in file.templates:
            renderer.inputs(name)
        bare = pair.roles.behaviour.renderings
        yield from _accepted("", overridden_chats(source) or bare, bare, renderer.render(chats))
        for name, texts in _named_renderings(pair).items():
            yield from _accepted(
                f" (template {name})", texts, texts, renderer.render(chats, stored_name(name))
            )


def _named_renderings(pair: ChatPair) -> Mapping[str, list[Rendering]]:
    names = sorted(pair.source.templates.keys() - {DEFAULT, TOOL_USE})
    if not names:
        return {}
    with Renderer(pair.source.templates, pair.source.special_tokens) as renderer:
        return {name: renderer.render(list(CONVERSATIONS.values()), name) for name in names}


def _accepted(
    label: str, source: Sequence[Rendering | None], bare: Sequence[Rendering], file: Sequence[Rendering]
) -> Iterator[Rendered]:
    for name, text, *others in zip(CONVERSATIONS, source, bare, file, strict=True):
        if isinstance(text, str):
            yield Rendered(f'"{name}"{label}', text, *others)


def _judge(pair: ChatPair, chat: Rendered, actual: Ids) -> Fault | list[RuntimeLimit]:
    """For a chat whose ids differ: the fault, or the limits that lead from the source's ids to `actual`."""
    override = [CHAT_OVERRIDE] * (chat.source != chat.bare)
    if isinstance(chat.bare, Rejection):
        both_reject = isinstance(chat.file, Rejection)
        if both_reject:
            return override
        return Fault(f"The file's template accepts {chat.name}, and the source's does not.")
    if isinstance(chat.file, Rejection):
        return Fault(f"The file's template rejects {chat.name}: {chat.file.reason}")
    if [actual] == pair.source.encode([chat.bare]):
        return override
    if chat.file != chat.bare:
        return Fault(f"For {chat.name}, the file's template, with its BOS and EOS, writes other text.")
    framing = _judge_framing(pair, chat.bare, actual)
    if isinstance(framing, Fault):
        return framing
    case = Case(chat.bare)
    split = pair.judge.explain([case]).get(case)
    if split is not None and not (split and all(limit.allowed_in_chats for limit in split)):
        return Fault("The text is right, but llama.cpp splits it otherwise.", split=case)
    return [*override, *framing, *(split or ())]


def _judge_framing(pair: ChatPair, text: str, actual: Ids) -> Fault | list[RuntimeLimit]:
    """llama.cpp frames a chat as it frames any text. transformers leaves that to the template."""
    before, after = pair.file.framing
    [unframed] = pair.file.encode([text], parse_special=True)
    if actual == unframed:
        return []
    if pair.file.framing != pair.source.framing:
        return Fault("llama.cpp frames the chat otherwise: check add_bos_token, add_eos_token and their ids.")
    adds_bos = unframed[: len(before)] != [*before]
    adds_eos = bool(after) and unframed[-1:] != [*after]
    if adds_bos and before[0] in unframed:
        return Fault(
            "The chat gets a second BOS, as the template writes its own after other text.", lasting=True
        )
    if adds_eos and predicts_tokens(model_kind(pair.file.header)):
        advice = "For a chat model, set add_eos = false in the recipe's [tokenizer] table."
        return Fault(
            f"llama.cpp puts EOS after the prompt, as the source does after text. {advice}", lasting=True
        )
    if actual != [*before * adds_bos, *unframed, *after * adds_eos]:
        return Fault("The text after BOS is split otherwise once llama.cpp has taken BOS off.", lasting=True)
    return [CHAT_BOS] * adds_bos + [CHAT_EOS] * adds_eos


CHECK = CheckDefinition(
    name=NAME,
    stage="chat",
    order=1,
    revision=2,
    run=lambda subject, work: compare_pair(
        NAME, work, check_chat, source_has_it=subject.source.tokenizer.templates
    ),
)
