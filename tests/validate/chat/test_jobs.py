"""Tools and thinking in the real llama-server and Ollama, on real templates, with forced replies."""

import re

import pytest
from gguf.constants import TokenType

from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import string
from ggufpress.formats.output import Output
from ggufpress.formats.vocab import TEMPLATE, TYPES
from ggufpress.validate.chat.stub import Stub
from support.chats import PLAIN, SPECIAL, File, source_of, upstream_template, write_source
from support.gate import checks_of, run_check, subject_of
from support.parts import hub_folder, program

MARKERS = re.compile(r"<\|[^\s<>'\"]{1,40}\|>|\[/?[A-Z_]{2,40}\]|<(?:start|end)_of_turn>")
GRANITE, SMOLLM3 = "ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"
OLMO, SMOLVLM = "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


def file_with(template, folder):
    special = [token for token in dict.fromkeys(MARKERS.findall(template)) if token not in SPECIAL]
    return File.of(source_of(write_source(folder, template, special=special)), folder)


def in_ollama(file):
    """The check, with a model of the file's vocabulary."""
    program("ollama")
    stub = Stub.write(file.folder / "model.gguf", file.metadata)
    fields = {"roles": file.source.roles, "files": FolderFiles(file.folder), "planned": True}
    subject = subject_of(file.source.tokenizer, file.folder, **fields)
    [check] = run_check("ollama", subject.with_outputs([Output("F32", (stub.path,))]))
    return check


@pytest.mark.parametrize(
    ("name", "tools", "thinking", "tools_in_ollama"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", True, False, True),
        ("Qwen-Qwen3-0.6B", True, True, True),
        ("meta-llama-Llama-3.2-3B-Instruct", True, False, True),
        ("mistralai-Ministral-3-14B-Reasoning-2512", True, True, True),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", True, True, False),
        ("thinkingmachines-Inkling", True, True, False),
        ("moonshotai-Kimi-K2", True, False, False),
        ("google-gemma-2-2b-it", False, False, False),
    ],
)
def test_what_a_template_offers_works_in_both_servers(name, tools, thinking, tools_in_ollama, tmp_path):
    program("llama-server")
    file = file_with(upstream_template(name), tmp_path)
    passed = {name for name, check in file.checks().items() if check.status == "passed"}
    assert ("tool_calls" in passed, "thinking" in passed) == (tools, thinking)
    assert file.checks()["chat_server"].status != "failed"
    check = in_ollama(file)
    assert check.status == "passed", (check.summary, check.examples)
    assert (check.figures["tools"], check.figures["thinking"]) == (tools_in_ollama, thinking)


@pytest.mark.long
@pytest.mark.parametrize(
    ("repo", "switch", "has_tools"),
    [
        (GRANITE, "thinking", True),
        (SMOLLM3, "enable_thinking", True),
        (OLMO, None, False),
        (SMOLVLM, None, False),
    ],
)
def test_the_vocabularies_and_templates_of_the_real_models(repo, switch, has_tools, tmp_path):
    program("llama-server")
    file = File.of(source_of(hub_folder(repo, weights=False)), tmp_path)
    subject = subject_of(file.source.tokenizer, tmp_path, roles=file.source.roles, path=file.write())
    checks = checks_of(subject, "vocabulary", "chat")
    assert {check.status for check in checks.values()} <= {"passed", "limited"}
    if switch:
        assert (checks["thinking"].figures["switch"], checks["thinking"].figures["apart"]) == (switch, True)
    if has_tools:  # Both templates drop the model's calls from the history.
        assert [limit.name for limit in checks["tool_calls"].limits] == ["tools_in_template"]
    check = in_ollama(file)
    assert (check.status, check.figures["tools"]) == ("passed", has_tools), (check.summary, check.examples)


def test_a_token_that_a_template_only_tells_the_model_to_write_is_printed(tmp_path):
    file = file_with(upstream_template("ibm-granite-granite-3.3-2B-Instruct"), tmp_path)
    assert file.metadata[TYPES].data[file.source.ids("<|tool_call|>")[0]] == TokenType.USER_DEFINED
    assert file.retyped("<|tool_call|>", TokenType.CONTROL).checks()["reasoning_tags"].status == "failed"
    [limit] = file.checks()["tool_calls"].limits
    assert "earlier calls" in limit.description and limit.ordinary and not limit.material


def test_a_call_that_the_server_does_not_parse_fails(tmp_path):
    program("llama-server")
    check = file_with(upstream_template("CohereForAI-c4ai-command-r-plus-tool_use"), tmp_path).checks()[
        "tool_calls"
    ]
    assert check.status == "failed" and "--waive tools_in_server:REASON" in check.summary


def test_a_switch_that_the_files_template_lost_fails(tmp_path):
    program("llama-server")
    template = upstream_template("Qwen-Qwen3-0.6B")
    file = file_with(template, tmp_path).changed(
        {TEMPLATE: string(template.replace("enable_thinking", "other"))}
    )
    assert file.checks()["thinking"].status == "failed"


def test_a_hidden_token_that_the_model_writes_fails(tmp_path):
    template = "{{ tools | tojson if tools }}" + PLAIN
    file = File.of(source_of(write_source(tmp_path, template, special=["<|call|it|>"])), tmp_path)
    stub = Stub.write(tmp_path / "model.gguf", file.metadata)
    subject = subject_of(file.source.tokenizer, tmp_path, roles=file.source.roles)
    subject = subject.with_built(outputs=[Output("F32", (stub.path,))])
    for token, status in (("a", "passed"), ("<|call|it|>", "failed")):
        stub.script(1, file.source.ids(token) * 2000)
        [check] = run_check("printed_tokens", subject)
        assert check.status == status
    assert "<|call|it|>" in check.summary
