"""SmolLM2 with its weights: it stops, and `count` agrees with llama-server."""

import io
import json
from dataclasses import replace

import pytest

from ggufpress.formats.header import encode_header
from ggufpress.formats.output import Output
from ggufpress.pipeline import count
from ggufpress.pipeline.commands.build import convert
from ggufpress.runtime.server import running_server
from ggufpress.text.chat.conversations import CONVERSATIONS
from ggufpress.text.chat.reasoning import Reasoning
from ggufpress.validate.checks import chat_stops
from support.chats import source_of
from support.gate import subject_of
from support.parts import SMOLLM2, hub_folder, program


@pytest.fixture(scope="module")
def smollm2():
    return source_of(hub_folder(SMOLLM2))


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    convert(hub_folder(SMOLLM2), quants=["BF16"], out=folder)
    return Output("BF16", tuple(folder.glob("*.gguf")))


@pytest.fixture(scope="module")
def never_ends(output, tmp_path_factory):
    """As when training masked EOS: the file gets a head of its own, whose row for EOS is zero."""
    [header] = output.headers
    embedding = next(tensor for tensor in header.tensors if tensor.name == "token_embd.weight")
    data = output.paths[0].read_bytes()[header.data_start :].ljust(header.data_size, b"\0")
    head, row = bytearray(data[embedding.offset :][: embedding.size]), embedding.size // embedding.shape[0]
    head[2 * row : 3 * row] = bytes(row)
    tensors = (*header.tensors, replace(embedding, name="output.weight", offset=len(data)))
    path = tmp_path_factory.mktemp("never") / "never.gguf"
    path.write_bytes(encode_header(replace(header, tensors=tensors)) + data + head)
    return Output("BF16", (path,))


def test_a_trained_model_stops(output, smollm2):
    check = chat_stops.chat_with(
        output, subject_of(smollm2.tokenizer, None, roles=smollm2.roles).source, 1, True
    )
    assert check.status == "passed"
    assert "<|im_end|> (2)" in check.summary


def test_not_stopping_fails_only_a_trained_model_outside_a_thought(never_ends, smollm2, monkeypatch):
    monkeypatch.setattr(chat_stops, "BUDGET", 12)
    monkeypatch.setattr(chat_stops, "QUESTIONS", chat_stops.QUESTIONS[:1])

    def check(trained, roles=smollm2.roles):
        return chat_stops.chat_with(
            never_ends, subject_of(smollm2.tokenizer, None, roles=roles).source, 1, trained
        )

    failed = check(True)
    assert (failed.status, failed.repairable) == ("failed", False)
    assert "Paris" in failed.examples[0].text
    assert check(False).status == "not_run"
    thinking = replace(smollm2.roles.behaviour, reasoning=Reasoning("Paris", "</never>"))
    assert check(True, replace(smollm2.roles, behaviour=thinking)).summary.startswith("Inconclusive")


def test_count_equals_the_usage_that_llama_server_reports(output):
    names = ["one question", "system prompt", "four turns", "code", "other scripts", "text parts"]
    rows = [{"messages": CONVERSATIONS[name].messages} for name in [*names, "tool call with null content"]]
    with running_server(program("llama-server"), output.paths[0], "--threads", "1") as server:
        replies = [server.request("/v1/chat/completions", row | {"max_tokens": 1}) for row in rows]
    reported = [reply["usage"]["prompt_tokens"] for reply in replies]
    for source in (hub_folder(SMOLLM2), output.paths[0]):
        assert [row.prompt_tokens for row in count(source, io.StringIO(json.dumps(rows))).rows] == reported
