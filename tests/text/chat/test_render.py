from types import SimpleNamespace

import pytest

from ggufpress.core.errors import SourceError
from ggufpress.text.chat.conversations import CONVERSATIONS, TIDES, user
from ggufpress.text.chat.render import Chat, Rejection, Renderer
from ggufpress.text.chat.sandbox import TODAY
from support.chats import PLAIN, THINKER, upstream_template, write_source
from support.parts import llama_cpp_tree

HELLO = Chat([user("Hello")])
ODD = (
    "{% for m in messages %}\n  {% if loop.index > 3 %}{% break %}{% endif %}\n"
    "{% generation %}{% set seen = m.content %}{{ m.items() | list | tojson(indent=1) }}{% endgeneration %}\n"
    "{{ seen }}{{ m.nothing is defined }}{{ documents }}{{ dict(a=1) }}{{ eos_token }}\n{% endfor %}\n"
)


def test_every_template_renders_as_in_transformers(tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast
    from transformers.utils import chat_template_utils

    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TODAY))
    real = PreTrainedTokenizerFast.from_pretrained(write_source(tmp_path))
    paths = sorted((llama_cpp_tree() / "models" / "templates").glob("*.jinja"))
    templates = {"plain": PLAIN, "thinker": THINKER, "odd": ODD}
    templates |= {path.stem: upstream_template(path.stem) for path in paths}

    def expected(template, chat):
        try:
            return real.apply_chat_template(**chat.arguments(), chat_template=template, tokenize=False)
        except Exception:
            return None

    accepted = 0
    with Renderer(templates, real.special_tokens_map) as renderer:
        for name, template in templates.items():
            ours = renderer.render(list(CONVERSATIONS.values()), name)
            theirs = [expected(template, chat) for chat in CONVERSATIONS.values()]
            assert [text if isinstance(text, str) else None for text in ours] == theirs, name
            accepted += len(theirs) - theirs.count(None)
    assert accepted > 2000


def test_tools_pick_the_tool_use_template():
    with Renderer({"default": "plain", "tool_use": "tools"}, {}) as renderer:
        assert renderer.render([HELLO, Chat(HELLO.messages, [TIDES])]) == ["plain", "tools"]
    with Renderer({"tool_use": "tools"}, {}) as renderer:
        results = renderer.render([HELLO, Chat(HELLO.messages, [TIDES])])
    assert results == [Rejection("no template is named default"), "tools"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 2 s"),
        ("{{ 7 ** (10 ** 9) }}", "more than 2 s to compile"),
        ("{{ messages[0].content * 10**9 }}", "MiB of memory"),
        ("{{ messages[0].content * 10**6 }}", "wrote 5,000,000 characters"),
        ("{{ messages.__class__.__mro__ }}", "Python's __class__"),
        ("{{ messages[0].__class__ }}", "Python's __class__"),
        ("x" * 2_000_000, "more than 1,048,576 characters"),
    ],
    ids=["time", "folded constant", "memory", "output", "list class", "dict class", "size"],
)
def test_a_template_past_a_limit_is_refused(template, cause):
    with Renderer({"default": template}, {}) as renderer, pytest.raises(SourceError, match=cause):
        renderer.render([HELLO] * 100)


def test_a_template_can_neither_read_files_nor_change_its_input():
    templates = {
        "include": "{% include 'pyproject.toml' %}",
        "append": "{{ messages.append(1) }}",
        "special method": "{% set ns = namespace(__html__=dict) %}",
        "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    }
    with Renderer(templates, {}) as renderer:
        assert all(isinstance(renderer.render([HELLO], name)[0], Rejection) for name in templates)


def test_a_long_template_gets_time_to_compile():
    template = "{% if messages[0].role == 'user' %}{{ messages[0].content[0] }}{% endif %}" * 4000
    with Renderer({"default": template}, {}) as renderer:
        assert renderer.inputs("default") == {"messages"}
        assert renderer.text(HELLO) == "H" * 4000


def test_a_long_chat_may_give_long_output():
    with Renderer({"default": PLAIN}, {}) as renderer:
        assert len(renderer.text(Chat([user("x" * 3_000_000)]))) > 3_000_000
