import json
import re

import pytest

from ggufpress.core.errors import SourceError, UsageError
from ggufpress.text.chat.markup import TAG_SHAPE
from ggufpress.text.chat.roles import rendered_chats
from support.chats import (
    FINIS,
    OPENER,
    OVER,
    PLAIN,
    TAGS,
    THINKER,
    source_of,
    upstream_template,
    write_source,
)
from support.parts import SMOLLM2, hub_folder

THINK = ("<think>", "</think>")
CALL = ("<tool_call>", "</tool_call>")


def test_smollm2():
    source = source_of(hub_folder(SMOLLM2, weights=False))
    roles = source.roles
    assert (roles.tokens.special_ids, roles.tags, roles.infill) == ({"eos": 2}, (), None)
    assert roles.tokens.metadata["tokenizer.chat_template"].data == source.tokenizer.templates["default"]
    assert len(rendered_chats(source.tokenizer, roles)) >= 20
    assert any("pad token is also EOS" in note for note in roles.notes)


@pytest.mark.parametrize(
    ("name", "ends", "block", "opens", "call_tags"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", ["<|im_end|>"], None, False, CALL),
        ("Qwen-Qwen3-0.6B", ["<|im_end|>"], THINK, False, CALL),
        ("Qwen-QwQ-32B", ["<|im_end|>"], THINK, True, CALL),
        ("Kimi-K2-Thinking", ["<|im_end|>"], THINK, False, ()),
        ("microsoft-Phi-3.5-mini-instruct", ["<|end|>"], None, False, ()),
        ("google-gemma-2-2b-it", ["<end_of_turn>"], None, False, ()),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", ["<|im_end|>"], None, False, CALL),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            [],
            ("[THINK]", "[/THINK]"),
            False,
            ("[TOOL_CALLS]", "[ARGS]"),
        ),
        (
            "openai-gpt-oss-120b",
            ["<|return|>", "<|call|>"],
            ("<|channel|>analysis<|message|>", "<|end|>"),
            False,
            (),
        ),
        (
            "thinkingmachines-Inkling",
            ["<|content_model_end_sampling|>"],
            ("<|content_thinking|>", "<|end_message|>"),
            False,
            ("<|content_invoke_tool_json|>",),
        ),
    ],
)
def test_real_templates(tmp_path, name, ends, block, opens, call_tags):
    template = upstream_template(name)
    tags = sorted({tag for tag in re.findall(TAG_SHAPE, template) if not re.search("[\"'{}=]", tag)})
    source = source_of(write_source(tmp_path, template, special=tags))
    behaviour = source.roles.behaviour
    assert set(source.roles.stops.reasons) == {FINIS, *source.ids(*ends)}
    assert (behaviour.reasoning and (behaviour.reasoning.opening, behaviour.reasoning.closing)) == block
    assert (behaviour.turn.opens_reasoning, behaviour.turn.call_tags) == (opens, call_tags)


def test_special_tags_become_visible_and_turn_markers_do_not(tmp_path):
    source = source_of(write_source(tmp_path, THINKER, special=TAGS))
    assert source.roles.tags == TAGS
    assert source.roles.tokens.visible == set(source.ids(*TAGS))
    assert source.roles.tokens.special_ids == {"eos": FINIS, "eot": OVER}


def test_a_block_that_the_prompt_opens_is_reported(tmp_path):
    roles = source_of(write_source(tmp_path, OPENER)).roles
    assert roles.tags == TAGS[:2]
    assert any("template opens the reasoning block" in note for note in roles.notes)


def test_tags_are_found_where_history_is_cut_at_them(tmp_path):
    template = PLAIN.replace("m.content", "m.content.split('[/MUSE]')[-1]")
    assert source_of(write_source(tmp_path, template)).roles.tags == ("[MUSE]", "[/MUSE]")


def test_the_recipe_names_what_the_template_does_not_show(tmp_path):
    chat = {"reasoning_tags": TAGS[:2], "tool_tags": TAGS[2:], "stop_tokens": ["<halt>"]}
    source = source_of(write_source(tmp_path, special=[*TAGS, "<halt>"]), chat=chat)
    assert source.roles.tokens.visible == set(source.ids(*TAGS))
    assert source.roles.tokens.special_ids["eom"] == source.ids("<halt>")[0]
    with pytest.raises(UsageError, match=r"(?s)chat.stop_tokens.*Did you mean <halt>"):
        source_of(tmp_path, chat={"stop_tokens": ["<holt>"]})


@pytest.mark.parametrize(
    ("ending", "eos", "expected"),
    [
        ("</said><|over|>", [OVER], "<|over|>"),
        ("{% if add_generation_prompt or not loop.last %}<|over|>{% endif %}", [], "<|over|>"),
        ("<|over|>{% if loop.last %}<|finis|>{% endif %}", [FINIS], "<|over|>"),
        ("{{ '<|finis|>' if loop.last else '<|over|>' }}", [FINIS], "<|finis|>"),
    ],
    ids=["markup first", "none after the last answer", "EOS after the whole chat", "another after history"],
)
def test_the_token_that_ends_an_answer(tmp_path, ending, eos, expected):
    source = source_of(
        write_source(tmp_path, PLAIN.replace("<|over|>", ending), special=["</said>"], eos=eos)
    )
    assert set(source.roles.stops.reasons) == {FINIS, *source.ids(expected)}


def test_slots_go_to_tokens_that_need_them_and_the_rest_are_named(tmp_path):
    extra = [f"<stop{letter}>" for letter in "abcdef"]
    source = source_of(write_source(tmp_path, special=["<|im_end|>", *extra], eos=["<|im_end|>", *extra]))
    assert list(source.roles.stops.slots.values()) == [FINIS, OVER, *source.ids(*extra[:4])]
    assert source.roles.stops.left_over == tuple(source.ids(*extra[4:]))
    assert any(re.search(r"no slot left.*<stope> \(\d+\), <stopf>", note) for note in source.roles.notes)


def test_a_stale_eos_in_config_does_not_make_text_stop(tmp_path):
    write_source(tmp_path, eos=[OVER, 9999])
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 2}}))
    roles = source_of(tmp_path).roles
    assert set(roles.stops.reasons) == {FINIS, OVER}
    assert "9999" in roles.notes[0]
    assert "# (2)" in roles.notes[1]


def test_an_eos_that_is_no_id_is_refused(tmp_path):
    (write_source(tmp_path) / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(SourceError, match=r"eos_token_id in generation_config\.json"):
        source_of(tmp_path)


@pytest.mark.parametrize("broken", [PLAIN.replace("{% endfor %}", ""), "{{ messages | nonesuch }}"])
def test_a_template_that_does_not_parse_is_refused(tmp_path, broken):
    named = [{"name": "default", "template": PLAIN}, {"name": "rag", "template": broken}]
    with pytest.raises(SourceError, match="chat template 'rag' does not parse: line"):
        source_of(write_source(tmp_path, named))


def test_named_templates_are_kept_and_extensions_are_noted(tmp_path):
    marked = PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    named = [{"name": "default", "template": marked}, {"name": "tool_use", "template": THINKER}]
    roles = source_of(write_source(tmp_path, named)).roles
    assert {key: value.data for key, value in roles.tokens.metadata.items()} == {
        "tokenizer.chat_template": marked,
        "tokenizer.chat_template.tool_use": THINKER,
        "tokenizer.chat_templates": ("tool_use",),
    }
    assert any("tag generation" in note for note in roles.notes)
