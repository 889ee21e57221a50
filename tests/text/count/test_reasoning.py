"""One case for each clause of the rule. The tokenizer has one token a byte, so counts can be read off."""

import pytest

from ggufpress.text.chat.conversations import THINKING_OFF, call, user
from ggufpress.text.chat.reasoning import Reasoning
from ggufpress.text.count.reasoning import reasoning_tokens
from support.chats import OPENER, OVER, PLAIN, TAGS, THINKER, source_of, upstream_template, write_source

ASK = {"messages": [user("Why?")]}
HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")


@pytest.mark.parametrize(
    ("tokens", "opened", "expected"),
    [
        pytest.param("<t>¦</t>", False, 2, id="both tags"),
        pytest.param("<t>¦a¦ ¦b¦</t>", False, 5, id="what lies between"),
        pytest.param("<¦t¦>a¦<¦/t¦>", False, 6, id="split tags"),
        pytest.param("a¦b¦</t>¦c", True, 3, id="opened by the prompt"),
        pytest.param("a¦b¦</t>¦c", False, 0, id="a closing tag alone"),
        pytest.param("a¦b¦<t>¦c¦</t>", False, 3, id="a block after some answer"),
        pytest.param("<t>¦a¦</t>¦b¦<t>¦c¦</t>", False, 6, id="a second block"),
        pytest.param("<t>¦a¦b¦c¦d¦e¦f¦g", False, 8, id="unclosed"),
        pytest.param("<t>¦a¦</t>¦b¦c", False, 3, id="not the answer"),
        pytest.param("<t>¦a¦</t>¦<call>¦b", False, 3, id="not a call"),
        pytest.param("<t>¦a¦<call>¦b", False, 2, id="not a call after an unclosed block"),
        pytest.param("<t>¦<call>¦</t>", False, 3, id="a call's tag mentioned in a thought"),
        pytest.param("<t>¦a¦</t>¦\n\n¦b", False, 3, id="not whitespace after the block"),
        pytest.param("<t>¦a¦</t¦>\n\n¦b", False, 4, id="the closing tag with whitespace"),
        pytest.param("<t>¦a¦</t¦>b¦c", False, 3, id="not the closing tag with answer text"),
        pytest.param("a¦b", False, 0, id="no block"),
    ],
)
def test_the_rule(tokens, opened, expected):
    pieces = [piece.encode() for piece in tokens.split("¦")]
    assert reasoning_tokens(pieces, Reasoning("<t>", "</t>"), ["<call>"], opened=opened) == expected


def usage(source, *rows):
    counted = source.count(*rows)
    return [(r["completion_tokens"], r["completion_tokens_details"]["reasoning_tokens"]) for r in counted]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return source_of(write_source(tmp_path_factory.mktemp("thinker"), THINKER, plain=TAGS))


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    return source_of(write_source(tmp_path_factory.mktemp("opener"), OPENER, plain=TAGS))


def test_the_end_token_is_in_neither_count(thinker):
    ids = thinker.ids("<muse>", "a", "b")
    rows = {"completion_ids": [*ids, OVER]}, {"completion": "<muse>ab<|over|>"}, {"completion_ids": ids}
    assert usage(thinker, *(ASK | row for row in rows)) == [(3, 3)] * 3


def test_a_message_counts_as_the_text_that_was_generated(thinker):
    pairs = [
        ({"reasoning_content": "abc", "content": "de"}, "<muse>\nabc\n</muse>\n\nde", (11, 7)),
        ({"content": "de"}, "de", (2, 0)),
        ({"reasoning_content": "abc", "content": None}, "<muse>\nabc", (5, 5)),
        ({"content": "<muse>a</muse>b"}, "<muse>a</muse>b", (4, 3)),
        (
            {"reasoning_content": "a", "tool_calls": [call(1, '{"n":1}')]},
            '<muse>\na\n</muse>\n\n<use>tide_table {"n": 1}</use>',
            (28, 5),
        ),
    ]
    rows = [ASK | {"completion": completion} for message, text, _ in pairs for completion in (message, text)]
    assert usage(thinker, *rows) == [expected for *_, expected in pairs for _ in range(2)]


def test_a_call_ends_an_unclosed_block(thinker):
    assert usage(thinker, ASK | {"completion": "<muse>a<use>f</use>"}) == [(5, 2)]


def test_only_an_open_block_in_the_assistants_turn_carries_over(thinker):
    prompts = [
        {"messages": [user("What is <muse>?")]},
        ASK | {"chat_template_kwargs": THINKING_OFF},
        {"prompt": "<muse>So"},
        {"token_ids": thinker.ids("<muse>")},
    ]
    assert usage(thinker, *(row | {"completion": "ab"} for row in prompts)) == [
        (2, 0),
        (2, 0),
        (2, 2),
        (2, 2),
    ]


def test_reasoning_counts_where_the_template_opens_the_block_and_drops_the_thought(opener):
    completions = [
        {"reasoning_content": "abc", "content": "de"},
        "abc\n</muse>\n\nde",
        "12345678",
        {"content": "de"},
    ]
    rows = [ASK | {"completion": completion} for completion in completions]
    assert usage(opener, *rows) == [(9, 5), (9, 5), (8, 8), (5, 1)]


def test_tags_that_are_no_tokens_and_characters_split_over_tokens(tmp_path):
    source = source_of(write_source(tmp_path, OPENER))
    assert usage(source, ASK | {"completion": "é</muse>é"}) == [(11, 9)]


def test_channels(tmp_path):
    source = source_of(write_source(tmp_path, upstream_template("openai-gpt-oss-120b"), special=HARMONY))
    thought = "<|channel|>analysis<|message|>abc<|end|><|start|>assistant"
    completions = [
        {"reasoning_content": "abc", "content": "de"},
        thought + "<|channel|>final<|message|>de<|return|>",
        {"reasoning_content": "abc", "tool_calls": [call(1, {})]},
        thought + " to=functions.tide_table<|channel|>commentary json<|message|>{}<|call|>",
    ]
    assert usage(source, *(ASK | {"completion": c} for c in completions)) == [(33, 14)] * 2 + [(67, 14)] * 2


def test_without_tags_the_details_are_absent_but_the_reasoning_counts(tmp_path):
    source = source_of(write_source(tmp_path, PLAIN))
    [row] = source.count(ASK | {"completion": {"reasoning_content": "abc", "content": "de"}})
    assert "completion_tokens_details" not in row
    assert (row["completion_tokens"], len(row["warnings"])) == (5, 1)
