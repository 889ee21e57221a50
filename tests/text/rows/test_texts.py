"""Every form in which people keep their texts gives the same text, to each option that takes one."""

import json
import tracemalloc
from pathlib import Path

import pytest

from ggufpress.core.digests import digest_of
from ggufpress.core.errors import UsageError
from ggufpress.core.source import FolderFiles
from ggufpress.core.text_digests import digest_with_texts
from ggufpress.pipeline.gate_settings import corpus_texts
from ggufpress.recipes.tokenizer_table import TokenizerTable
from ggufpress.text.load import open_tokenizer
from ggufpress.text.rows.texts import user_text
from ggufpress.text.trust import Trust
from support.press import run, run_json
from support.small_source import write_source

QUESTION, ANSWER = {"role": "user", "content": "Ahoy?"}, {"role": "assistant", "content": "Ahoy!"}
RENDERED = "<|im_start|>user\nAhoy?<|im_end|>\n<|im_start|>assistant\nAhoy!<|im_end|>\n"
SHAREGPT = [{"from": "human", "value": "Ahoy?"}, {"from": "gpt", "value": "Ahoy!"}]
CHATS = [
    {"messages": [QUESTION, ANSWER]},
    {"messages": [QUESTION], "completion": "Ahoy!"},
    {"messages": [QUESTION, {**ANSWER, "content": "Ahoy!\ud83d"}]},
    {"prompt": [QUESTION], "completion": [ANSWER]},
    {"conversations": SHAREGPT, "tools": ""},
    {"conversation": [QUESTION, ANSWER]},
    {"instruction": "Ahoy?", "input": "", "output": "Ahoy!"},
    [QUESTION, ANSWER],
    SHAREGPT,
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    files = FolderFiles(write_source(tmp_path_factory.mktemp("source")))
    with open_tokenizer(files, TokenizerTable(), Trust()) as opened:
        yield opened


def saved(folder, name, text):
    (folder / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder / name


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


@pytest.mark.parametrize("row", CHATS)
def test_a_chat_goes_through_the_template_in_any_form_and_under_any_name(row, tokenizer, tmp_path):
    files = {"a.jsonl": as_lines([row] * 2), "a.txt": json.dumps([row] * 2, indent=2)}
    for name, text in files.items():
        assert user_text(saved(tmp_path, name, text), tokenizer) == 2 * RENDERED
        assert corpus_texts(tmp_path / name) == ("Ahoy?", "Ahoy!")


def test_an_array_of_messages_is_one_chat(tokenizer, tmp_path):
    assert user_text(saved(tmp_path, "a.json", json.dumps([QUESTION, ANSWER])), tokenizer) == RENDERED


@pytest.mark.parametrize(
    "row",
    [
        {"text": "the ferry"},
        {"prompt": "the", "completion": " ferry"},
        {"prefix": "th", "completion": "e fe", "suffix": "rry"},
    ],
)
def test_a_row_of_text_is_a_paragraph(row, tokenizer, tmp_path):
    assert user_text(saved(tmp_path, "a.jsonl", as_lines([row])), tokenizer) == "the ferry\n\n"


@pytest.mark.parametrize(
    "text", ["[1] See the note.\n", '{"debug": true}\nThat is the setting.\n', "{ x }\n"]
)
def test_a_text_that_begins_like_json_stays_text(text, tokenizer, tmp_path):
    assert user_text(saved(tmp_path, "a.txt", text), tokenizer) == text


def test_a_bad_row_and_a_bad_byte_are_named_by_their_place(tokenizer, tmp_path):
    with pytest.raises(UsageError, match=r"a\.jsonl, line 2: no prompt"):
        user_text(saved(tmp_path, "a.jsonl", as_lines([CHATS[0], {"question": "Why?"}])), tokenizer)
    (tmp_path / "a.txt").write_bytes(b"a" * 100_000 + b"\xff")
    with pytest.raises(UsageError, match="byte 100000"):
        user_text(tmp_path / "a.txt", tokenizer)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_a_large_file_is_read_only_as_far_as_it_is_used(name, tmp_path):
    paragraphs = [f"Paragraph {number} 😀 {'of words ' * 100}" for number in range(20_000)]
    whole, rows = "".join(f"{text}\n\n" for text in paragraphs), [{"text": text} for text in paragraphs]
    content = {"a.txt": whole, "a.jsonl": as_lines(rows), "a.json": json.dumps(rows)}[name]
    path = saved(tmp_path, name, content)
    tracemalloc.start()
    start, digest = user_text(path, None, tokens=1024), digest_with_texts(None, path, 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert whole.startswith(start) and len(start) >= 32 * 1024
    assert peak < path.stat().st_size
    assert digest == digest_of(None, content, 512)  # As released manifests have it.
    assert user_text(path, None) == whole


def test_chats_are_scored_as_the_model_reads_them_and_the_card_counts_the_scored_tokens(source, bare_machine):
    Path("chats.jsonl").write_text(as_lines([CHATS[4]] * 20))
    Path("chats.txt").write_text(20 * RENDERED)
    figures = []
    for name in ("chats.jsonl", "chats.txt"):
        Path("own.toml").write_text(f'source = "small"\nquants = ["Q8_0"]\nquality.text = "{name}"\n')
        report = run_json("build", "own.toml", "--out", "out")
        [check] = [check for check in report["checks"] if check["name"] == "quality"]
        figures.append(check["figures"])
    assert figures[0] == figures[1]
    assert (figures[0]["tokens"], figures[0]["scored_tokens"]) == (256, 127)
    assert "over 127 tokens" in check["summary"]
    assert "over 127 tokens" in Path("out/README.md").read_text()


def test_count_reads_the_same_chats(source):
    Path("chats.jsonl").write_text(as_lines(row for row in CHATS if "ud83d" not in json.dumps(row)))
    rows = json.loads(run("count", source, "chats.jsonl", "--json").stdout)["rows"]
    assert len({(row["prompt_tokens"], row["completion_tokens"]) for row in rows}) == 1
