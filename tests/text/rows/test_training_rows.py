"""The rows that people train on, counted as transformers renders them."""

import io
import json

import pytest
import transformers

from ggufpress.pipeline import count
from support.small_source import edit_json

SYSTEM, QUESTION, ANSWER = (
    {"role": role, "content": text}
    for role, text in (("system", "Be brief."), ("user", "Ahoy?"), ("assistant", "Ahoy, sailor!"))
)


def counted(source, row):
    [found] = count(source, io.StringIO(json.dumps(row))).rows
    return found


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, QUESTION, ANSWER]},
        {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
        {"conversations": [SYSTEM, QUESTION, ANSWER]},
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Ahoy?"}, {"from": "gpt", "value": "Ahoy, sailor!"}],
        },
    ],
)
def test_a_last_answer_is_the_completion(row, source):
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(source), counted(source, row)
    prompt = tokenizer.apply_chat_template([SYSTEM, QUESTION], add_generation_prompt=True)["input_ids"]
    assert (found.prompt_tokens, found.completion_tokens) == (
        len(prompt),
        len(tokenizer.encode(ANSWER["content"])),
    )


def test_a_plain_text_is_a_prompt(source):
    assert counted(source, {"text": "the ferry"}) == counted(source, {"prompt": "the ferry"})


def test_tools_that_llama_server_rewrites_get_its_count_too(source):
    edit_json(source / "tokenizer_config.json", chat_template="{{ tools | tojson }}{{ messages[0].content }}")
    function = {"name": "tide", "description": "The tide.", "parameters": {}}
    plain, strict = (
        counted(
            source, {"messages": [QUESTION], "tools": [{"type": "function", "function": function | more}]}
        )
        for more in ({}, {"strict": True})
    )
    assert (plain.warnings, plain.prompt_tokens < strict.prompt_tokens) == ((), True)
    assert strict.warnings == (
        f"llama-server rewrites the tools, which gives {plain.prompt_tokens} prompt tokens",
    )
