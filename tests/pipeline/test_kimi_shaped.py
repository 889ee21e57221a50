"""A tiny checkpoint with everything that makes Kimi K2.5 hard, from a recipe to published shards."""

import json
import shutil

import pytest

from support.packed_models import tiny_kimi_k25
from support.press import contents, run, run_json, statuses
from support.small_source import TEMPLATE
from support.trained import byte_bpe, save_ranks
from support.vocabs import CLASSES

RANKS, SPECIAL_IDS, SURPLUS = 512, 258, 2


@pytest.mark.long
def test_it_is_trusted_by_hash_gated_split_and_published(tmp_path):
    source = tiny_kimi_k25(tmp_path / "kimi", vocab_size=RANKS + SPECIAL_IDS - SURPLUS)
    (source / "tokenizer.json").unlink()
    save_ranks(byte_bpe(size=RANKS, specials=()), source / "tiktoken.model")
    shutil.copyfile(CLASSES / "TikTokenTokenizer.py", source / "tokenization_kimi.py")
    named = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_start|>"]
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            RANKS + n: {"content": text, "special": True} for n, text in enumerate(named)
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    recipe = tmp_path / "kimi.toml"
    recipe.write_text('source = "kimi"\nquants = ["Q8_0", "Q4_K_M"]\nsplit_size = "120k"\n')
    arguments = ("publish", recipe, "--to", tmp_path / "place", "--out", tmp_path / "out")

    refusal = run(*arguments, expect=3).stderr
    recipe.write_text(recipe.read_text() + refusal[refusal.index("[trusted_code]") :])
    report = run_json(*arguments)["report"]

    assert {statuses(report)[name] for name in ("source_outputs", "read_back", "loads", "chat")} == {"passed"}
    held = contents(tmp_path / "place")
    shards = {
        name: len(data) for name, data in held.items() if name.endswith(".gguf") and "imatrix" not in name
    }
    assert all("-of-" in name and size <= 120_000 for name, size in shards.items())
    assert shards.keys() == set(report["files"])
    assert all(
        word in held["README.md"].decode() for word in ("already quantized", "vision", "reserved_token_769")
    )
