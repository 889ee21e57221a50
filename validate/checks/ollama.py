"""Ollama, with the release's Modelfile, writes the source's prompts and gives its ids.

Only what a Modelfile can mend blocks: the plain chats that the source's layout describes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.child import ChildFailed
from ...core.events import step
from ...formats.mapped import model_kind
from ...formats.output import Output
from ...formats.report import Check, Example, not_run, of_memory
from ...runtime.ollama import Ollama, running_ollama
from ...runtime.server import Refusal
from ...text.chat.conversations import CONVERSATIONS
from ...text.chat.render import Chat, reasoning_of
from ...text.samples import natural_texts
from ..chat.ollama_setup import OllamaSetup, ollama_setup
from ..definition import CheckDefinition
from ..subject import Subject

NAME = "ollama"
CONTEXT, SPARE_TOKENS = 2048, 16
SAMPLE_CHARACTERS = 200
NAMES_SHOWN = 4


@dataclass(frozen=True)
class Conversation:
    """`text` is the source's prompt. A Modelfile can give that of a `plain` one."""

    name: str
    request: Mapping[str, Any]
    text: str
    plain: bool


def ollama(subject: Subject) -> list[Check]:
    output = min(_generating(subject), key=lambda output: (len(output.paths), output.size))
    if len(output.paths) > 1:
        return [not_run(NAME, "Ollama cannot take split files.")]
    if output.size > subject.memory:
        return [not_run(NAME, "No file fits in the memory allowed.", shortage=of_memory(output.size))]
    setup, header = ollama_setup(subject), output.headers[0]
    modelfile = setup.settings.modelfile("") if subject.planned else subject.modelfile
    longest = header.get(f"{header.get('general.architecture')}.context_length")
    context = min(CONTEXT, longest) if isinstance(longest, int) else CONTEXT
    try:
        with (
            step("Asking Ollama"),
            running_ollama(
                output.paths[0], modelfile or "", subject.scratch, context=context, threads=subject.threads
            ) as running,
        ):
            if isinstance(refusal := running.ids("Hello"), Refusal):
                raise ChildFailed(f"Ollama {running.version} does not run {output.quant}: {refusal.message}")
            chats = list(_conversations(subject, setup, context))
            return [_judge(subject, running, chats, setup, has_modelfile=modelfile is not None)]
    except ChildFailed as failure:  # `loads` says whether the file is at fault.
        return [
            not_run(NAME, re.sub(r"(?<!\S)/\S*/", "", failure.cause.partition("\n")[0]).rstrip(".") + ".")
        ]


def _generating(subject: Subject) -> list[Output]:
    return [each for each in subject.outputs if not each.damage and model_kind(each.headers[0]) == "causal"]


def _conversations(subject: Subject, setup: OllamaSetup, context: int) -> Iterator[Conversation]:
    """Those that Ollama's API can carry, and that it need not cut short."""
    for (name, chat), text in zip(CONVERSATIONS.items(), subject.roles.behaviour.renderings, strict=False):
        in_parts = any(isinstance(message.get("content"), list) for message in chat.messages)
        if not isinstance(text, str) or in_parts or not chat.add_generation_prompt:
            continue
        if len(subject.encode(text)) + SPARE_TOKENS <= context:
            text = text.removeprefix(setup.added_bos)
            plain = setup.layout is not None and setup.layout.render(chat.messages) == text
            yield Conversation(name, _request(chat, plain), text, plain)


def _request(chat: Chat, plain: bool) -> dict[str, Any]:
    """Tools and switches that the source ignores are left out, since Ollama would refuse them."""
    if plain:
        return {"messages": [{"role": m["role"], "content": m["content"]} for m in chat.messages]}
    messages = [{**message, "thinking": reasoning_of(message)} for message in chat.messages]
    think = chat.variables.get("reasoning_effort", chat.variables.get("enable_thinking"))
    return {"messages": messages, "tools": chat.tools, "think": think}


def _judge(
    subject: Subject, running: Ollama, chats: Sequence[Conversation], setup: OllamaSetup, has_modelfile: bool
) -> Check:
    prompts = {chat.name: running.prompt(chat.request) for chat in chats}
    differing = [chat for chat in chats if str(prompts[chat.name]).removeprefix(setup.added_bos) != chat.text]
    differing.sort(key=lambda chat: not chat.plain)
    failed = has_modelfile and not running.has_renderer and any(chat.plain for chat in differing)
    samples = [text[:SAMPLE_CHARACTERS] for text in natural_texts().values()]
    samples += [chat.text for chat in chats[:1]]
    split_otherwise = [text for text in samples if not _has_same_ids(subject, running, text)]

    given = "with ggufpress's" if subject.planned else "with the" if has_modelfile else "without a"
    summary = f"Ollama {running.version}, {given} Modelfile, gives the source's "
    if chats:
        summary += f"prompt for {len(chats) - len(differing)} of {len(chats)} conversations, and its "
    summary += f"ids for {len(samples) - len(split_otherwise)} of {len(samples)} texts."
    if differing:
        names = ", ".join(f'"{chat.name}"' for chat in differing[:NAMES_SHOWN])
        more = f" and {len(differing) - NAMES_SHOWN} more" if len(differing) > NAMES_SHOWN else ""
        summary += f" It refuses or writes otherwise {names}{more}."
    figures: dict[str, Any] = {"version": running.version, "conversations": len(chats)}
    figures |= {
        "other_prompts": [chat.name for chat in differing],
        "texts": len(samples),
        "other_ids": len(split_otherwise),
    }
    if chats and isinstance(count := running.prompt_tokens(chats[0].request), int):
        [source_ids] = subject.tokenizer.encode([setup.added_bos + chats[0].text])
        figures |= {"prompt_tokens": count, "source_prompt_tokens": len(source_ids)}
    return Check(
        name=NAME,
        status="failed" if failed else "limited" if differing or split_otherwise else "passed",
        summary=summary,
        figures=figures,
        examples=tuple(_example(chat, prompts[chat.name]) for chat in differing[:1]),
        effect="chat" if failed else None,
    )


def _has_same_ids(subject: Subject, running: Ollama, text: str) -> bool:
    """The text's last tokens may join the answer."""
    [expected], found = subject.tokenizer.encode([text]), running.ids(text)
    return not isinstance(found, Refusal) and list(found[: len(expected[:-2])]) == list(expected[:-2])


def _example(chat: Conversation, prompt: str | Refusal) -> Example:
    did = f"refuses it: {prompt.message}" if isinstance(prompt, Refusal) else f"writes {prompt!r:.400}"
    return Example(
        text=chat.text[:400], cause=f'That is the source\'s prompt for "{chat.name}". Ollama {did}'
    )


CHECK = CheckDefinition(
    name=NAME,
    stage="generation",
    order=2,
    revision=1,
    run=ollama,
    applies=_generating,
    needs="ollama",
    if_missing="ollama is not on PATH.",
    in_each_runtime=False,
)
