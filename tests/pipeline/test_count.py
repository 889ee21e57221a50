import io
import json

import pytest

from ggufpress.core.errors import SourceError, UsageError
from ggufpress.pipeline import count
from ggufpress.text.chat.conversations import TIDES, assistant, call, user
from support.chats import BEGIN, PLAIN, TAGS, THINKER, File, source_of, write_infill_source, write_source
from support.press import run

ASK = {"messages": [user("Why?")]}


def stream(*rows):
    return io.BytesIO("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))


def gguf_of(folder, **tables):
    return File.of(source_of(folder, **tables), folder).write()


def test_a_gguf_file_counts_as_its_source_does(tmp_path):
    folder = write_source(tmp_path, "{{ bos_token }}" + THINKER, special=TAGS, add_bos_token=True)
    reply = assistant("é", reasoning_content="Hm.", tool_calls=[call(1, {})])
    rows = [ASK | {"tools": [TIDES], "completion": reply}, {"prompt": "a", "completion": "<muse>b<|over|>"}]
    counts = count(folder, stream(*rows), ids=True)
    assert [row.completion_tokens_details.reasoning_tokens for row in counts.rows] == [7, 2]
    assert count(gguf_of(folder), stream(*rows), ids=True) == counts


def test_a_gguf_file_fills_in_the_middle_as_its_source_does(tmp_path):
    folder = write_infill_source(tmp_path)
    rows = [{"prefix": "x =", "suffix": "  y", "completion": "<"}, {"prefix": "x", "suffix": "y"}]
    assert count(gguf_of(folder), stream(*rows), ids=True) == count(folder, stream(*rows), ids=True)


def test_a_gguf_file_frames_chats_as_llama_cpp_does_and_keeps_the_recipes_tags(tmp_path):
    path = gguf_of(write_source(tmp_path, PLAIN, add_bos_token=True), chat={"reasoning_tags": ["[[", "]]"]})
    [row] = count(path, stream(ASK | {"completion": "[[a]]b"}), ids=True).rows
    assert (row.prompt_ids[0], row.completion_tokens_details.reasoning_tokens) == (BEGIN, 5)


def test_bad_input(tmp_path):
    (tmp_path / "broken.gguf").write_text("GGML")
    with pytest.raises(SourceError, match="not a readable GGUF"):
        count(tmp_path / "broken.gguf", stream(ASK))
    with pytest.raises(UsageError, match="not UTF-8"):
        count(write_source(tmp_path), io.BytesIO(json.dumps(ASK).encode("utf-16")))


@pytest.mark.parametrize(
    ("rows", "code"), [('{"prompt": "abc"}', 0), ('{"prompt": "abcd"}', 1), ('{"prompt": "abcd"}\n{', 2)]
)
def test_the_exit_code(tmp_path, rows, code):
    result = run("count", write_source(tmp_path), "-", "--json", "--max-tokens", 3, stdin=rows, expect=code)
    assert len(json.loads(result.stdout)["rows"]) == len(rows.splitlines())
