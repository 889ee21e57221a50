"""A repository's own tokenizer class: trust, isolation, and classes written for transformers 4."""

import hashlib
import shutil
import tomllib

import pytest
from tokenizers import Tokenizer, processors

from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.core.errors import SourceError, UntrustedCodeError
from ggufpress.core.source import FolderFiles
from ggufpress.recipes.tokenizer_table import TokenizerTable
from ggufpress.text.engines import classes
from ggufpress.text.load import open_tokenizer
from ggufpress.text.trust import Trust
from support import trained
from support.parts import MINILM, hub_folder
from support.vocabs import CLASSES, edit_json, failures, limits_of, open_vocab


def with_class(folder, name, **config):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(CLASSES / f"{name}.py", folder / "own.py")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [f"own.{name}", None]}, **config)
    return folder


def load(folder, trust):
    with open_tokenizer(FolderFiles(folder), TokenizerTable(), trust) as tokenizer:
        return tokenizer.notes


@pytest.fixture(scope="module")
def kimi_like():
    return trained.byte_bpe(BY_NAME["kimi-k2"].patterns, size=1500, specials=())


@pytest.fixture
def marked(tmp_path):
    """Its code leaves a mark when it runs, and then fails with what it sees of a Hub token."""
    folder = trained.save(
        trained.byte_bpe(size=300), tmp_path / "model", auto_map={"AutoTokenizer": [None, "own.Own"]}
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom .sibling import Own\n")
    (folder / "sibling.py").write_text(
        "import os\nraise RuntimeError(f'token: {os.environ.get(\"HF_TOKEN\")}')\n"
    )
    (folder / "modeling.py").write_text("")
    return folder


def pins(folder, *names):
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}


def test_untrusted_code_does_not_run_and_the_refusal_gives_the_lines_to_add(marked):
    with pytest.raises(UntrustedCodeError, match="--trust-remote-code") as refusal:
        load(marked, Trust())
    lines = tomllib.loads(refusal.value.advice.partition("\n\n")[2])
    assert lines == {"trusted_code": pins(marked, "own.py", "sibling.py")}
    assert not (marked.parent / "ran").exists()


def test_every_imported_file_needs_trust_and_needs_it_again_when_changed(marked):
    with pytest.raises(UntrustedCodeError, match=r"sibling\.py is not trusted"):
        load(marked, Trust(pinned=pins(marked, "own.py")))
    trust = Trust(pinned=pins(marked, "own.py", "sibling.py"))
    (marked / "sibling.py").write_text("Own = None\n")
    with pytest.raises(UntrustedCodeError, match=r"sibling\.py has changed"):
        load(marked, trust)
    assert not (marked.parent / "ran").exists()


def test_pinned_code_runs_without_a_hub_token_and_its_failure_is_no_reason_to_fall_back(marked, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with pytest.raises(SourceError, match="token: None"):
        load(marked, Trust(pinned=pins(marked, "own.py", "sibling.py")))
    assert (marked.parent / "ran").exists()


def test_code_has_a_time_limit(marked, monkeypatch):
    monkeypatch.setattr(classes, "SECONDS_A_CALL", 0.2)
    (marked / "own.py").write_text("import time\ntime.sleep(600)\n")
    with pytest.raises(SourceError, match="did not finish"):
        load(marked, Trust(everything=True))


def test_missing_code_is_named_and_a_recipe_can_do_without_it(marked):
    (marked / "own.py").unlink()
    with pytest.raises(SourceError, match=r"no file own\.py"):
        load(marked, Trust(everything=True))
    with open_vocab(marked, marked, reference="tokenizer.json") as vocab:
        assert "as the recipe asks" in vocab.tokenizer.notes[0]


def test_a_tiktoken_class_beats_a_conversion_that_lost_its_regex(kimi_like, tmp_path):
    decoder = {"1500": {"content": "[BOS]", "special": True}, "1501": {"content": "<tool>", "special": False}}
    folder = with_class(
        tmp_path / "model", "TikTokenTokenizer", added_tokens_decoder=decoder, bos_token="[BOS]"
    )
    trained.save_ranks(kimi_like, folder / "tiktoken.model")
    lossy = Tokenizer.from_str(kimi_like.to_str())
    lossy.pre_tokenizer = trained.splitter(*BY_NAME["gpt-2"].patterns)
    trained.save(lossy, folder)
    with open_vocab(folder, tmp_path, trusted=True) as vocab:
        tokenizer = vocab.tokenizer
        assert tokenizer.reference == "TikTokenTokenizer" and not tokenizer.overrides_chat
        assert "the fast conversion gives" in tokenizer.notes[0] and "% more tokens on" in tokenizer.notes[0]
        assert tokenizer.encode(["[BOS]<tool><|reserved_token_1502|>"]) == [[1500, 1501, 1502]]
        assert tokenizer.encode(["[BOS]<tool>"], parse_special=False)[0][-2:] == [
            tokenizer.token_id("]"),
            1501,
        ]
        choice = vocab.choose(rows=1756)
        checks = vocab.check(choice.metadata)
    assert (
        "'<|reserved_token_1757|>'" in choice.notes[0]
        and len(choice.metadata["tokenizer.ggml.tokens"].data) == 1756
    )
    assert choice.metadata["ggufpress.tokenizer.regexes"].data[0].startswith(r"[\p{Han}]+|")
    assert not failures(checks) and "dropped_tokens" in limits_of(checks)


def test_a_sentencepiece_class_gives_way_to_an_equal_file_but_keeps_its_chat(tmp_path):
    folder = with_class(tmp_path / "model", "SentencePieceTokenizer", add_bos_token=True)
    model = trained.sentencepiece_model()
    (folder / "tokenizer.model").write_bytes(model)
    fast = trained.sentencepiece_as_json(model)
    fast.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    trained.save(fast, folder)
    with open_vocab(folder, tmp_path, trusted=True) as vocab:
        tokenizer = vocab.tokenizer
        assert tokenizer.reference == "tokenizer.json" and "on every probe" in tokenizer.notes[0]
        chats = [{"conversation": [{"role": "user", "content": "Hi"}]}, {"conversation": [{}]}]
        assert tokenizer.overrides_chat and tokenizer.render_override(chats) == ["[USER] Hi\n", None]


def test_a_class_in_pure_python_gives_its_merges_and_regex(tmp_path):
    (pattern,) = BY_NAME["gpt-2"].patterns
    folder = with_class(tmp_path / "model", "MergesTokenizer", pattern=pattern, eos_token="<|endoftext|>")
    trained.byte_bpe([pattern], size=500, specials=()).model.save(str(folder))
    with open_vocab(folder, tmp_path, trusted=True) as vocab:
        metadata = vocab.choose().metadata
        assert not failures(vocab.check(metadata))
    assert (
        metadata["tokenizer.ggml.pre"].data == "gpt-2" and metadata["tokenizer.ggml.eos_token_id"].data == 500
    )


@pytest.mark.parametrize("lower_case", [True, False])
def test_a_class_in_pure_python_gives_its_word_pieces_and_fails_on_rare_input(tmp_path, lower_case):
    folder = with_class(tmp_path / "model", "PiecesTokenizer", do_lower_case=lower_case)
    shutil.copyfile(hub_folder(MINILM, weights=False) / "vocab.txt", folder / "vocab.txt")
    with open_vocab(folder, tmp_path, trusted=True) as vocab:
        assert vocab.tokenizer.reference == "PiecesTokenizer"
        assert vocab.tokenizer.definition.normalizer("NFC")
        metadata = vocab.choose().metadata
        failed = failures(vocab.check(metadata))
    assert metadata["tokenizer.ggml.normalizer.lowercase"].data == lower_case
    # No file makes llama.cpp drop unassigned characters as this class does.
    assert failed.keys() == {"token_ids"}
    assert (failed["token_ids"].effect, failed["token_ids"].repairable) == ("rare", False)
