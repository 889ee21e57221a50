"""The loader: which reference it takes, what it makes of the settings, and how it refuses."""

import codecs
import gzip
import json
import shutil

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer, models, processors

from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.core.errors import SourceError, UsageError
from ggufpress.core.events import listening
from ggufpress.text.samples import hard_texts
from ggufpress.text.tokenizer_files import tokenizer_files
from support import trained
from support.parts import GPT2, MINILM, hub_folder
from support.vocabs import edit_json, open_vocab

TEXTS = hard_texts(0)[::7]
QWEN_PATTERN = BY_NAME["qwen2"].patterns[0]


@pytest.fixture(scope="module")
def bpe():
    return trained.byte_bpe(size=600)


@pytest.fixture(scope="module")
def spm():
    return trained.sentencepiece_model()


@pytest.fixture
def folder(bpe, tmp_path):
    return trained.save(bpe, tmp_path / "model", bos_token="<|im_start|>", eos_token="<|im_end|>")


def load(folder, **table):
    with open_vocab(folder, folder, **table) as vocab:
        return vocab.tokenizer


def plain_ids(tokenizer, texts=TEXTS):
    return [row.ids for row in tokenizer.encode_batch(list(texts), add_special_tokens=False)]


def test_tokenizer_json_wins_over_the_class_that_the_config_names(bpe, folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = load(folder)
    assert tokenizer.reference == "tokenizer.json" and "tokenizer.json" in tokenizer.notes[0]
    assert tokenizer.encode(TEXTS) == plain_ids(bpe)


def test_a_gzipped_tokenizer_json_is_read(bpe, tmp_path):
    packed = gzip.compress(bpe.to_str().encode())
    (tmp_path / "tokenizer.json.gz").write_bytes(packed)
    assert load(tmp_path).encode(TEXTS) == plain_ids(bpe)
    (tmp_path / "tokenizer.json.gz").write_bytes(packed[:-100])
    with pytest.raises(SourceError, match="cut short"):
        load(tmp_path)


def test_saved_truncation_and_padding_do_not_apply():
    tokenizer = load(hub_folder(MINILM, weights=False))
    assert tokenizer.encode(["hello"], add_special=True) == [[101, 7592, 102]]
    assert len(tokenizer.encode(["hello " * 600])[0]) == 600


def test_special_tokens_are_text_when_not_parsed(folder):
    tokenizer = load(folder)
    (parsed,), (unparsed,) = (tokenizer.encode(["<|im_end|>"], parse_special=on) for on in (True, False))
    assert parsed == [tokenizer.special_ids["eos"]] and len(unparsed) > 1
    assert tokenizer.decode([parsed, unparsed]) == ["<|im_end|>"] * 2


@pytest.mark.parametrize(
    ("repo", "names", "reference"),
    [
        (GPT2, ["vocab.json", "merges.txt", "config.json"], "GPT2Tokenizer"),
        (MINILM, ["vocab.txt"], "BertTokenizer"),
    ],
)
def test_bare_files_go_through_the_class_of_transformers(repo, names, reference, tmp_path):
    source = hub_folder(repo, weights=False)
    for name in names:
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + (source / name).read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = load(tmp_path)
    assert tokenizer.reference == reference
    assert tokenizer.encode(TEXTS, add_special=True) == load(source).encode(TEXTS, add_special=True)


def test_sentencepiece_model_with_added_tokens(spm, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm)
    edit_json(tmp_path / "added_tokens.json", **{"<tool>": 1500})
    tokenizer, processor = load(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=spm)
    assert tokenizer.encode(TEXTS) == processor.encode(list(TEXTS))
    framing = transformers.LlamaTokenizer.from_pretrained(tmp_path).encode("")
    expected = [*framing, *processor.encode("a"), 1500, *processor.encode("b"), 2]
    assert tokenizer.encode(["a<tool>b</s>"], add_special=True) == [expected]


@pytest.mark.parametrize("form", ["model", "prepend", "first"])
def test_a_continuation_gets_no_space_but_keeps_its_own(spm, tmp_path, form):
    if form == "model":
        (tmp_path / "tokenizer.model").write_bytes(spm)
    else:
        trained.save(trained.sentencepiece_as_json(spm, "first" if form == "first" else None), tmp_path)
    tokenizer = load(tmp_path)
    texts = ["the", "  the", "", "end</s>"]
    rows = tokenizer.encode_continuation(texts)
    assert [b"".join(map(tokenizer.token_bytes, ids)).decode() for ids in rows] == texts
    assert tokenizer.token_bytes(tokenizer.encode(["the"])[0][0]).startswith(b" ")


def test_two_files_that_disagree_are_reported_and_the_recipe_can_choose(spm, tmp_path):
    trained.save(trained.sentencepiece_as_json(spm, "first"), tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(spm)
    fast, slow = load(tmp_path), load(tmp_path, reference="tokenizer.model")
    assert any("disagrees with itself: tokenizer.model" in note for note in fast.notes)
    assert len(slow.encode([" the"])[0]) == len(fast.encode([" the"])[0]) + 1


def test_a_rank_file_needs_its_regex(bpe, tmp_path):
    trained.save_ranks(bpe, tmp_path / "tokenizer.model")
    with pytest.raises(SourceError, match="does not hold the regex"):
        load(tmp_path)
    assert load(tmp_path, pattern=QWEN_PATTERN).encode(TEXTS[:100]) == plain_ids(bpe, TEXTS[:100])


def test_tekken_ranks_are_cut_and_shifted(bpe, tmp_path):
    tokenizer = load(trained.save_tekken(bpe, tmp_path, QWEN_PATTERN, specials=40, size=500))
    assert len(tokenizer.definition.tokens) == 500 and tokenizer.token_id("<SPECIAL_39>") == 39
    assert tokenizer.encode(["[INST]a"], add_special=True) == [[1, 3, bpe.token_to_id("a") + 40]]


@pytest.mark.parametrize("flag", [True, False])
def test_the_config_wins_on_framing_with_a_warning_and_the_recipe_wins_over_it(folder, flag):
    edited = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = edited.token_to_id("<|im_start|>")
    if not flag:
        edited.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", bos)]
        )
    trained.save(edited, folder, add_bos_token=flag)
    events = []
    with listening(events.append):
        assert load(folder).encode([""], add_special=True) == [[bos] * flag]
    assert [event.kind for event in events] == ["warning"] and "add_bos_token" in events[0].text
    assert load(folder, add_bos=not flag).encode([""], add_special=True) == [[bos] * (not flag)]


def test_tokens_that_only_the_config_adds_are_added(folder):
    decoder = {"603": {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder, pad_token={"content": "<pad>"})
    tokenizer = load(folder)
    assert tokenizer.encode(["<think><pad>"]) == [[603, 604]]
    assert [token.special for token in tokenizer.added_tokens[-2:]] == [False, True]


def test_the_template_file_wins_and_named_templates_are_kept(folder):
    listed = [{"name": "default", "template": "stale"}, {"name": "rag", "template": "R"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    (folder / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + b"a\r\nb")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("T")
    tokenizer = load(folder)
    assert tokenizer.templates == {"default": "a\nb", "rag": "R", "tool_use": "T"}
    assert "chat_template.jinja wins" in tokenizer.notes[-1]


def test_a_processors_template_is_the_last_resort(folder):
    edit_json(folder / "chat_template.json", chat_template="P")
    assert load(folder).templates == {"default": "P"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{", "tokenizer.json is not valid JSON"),
        ("tokenizer.json", "[]", "tokenizer.json is not a usable"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "LFS"),
        ("tokenizer.json", Tokenizer(models.WordLevel({"a": 0}, "a")).to_str(), "WordLevel"),
        ("tokenizer.model", "not a model", "tokenizer.model is not a usable"),
        ("tokenizer.model", "", "tokenizer.model is not a usable"),
        ("tekken.json", json.dumps({"config": {}}), "tekken.json is not a usable"),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": {"x": 1}}), "added_tokens_decoder"),
        ("tokenizer_config.json", json.dumps({"chat_template": 3}), "chat_template"),
        ("README.md", "", "has no tokenizer"),
    ],
)
def test_damage_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(SourceError, match=cause):
        load(tmp_path)


def test_mistakes_of_the_recipe_are_named(folder):
    with pytest.raises(UsageError, match=r"Did you mean <\|im_end\|>"):
        load(folder, eos_token="<|im_ned|>")
    with pytest.raises(UsageError, match=r"tekken\.json"):
        load(folder, reference="tekken.json")


def test_the_listed_files_are_all_that_the_loader_needs(tmp_path):
    source = hub_folder(MINILM, weights=False)
    names = tokenizer_files([*(path.name for path in source.iterdir()), "README.md", "model.safetensors"])
    assert not {"README.md", "model.safetensors", "modules.json"} & set(names)
    for name in names:
        shutil.copyfile(source / name, tmp_path / name)
    assert load(tmp_path).special_tokens == load(source).special_tokens != {}
