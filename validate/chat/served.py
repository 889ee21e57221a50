"""llama-server with a file's vocabulary and templates, as the checks of one stage share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...core.tokenizer import Ids
from ...formats.report import Check, not_run
from ...runtime.server import PROGRAM, Refusal, Server, ServerFailed, find_server, running_server
from ...text.chat.embedded import template_keys
from ...text.chat.render import Chat, Renderer
from ...text.chat.sandbox import TODAY
from ..subject import SharedWork, Subject
from .pair import ChatPair, compare_pair, load_pair
from .stub import CONTEXT, Stub

# The server reads the clock for these variables and for `strftime_now`, so both sides get one fixed day.
DATES = {"date_string": f"{TODAY:%d %b %Y}", "datetime": f"{TODAY:%b %d %Y}"}
FIXED_CLOCK = f"{{% macro strftime_now(layout) %}}{TODAY:%Y-%m-%d}{{% endmacro %}}\n"
GREEDY = {"temperature": 0, "cache_prompt": False}


@dataclass(frozen=True)
class Served:
    server: Server
    stub: Stub

    def prompt(self, chat: Chat) -> str | Refusal:
        reply = self.server.request("/apply-template", _request_body(chat))
        return reply if isinstance(reply, Refusal) else str(reply["prompt"])

    def message(self, chat: Chat, reply: Ids) -> Mapping[str, Any] | Refusal:
        """What a client gets from /v1/chat/completions, if the model writes this reply."""
        prompt = self.prompt(chat)
        if isinstance(prompt, Refusal):
            return prompt
        counted = self.server.request(
            "/tokenize", {"content": prompt, "add_special": True, "parse_special": True}
        )
        self.stub.script(len(counted["tokens"]), reply)
        body = _request_body(chat) | GREEDY | {"max_tokens": len(reply)}
        answer = self.server.request("/v1/chat/completions", body)
        if isinstance(answer, Refusal):
            return answer
        return dict(answer["choices"][0]["message"])

    def follows_scripts(self, reply: Ids) -> bool:
        """The control: with no template and no parser, the server must give just these ids."""
        self.stub.script(1, reply)
        body = {"prompt": reply[:1], "n_predict": len(reply), "return_tokens": True, **GREEDY}
        answer = self.server.request("/completion", body)
        return not isinstance(answer, Refusal) and answer["tokens"] == list(reply)


def with_fixed_clock(templates: Mapping[str, str]) -> dict[str, str]:
    return {name: FIXED_CLOCK * ("strftime_now" in text) + text for name, text in templates.items()}


def serve(subject: Subject, work: SharedWork) -> Served:
    """For `SharedWork.get`. A server that does not start is `ServerFailed`."""
    file = work.get(load_pair).file
    program = find_server()
    assert program
    templates = template_keys(with_fixed_clock(file.tokenizer.templates))
    stub = Stub.write(subject.resources.scratch / "stub.gguf", {**file.header.metadata, **templates})
    work.callback(stub.path.unlink)
    options = ("--threads", "1", "--ctx-size", str(CONTEXT))
    return Served(work.enter_context(running_server(program, stub.path, *options)), stub)


def compare_served(
    name: str, work: SharedWork, engine: Check | None, use: Callable[[ChatPair, Served, Renderer], Check]
) -> list[Check]:
    """Run one check that forces replies. `engine` is the result of `chat_server`.

    The renderer that `use` gets has the source's templates.
    """

    def compare(pair: ChatPair) -> Check:
        if not engine or not engine.figures.get("conversations"):
            return not_run(name, f"{PROGRAM} did not take the template.")
        served = work.get(serve)
        source = pair.source
        try:
            if not served.follows_scripts(source.encode_continuation(["one two"])[0]):
                return not_run(name, f"This {PROGRAM} cannot be made to write a given reply.")
            with Renderer(with_fixed_clock(source.templates), source.special_tokens) as renderer:
                return use(pair, served, renderer)
        except ServerFailed as failure:
            return Check(name=name, status="failed", summary=failure.cause, effect="chat")

    return compare_pair(name, work, compare, source_has_it=True)


def _request_body(chat: Chat) -> dict[str, Any]:
    return {
        "messages": chat.messages,
        "add_generation_prompt": chat.add_generation_prompt,
        "chat_template_kwargs": {**DATES, **chat.variables},
        **({"tools": chat.tools} if chat.tools else {}),
    }
