import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufpress.core.child import ChildFailed
from ggufpress.core.errors import UsageError
from ggufpress.text.chat.conversations import TIDES, assistant, call, parts, result, user
from ggufpress.text.count import batch
from ggufpress.text.rows import lines
from ggufpress.text.rows.lines import RowError, split_rows
from ggufpress.text.rows.request import read_request
from support.chats import (
    PLAIN,
    TAGS,
    THINKER,
    opened,
    source_of,
    write_infill_source,
    write_overriding_source,
    write_source,
)
from support.parts import SMOLLM2, hub_folder

ASK = [user("Why?")]
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(["assistant", "text", "{}"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments"]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=12,
)
ROW_KEYS = ["token_ids", "messages", "prompt", "prefix", "tools", "chat_template_kwargs", "completion"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return source_of(write_source(tmp_path_factory.mktemp("thinker"), THINKER, plain=TAGS))


def text_of(source, row):
    [counted] = source.count(row, ids=True)
    return source.tokenizer.decode([counted["prompt_ids"]])[0]


def test_chats_get_the_ids_of_transformers():
    from transformers import PreTrainedTokenizerFast

    folder = hub_folder(SMOLLM2, weights=False)
    real = PreTrainedTokenizerFast.from_pretrained(folder)
    chats = [[user(f"Is {n} prime?"), assistant("No. 满潮"), user(" Sure?\n" * (n % 3))] for n in range(2100)]
    rows = source_of(folder).count(*({"messages": chat} for chat in chats), ids=True, threads=2)
    assert [row["prompt_ids"] for row in rows] == real.apply_chat_template(chats, add_generation_prompt=True)[
        "input_ids"
    ]
    assert [row["line"] for row in rows] == list(range(1, 2101))


def test_the_document(thinker):
    text = '{"prompt": "abc", "completion": "de"}\n\n[1]\n{"token_ids": [1]}\n'
    counts = thinker.counts(text, max_tokens=4)
    document = counts.model_dump(mode="json")
    none = {"completion_tokens_details": {"reasoning_tokens": 0}}
    assert document["rows"] == [
        {"line": 1, "prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5, **none},
        {"line": 3, "error": 'line 3: the row is not a JSON object, such as {"prompt": "Hello"}'},
        {"line": 4, "prompt_tokens": 1, "completion_tokens": 0, "total_tokens": 1, **none},
    ]
    assert [document["summary"][key] for key in ("rows", "errors", "over_max_tokens")] == [3, 1, [1]]
    assert ([row.line for row in counts.errors], [row.line for row in counts.over_max]) == ([3], [1])
    assert not thinker.counts(text, max_tokens=5).over_max


def test_the_summary(thinker):
    text = "\n".join(json.dumps({"token_ids": [0] * n}) for n in range(200, 0, -1))
    spread = thinker.counts(text).summary.prompt_tokens.model_dump()
    assert spread == {"min": 1, "mean": 100.5, "p50": 100, "p90": 180, "p99": 198, "max": 200, "sum": 20100}


def test_the_first_prompt_that_is_not_empty_wins(thinker):
    rows = thinker.count(
        {"token_ids": [1, 2], "messages": ASK, "prompt": "abc"},
        {"token_ids": [], "messages": ASK, "prompt": "abc"},
        {"token_ids": None, "messages": [], "prompt": "abc", "prefix": ""},
        {"prompt": "abc", "completion_ids": [1], "completion": "de"},
    )
    assert [row["total_tokens"] for row in rows] == [2, 23, 3, 4]
    assert rows[0]["warnings"] == ["token_ids was counted, and not messages or prompt"]
    assert ["warnings" in row for row in rows] == [True, True, False, True]


def test_arguments_as_text_and_null_content_count_as_their_plain_forms(thinker):
    forms = [("", {"port": "Cádiz"}), (None, '{"port":"C\\u00e1diz"}')]
    chats = [
        [*ASK, assistant(content, tool_calls=[call(1, arguments)]), result(1, "6")]
        for content, arguments in forms
    ]
    texts = [text_of(thinker, {"messages": chat, "tools": [TIDES]}) for chat in chats]
    assert texts[0] == texts[1]
    assert '<use>tide_table {"port": "Cádiz"}</use>' in texts[0]


def test_a_template_that_wants_null_content_and_arguments_as_text(tmp_path):
    calls = "{{ 'CALL ' + m.tool_calls[0].function.arguments if m.content is none else '' + m.content }}"
    source = source_of(write_source(tmp_path, PLAIN.replace("{{ m.content }}", calls)))
    row = {"messages": [*ASK, assistant("", tool_calls=[call(1, '{"n":1}')]), *ASK]}
    assert 'CALL {"n": 1}' in text_of(source, row)


def test_text_parts_count_and_others_are_flagged(thinker, tmp_path):
    row = {"messages": [user([*parts("a", "b"), {"type": "image_url", "image_url": {"url": "x"}}])]}
    assert "user\na\nb<|over|>" in text_of(thinker, row)
    assert thinker.count(row)[0]["warnings"] == ["messages[0] has parts that were not counted: image_url"]
    reads_parts = "m.content if m.content is string else m.content | join('+', 'text')"
    assert "user\na+b<" in text_of(
        source_of(write_source(tmp_path, PLAIN.replace("m.content", reads_parts))), row
    )


def test_what_a_template_leaves_out_is_not_counted_in_silence(tmp_path):
    calling = assistant(None, tool_calls=[call(1, {})])
    rows = source_of(write_source(tmp_path)).count(
        {"messages": [*ASK, calling, *ASK], "tools": [TIDES]}, {"messages": ASK, "completion": calling}
    )
    assert len(rows[0]["warnings"]) == 2
    assert "no template that writes them" in rows[1]["error"]


def test_a_role_that_the_template_skips_is_flagged(tmp_path):
    source = source_of(
        write_source(tmp_path, PLAIN.replace("in messages", "in messages if m.role in ['user', 'system']"))
    )
    rows = source.count(
        *({"messages": [{"role": role, "content": "a"}]} for role in ("system", "User", "tool"))
    )
    assert [row.get("warnings") for row in rows] == [
        None,
        ["the template leaves the role 'User' out of the prompt"],
        ["the template leaves the role 'tool' out of the prompt"],
    ]


def test_a_row_on_which_the_tokenizer_fails_spoils_no_other(thinker):
    def encode(texts):
        if any("boom" in text for text in texts):
            raise ChildFailed("It crashed.")
        return thinker.tokenizer.encode(texts)

    rows = thinker.count(
        *({"messages": [user(text)]} for text in ("a", "b", "boom", "c", "d")), encode_chats=encode
    )
    assert [row.get("error") for row in rows] == [None, None, "line 3: It crashed.", None, None]


def test_a_prompt_gets_bos_and_a_space_but_a_completion_neither(tmp_path):
    source = source_of(write_infill_source(tmp_path))
    rows = source.count(
        {"prompt": "x", "completion": "="},
        {"prefix": "x =", "suffix": "  y", "completion": "<"},
        {"prefix": "x", "completion_ids": source.ids("y", "▁<EOT>")},
        {"messages": ASK},
        ids=True,
    )
    assert rows[0]["prompt_ids"] == source.ids("<s>", "▁x")
    assert rows[1]["prompt_ids"] == source.ids("<s>", "▁<PRE>", "▁x", "▁=", "▁<SUF>", "▁", "▁y", "▁<MID>")
    assert [row["completion_tokens"] for row in rows[:3]] == [1, 1, 1]
    assert "no chat template" in rows[3]["error"]


def test_the_class_that_overrides_the_template_is_used(tmp_path):
    with opened(write_overriding_source(tmp_path)) as source:
        assert text_of(source, {"messages": ASK}).startswith("Preamble.<|turn|>user")


def test_each_bad_row_gets_its_cause_and_the_rest_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "MAX_TEXT_CHARACTERS", 100)
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 9000)
    strict = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + PLAIN
    bad = {
        '{"prompt": "a"': "not valid JSON",
        '{"mesages": []}': "Did you mean messages",
        '{"prompt": ""}': "no prompt",
        '{"prompt": 5}': "prompt is not text",
        '{"prompt": "\\ud83d"}': "half a surrogate pair",
        '{"token_ids": [true]}': "not a list of whole numbers",
        '{"token_ids": [-1]}': "holds -1",
        '{"prompt": "a", "completion_ids": [9999]}': "completion_ids holds 9999",
        '{"prompt": "a", "completion": {"text": "b"}}': "completion has no content",
        '{"prefix": "a", "suffix": "b"}': "no infill tokens",
        '{"messages": [{"content": "a"}]}': "messages[0] has no role",
        '{"messages": [{"role": "system", "content": "a"}]}': "rejects the chat: No system role",
        json.dumps({"messages": [assistant("", tool_calls=[call(1, "{")])]}): "are not valid JSON",
        json.dumps({"prompt": "a" * 101}): "the limit is 100",
        json.dumps({"prompt": "a", "more": "a" * 9000}): "more than 9,000 characters",
        '{"prompt": "a", "more": ' + "[" * 70 + "]" * 70 + "}": "nested more than 64 deep",
        '{"more": ' + "[" * 5000: "nested more than 64 deep",
        '{"token_ids": [' + "1" * 5000 + "]}": "number in the row is too long",
    }
    *rows, good = source_of(write_source(tmp_path, strict)).counts("\n".join([*bad, '{"prompt": "a"}'])).rows
    for number, (row, cause) in enumerate(zip(rows, bad.values(), strict=True), 1):
        assert row.error.startswith(f"line {number}: ")
        assert cause in row.error
    assert good.prompt_tokens == 1


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ('\ufeff{"a": "\u2028"}\r\n\r\n \r\n\ufeff{"a": "\u2028"}', [1, 4]),
        ('{"a": "\u2028"}\r{"a": "\u2028"}\r', [1, 2]),
        ('[{"a": "\u2028"}, {"a": "\u2028"}]', [1, 1]),
        ('\ufeff\n[\r\n  {\r\n "a": "\u2028"},\r\n\r\n {"a": "\u2028"}\r\n]\r\n', [3, 6]),
        ('{\n  "a": "\u2028"\n}\n{\n  "a": "\u2028"\n}\n', [1, 4]),
    ],
    ids=["BOM, CRLF and blank lines", "CR", "array", "array over lines", "as jq prints"],
)
def test_files_as_people_save_them(text, numbers):
    assert [(line.number, line.value()) for line in split_rows(text, "f")] == [
        (n, {"a": "\u2028"}) for n in numbers
    ]


@pytest.mark.parametrize("ending", ['{"prompt": "b', "", '{"prompt": oops},\n{"prompt": "c"}]', "] more"])
def test_a_broken_array_ends_in_an_error(thinker, ending):
    first, last = thinker.counts('[\n{"prompt": "a"},\n' + ending).rows
    assert first.prompt_tokens == 1
    assert last.error.startswith("line 3: not valid JSON")


@pytest.mark.parametrize(
    ("text", "cause"), [(" \n", "no rows"), ("[ ]", "no rows"), ("{}\n" * 4, "more than 3 rows")]
)
def test_too_few_or_too_many_rows(text, cause, monkeypatch):
    monkeypatch.setattr(lines, "MAX_ROWS", 3)
    with pytest.raises(UsageError, match=cause):
        split_rows(text, "f")


@given(
    st.lists(st.dictionaries(st.text(max_size=3), JSON, min_size=1, max_size=2), min_size=1),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
)
def test_any_rows_are_read_back(rows, indent, escape):
    options = {"indent": indent, "ensure_ascii": escape}
    for text in (json.dumps(rows, **options), "\n".join(json.dumps(row, **options) for row in rows)):
        assert [line.value() for line in split_rows(text, "f")] == rows


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(ROW_KEYS), JSON))
def test_any_row_is_a_request_or_an_error(row):
    try:
        assert read_request(row, 100).prompt
    except RowError as error:
        assert str(error)
