"""Good files pass, and each kind of planted fault is caught."""

import json

import pytest
from gguf.constants import TokenType

from ggufpress.formats.header import flag, string, u32
from ggufpress.formats.vocab import TEMPLATE, id_key
from ggufpress.text.chat.stops import STOP_SPELLINGS
from ggufpress.validate.vocab.probing import VocabFile
from support.chats import (
    BEGIN,
    FINIS,
    OPENER,
    PLAIN,
    TAGS,
    THINKER,
    File,
    opened,
    source_of,
    upstream_template,
    write_infill_source,
    write_overriding_source,
    write_source,
)

pytestmark = pytest.mark.usefixtures("bare_machine")

ADD_BOS = "tokenizer.ggml.add_bos_token"
GAP = {"prefix": "<gap_before>", "suffix": "<gap_after>", "middle": "<gap_fill>", "end": "<gap_done>"}


def file_of(folder, *args, infill=None, **settings):
    return File.of(source_of(write_source(folder, *args, **settings), infill=infill), folder)


def statuses(checks):
    return {name: check.status for name, check in checks.items()}


def limits(check):
    return [limit.name for limit in check.limits]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    named = {"default": "{{ bos_token }}" + THINKER, "a summary": "{{ bos_token }}{{ pad_token }}" + PLAIN}
    special = [*TAGS, *GAP.values(), "<pad>", "<|endoftext|>"]
    folder = tmp_path_factory.mktemp("good")
    return file_of(folder, named, special=special, infill=GAP, add_bos_token=True, pad_token="<pad>")


def test_a_good_file(good):
    checks = good.checks()
    assert statuses(checks) == dict.fromkeys(
        ["chat", "stop_tokens", "reasoning_tags", "infill"], "passed"
    ) | dict.fromkeys(["chat_server", "tool_calls", "thinking"], "not_run")
    assert checks["chat"].figures["conversations"] > 2 * 20
    assert checks["chat_server"].needs == "llama-server"
    assert checks["stop_tokens"].figures["by_spelling"] == good.source.ids("<|endoftext|>")


def template(text):
    return lambda file: file.changed({TEMPLATE: text and string(text)})


FAULTS = {
    "no template": (template(None), "chat", "lacks the source's chat template (default)"),
    "a stale template": (
        template("{{ bos_token }}" + THINKER.replace("tools\\n", "functions\\n")),
        "chat",
        '"tools"',
    ),
    "a template that does not parse": (template("{% for"), "chat", "does not parse"),
    "a template that rejects a chat": (template("{{ raise_exception('No.') }}"), "chat", "rejects"),
    "a template that reaches out": (template("{{ ''.__class__ }}"), "chat", "was stopped"),
    "a stale named template": (
        lambda f: f.changed({f"{TEMPLATE}.a_summary": string(OPENER)}),
        "chat",
        "a summary",
    ),
    "an added template": (
        lambda f: f.changed({f"{TEMPLATE}.rag": string(PLAIN)}),
        "chat",
        "the source lacks (rag)",
    ),
    "two BOS": (template("{{ bos_token * 2 }}" + THINKER), "chat", "writes other text"),
    "no BOS": (lambda f: template(THINKER)(f).changed({ADD_BOS: flag(False)}), "chat", "writes other text"),
    "EOS after the prompt": (
        lambda f: f.changed({"tokenizer.ggml.add_eos_token": flag(True)}),
        "chat",
        "add_eos",
    ),
    "a turn marker typed NORMAL": (lambda f: f.retyped("<|turn|>", TokenType.NORMAL), "chat", "'<|turn|>'"),
    "no stop at the turn's end": (
        lambda f: f.changed({id_key("eot"): None}),
        "stop_tokens",
        "<|over|> (259) does not",
    ),
    "a stop at text": (
        lambda f: f.changed({id_key("fim_pad"): u32(11)}),
        "stop_tokens",
        ", (11) stops generation",
    ),
    "a hidden reasoning tag": (
        lambda f: f.retyped("</muse>", TokenType.CONTROL),
        "reasoning_tags",
        "</muse> vanishes",
    ),
    "a split tool tag": (lambda f: f.retyped("<use>", TokenType.NORMAL), "reasoning_tags", "<use> is split"),
    "no infill id": (
        lambda f: f.changed({id_key("fim_mid"): None}),
        "infill",
        "fim_mid should be <gap_fill>",
    ),
    "no stop after an infill": (lambda f: f.changed({id_key("eom"): None}), "infill", "does not stop"),
    "another infill order": (
        lambda f: f.changed({"ggufpress.infill.order": string("suffix-first")}),
        "infill",
        "order",
    ),
}


@pytest.mark.parametrize(("plant", "name", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(good, plant, name, cause):
    check = plant(good).checks()[name]
    assert (check.status, check.effect, check.repairable) == ("failed", "chat", True)
    assert cause in check.summary


def test_either_way_of_getting_the_one_bos_passes(good):
    assert template(THINKER)(good).checks()["chat"].status == "passed"
    assert good.changed({ADD_BOS: flag(False)}).checks()["chat"].status == "passed"


def test_a_bos_that_only_plain_text_has_in_the_source_is_a_limit(tmp_path):
    check = file_of(tmp_path, add_bos_token=True).checks()["chat"]
    assert (check.status, limits(check)) == ("limited", ["chat_bos"])
    assert check.limits[0].example.runtime_ids[0] == BEGIN


def test_a_bos_that_the_source_never_has_fails(tmp_path):
    assert file_of(tmp_path).changed({ADD_BOS: flag(True)}).checks()["chat"].status == "failed"


@pytest.mark.parametrize(
    ("start", "settings", "cause"),
    [
        (" {{ bos_token }}", {"add_bos_token": True}, "second BOS"),
        ("", {"ends_texts": True}, "add_eos = false"),
    ],
)
def test_framing_that_the_source_itself_gets_wrong_is_not_repairable(tmp_path, start, settings, cause):
    check = file_of(tmp_path, start + PLAIN, **settings).checks()["chat"]
    assert (check.status, check.repairable) == ("failed", False)
    assert cause in check.summary


def test_an_embedder_may_end_chats_with_eos(tmp_path):
    file = file_of(tmp_path, ends_texts=True).changed({"llama.pooling_type": u32(3)})
    assert limits(file.checks()["chat"]) == ["chat_eos"]


def test_white_space_that_only_the_source_strips_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(VocabFile, "is_repairable", lambda *_: False)  # It would try every pre-tokenizer.
    file, path = file_of(tmp_path), tmp_path / "tokenizer.json"
    document = json.loads(path.read_text())
    document["added_tokens"][3]["rstrip"] = True
    path.write_text(json.dumps(document))
    check = File(source_of(tmp_path), file.metadata, tmp_path).checks()["chat"]
    assert (check.status, check.repairable) == ("failed", False)
    assert check.examples[0].text == "<|over|>\n"


def test_a_class_that_overrides_the_template_is_a_limit_but_excuses_no_fault(tmp_path):
    with opened(write_overriding_source(tmp_path)) as source:
        file = File.of(source, tmp_path)
        assert limits(file.checks()["chat"]) == ["chat_override"]
        assert template(OPENER)(file).checks()["chat"].status == "failed"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ raise_exception('Needs audio.') }}", "Needs audio."),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ""),
    ],
)
def test_a_template_that_renders_no_chat_fails(tmp_path, text, cause):
    check = file_of(tmp_path, text).checks()["chat"]
    assert (check.status, "no chat can work" in check.summary, cause in check.summary) == (
        "failed",
        True,
        True,
    )


def test_stop_tokens_beyond_the_slots_are_named(tmp_path):
    extra = [f"<stop{letter}>" for letter in "abcde"]
    file = file_of(tmp_path, special=extra, plain=["</s>"], eos=[FINIS, *extra])
    check = file.checks()["stop_tokens"]
    assert (check.status, limits(check)) == ("limited", ["stop_slots", "stop_by_spelling"])
    assert check.figures["not_stopping"] == file.source.ids("<stope>")
    assert file.changed({id_key("fim_sep"): None}).checks()["stop_tokens"].status == "failed"


def test_libllama_stops_on_each_spelling_that_gets_no_slot(tmp_path):
    # Three of them take others off the list when they are in the same vocabulary.
    for spellings in (STOP_SPELLINGS - {"<|end|>", "</s>"}, {"<|end|>", "</s>"}):
        file = file_of(tmp_path, None, special=sorted(spellings))
        assert set(file.checks()["stop_tokens"].figures["by_spelling"]) == set(file.source.ids(*spellings))


def test_infill_with_sentencepiece(tmp_path):
    file = File.of(source_of(write_infill_source(tmp_path)), tmp_path)
    checks = file.checks()
    assert statuses(checks) == {"stop_tokens": "passed", "infill": "limited"}
    [limit] = checks["infill"].limits
    assert limit.name == "infill_space"
    assert "▁<SUF> ▁ <0x0A>" in " ".join(limit.example.runtime_pieces)
    assert file.changed({ADD_BOS: flag(False)}).checks()["infill"].status == "failed"
    assert file.changed({TEMPLATE: string(PLAIN)}).checks()["chat"].status == "failed"


def test_a_vocabulary_that_does_not_load_is_not_judged(good):
    checks = good.changed({"tokenizer.ggml.pre": string("nonesuch")}).checks()
    assert set(statuses(checks).values()) == {"not_run"}


HIDDEN_CHANGES = {
    "a late system message is dropped": (
        "m in messages",
        "m in messages if m.role != 'system' or m is sameas messages[0]",
    ),
    "a role that only the source names": ("m.role == 'critic'", "false"),
    "a key that only the source names": ("m.mood is defined", "false"),
}
CHOOSY = PLAIN.replace(
    "{{ m.content }}", "{{ '!' if m.role == 'critic' }}{{ m.mood if m.mood is defined }}{{ m.content }}"
)


@pytest.mark.parametrize(("old", "new"), HIDDEN_CHANGES.values(), ids=HIDDEN_CHANGES)
def test_a_change_that_no_usual_conversation_shows_fails(tmp_path, old, new):
    check = template(CHOOSY.replace(old, new))(file_of(tmp_path, CHOOSY)).checks()["chat"]
    assert (check.status, "is not the source's. For a generated conversation" in check.summary) == (
        "failed",
        True,
    )


def test_another_template_that_writes_the_same_passes_and_is_named(tmp_path):
    check = template(CHOOSY + "{# Tidied. #}")(file_of(tmp_path, CHOOSY)).checks()["chat"]
    assert (check.status, check.figures["untaken_branches"]) == ("passed", 0)
    assert "The file's template is not the source's." in check.summary


@pytest.mark.parametrize(("token", "status"), [("<|start|>", "failed"), ("<|constrain|>", "passed")])
def test_a_further_stop_token_fails_only_if_it_stands_inside_a_reply(token, status, tmp_path):
    harmony = [
        "<|start|>",
        "<|end|>",
        "<|message|>",
        "<|channel|>",
        "<|return|>",
        "<|call|>",
        "<|constrain|>",
    ]
    file = file_of(tmp_path, upstream_template("openai-gpt-oss-120b"), special=harmony)
    [stop] = file.source.ids(token)
    assert file.changed({id_key("fim_pad"): u32(stop)}).checks()["stop_tokens"].status == status
