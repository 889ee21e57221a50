import pytest

from ggufpress.formats.header import string
from ggufpress.formats.vocab import TEMPLATE
from ggufpress.validate.chat import stub
from support.chats import OPENER, PLAIN, TAGS, THINKER, File, source_of, upstream_template, write_source
from support.parts import program

HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")


@pytest.fixture(autouse=True)
def _server():
    program("llama-server")


def file_of(folder, *args, **settings):
    return File.of(source_of(write_source(folder, *args, **settings)), folder)


def test_only_known_rewriting_differs(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "chatml")
    monkeypatch.setenv("http_proxy", "not a proxy")
    template = "{{ bos_token }}{{ pad_token }}{{ 'Think.' if enable_thinking }}" + THINKER
    check = file_of(tmp_path, template, plain=TAGS, add_bos_token=True, pad_token="<use>").checks()[
        "chat_server"
    ]
    assert {limit.name for limit in check.limits} == {"server_tools", "server_defaults"}
    assert check.status == "limited"
    assert check.figures["server"] != "unknown"
    assert not list(tmp_path.glob("stub*"))


def test_a_template_that_prints_the_date(tmp_path):
    checks = file_of(tmp_path, upstream_template("openai-gpt-oss-120b"), special=HARMONY).checks()
    assert [checks[name].status for name in ("chat", "stop_tokens", "reasoning_tags")] == ["passed"] * 3
    assert checks["chat_server"].status == "limited"


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("m.content | string | center(40)", "center"),
        ("(m.content | string) if m.role is in ['user'] else 1 / 3", ""),
    ],
    ids=["a filter that the engine lacks", "a number printed otherwise"],
)
def test_a_template_that_works_only_in_transformers_fails(tmp_path, expression, cause):
    checks = file_of(tmp_path, PLAIN.replace("m.content", expression)).checks()
    assert (checks["chat"].status, checks["chat_server"].status) == ("passed", "failed")
    assert not checks["chat_server"].repairable
    assert cause in checks["chat_server"].summary


def test_a_stale_template_and_a_file_that_the_server_cannot_load(tmp_path, monkeypatch):
    file = file_of(tmp_path)
    check = file.changed({TEMPLATE: string(OPENER)}).checks()["chat_server"]
    assert (check.status, check.repairable) == ("failed", True)

    monkeypatch.setitem(stub.SETTINGS, "general.architecture", string("from-the-future"))
    check = file.checks()["chat_server"]
    assert check.status == "not_run"
    assert "from-the-future" in check.summary
    assert str(tmp_path) not in check.summary
