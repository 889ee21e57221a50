"""Whether Ollama, with a Modelfile, finds the call or the reasoning in what a model writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.tokenizer import Ids
from ...formats.header import Metadata
from ...runtime.ollama import Ollama, running_ollama
from ...runtime.server import Refusal
from ...text.chat.conversations import TIDES, user
from ...text.chat.dialect import ANSWER, QUESTION, THOUGHT
from ...text.chat.render import Renderer
from ..chat.replies import ARGUMENTS, TOOL_NAME, call_text, reply_ids, thinking_text
from ..chat.stub import CONTEXT, Stub
from ..subject import SharedWork, Source
from .settings import OllamaSetup


def unparsed_replies(
    source: Source, scratch: Path, work: SharedWork, metadata: Metadata, setup: OllamaSetup
) -> list[str]:
    """A sentence for each kind of reply that the Modelfile offers, and that does not come back so."""
    tokenizer, behaviour, faults = source.tokenizer, source.roles.behaviour, []
    assert setup.settings
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        calling = call_text(renderer, behaviour) if setup.offer.tools else None
        thinking = thinking_text(renderer, behaviour) if setup.offer.thinking else None
    if not calling and not thinking:
        return []
    stub = Stub.write(scratch / "ollama-stub.gguf", metadata)
    work.callback(stub.path.unlink)
    modelfile = setup.settings.modelfile()
    asking = {"messages": [user(QUESTION)]}
    with running_ollama([stub.path], modelfile, scratch, context=CONTEXT, threads=1) as ollama:
        if calling:
            message = _forced(
                ollama, stub, asking | {"tools": [TIDES]}, reply_ids(tokenizer, source.roles, calling)
            )
            calls = [
                (each["function"]["name"], each["function"]["arguments"])
                for each in message.get("tool_calls", ())
            ]
            if calls != [(TOOL_NAME, ARGUMENTS)]:
                faults.append("A call does not come back in tool_calls.")
        if thinking:
            message = _forced(ollama, stub, asking, reply_ids(tokenizer, source.roles, thinking))
            if message.get("thinking", "").strip() != THOUGHT or ANSWER not in message.get("content", ""):
                faults.append("Reasoning does not come back apart from the answer.")
    return faults


def _forced(ollama: Ollama, stub: Stub, request: Mapping[str, Any], reply: Ids) -> Mapping[str, Any]:
    count = ollama.prompt_tokens(request)
    if isinstance(count, Refusal):
        return {}
    stub.script(count, reply)
    message = ollama.message(request, len(reply))
    return {} if isinstance(message, Refusal) else message
