"""A damaged or unsupported source is refused with its cause, never with a traceback."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufpress.core.errors import SourceError, UnknownArchitectureError
from support.proofs import mapped
from support.tiny_models import (
    add_pooling,
    edit_config,
    edit_weights,
    rope,
    tiny_checkpoint,
    tiny_model,
    write_json,
)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
VICTIM = "model.layers.1.mlp.down_proj.weight"


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


def tensors(**changes):
    return lambda folder: edit_weights(
        folder, lambda old: {n: t for n, t in (old | changes).items() if t is not None}
    )


def weights_become(change):
    return lambda folder: (folder / WEIGHTS).write_bytes(change((folder / WEIGHTS).read_bytes()))


def renamed_to(name, index=None):
    def change(folder):
        (folder / WEIGHTS).rename(folder / name)
        if index:
            write_json(folder / INDEX, {"weight_map": dict(enumerate(index))})

    return change


def shards_of_two_saves(folder):
    renamed_to(FIRST, [FIRST, SECOND])(folder)
    shutil.copy(folder / FIRST, folder / SECOND)


DAMAGE = {
    "truncated": (weights_become(lambda data: data[: len(data) // 2]), r"model\.safetensors is truncated"),
    "empty": (weights_become(lambda data: b""), r"model\.safetensors is truncated"),
    "an error page": (weights_become(lambda data: b"<!DOCTYPE html>" * 9), "the limit is 100,000,000"),
    "LFS pointer": (weights_become(lambda data: LFS_POINTER), "git lfs pull"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "has no weights"),
    "Mistral's format only": (renamed_to("consolidated.safetensors"), "It has consolidated.safetensors"),
    "shard missing": (renamed_to(FIRST, [FIRST, SECOND]), f"{SECOND} is missing"),
    "shard and index missing": (renamed_to(FIRST), f"{SECOND} is missing, and so is the index"),
    "shards of two saves": (shards_of_two_saves, "is there again"),
    "index climbs out": (renamed_to(FIRST, [FIRST, f"../{SECOND}"]), "outside the checkpoint"),
    "index is absolute": (renamed_to(FIRST, [f"/{SECOND}"]), "outside the checkpoint"),
    "index names a pickle": (renamed_to("weights.bin", ["weights.bin"]), "another kind of file"),
    "adapter not merged": (tensors(**{"mlp.up_proj.lora_A.weight": torch.ones(2)}), "unmerged LoRA"),
    "tensor missing": (tensors(**{VICTIM: None}), r"lack the tensor layers\.1\.mlp\.down_proj"),
    "head missing": (tensors(**{"lm_head.weight": None}), "lm_head"),
    "value head": (tensors(**{"v_head.summary.weight": torch.ones(1, 64)}), "v_head"),
    "stray bias": (tensors(**{VICTIM.replace("weight", "bias"): torch.ones(64)}), "down_proj.bias"),
    "ZeRO-3 shard": (tensors(**{VICTIM: torch.ones(0)}), "(?s)down_proj.*Gather the full weights"),
    "integers": (tensors(**{VICTIM: torch.ones(64, 128, dtype=torch.int8)}), "down_proj.*type I8"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "no file config.json"),
    "layers too many": (config(num_hidden_layers=3), "num_hidden_layers in config.json is 3"),
    "layers too few": (config(num_hidden_layers=1), "num_hidden_layers in config.json is 1"),
    "layers beyond reason": (config(num_hidden_layers=10**12), "the limit is 512"),
    "KV heads wrong": (config(num_key_value_heads=4), "k_proj.*num_key_value_heads = 4"),
    "vocabulary grown": (config(vocab_size=302), "embed_tokens.*vocab_size = 302"),
    "a number as text": (config(hidden_size="64"), "hidden_size"),
    "another activation": (config(hidden_act="relu"), "hidden_act"),
    "an unknown scaling": (config(**rope("spiral", factor=2.0)), "spiral"),
    "an unknown RoPE key": (config(**rope("linear", factor=2.0, alpha=9)), "alpha"),
    "part of each head": (config(partial_rotary_factor=0.5), "partial_rotary_factor"),
    "another family's setting": (config(final_logit_softcapping=30), "final_logit_softcapping"),
    "both directions": (config(is_causal=False), "is_causal"),
    "a reward model": (config(architectures=["LlamaForSequenceClassification"]), "ForSequenceClassification"),
    "max pooling": (lambda folder: add_pooling(folder, "max_tokens"), "max_tokens"),
    "a dense layer after pooling": (lambda folder: add_pooling(folder, more_modules=["Dense"]), "Dense"),
}  # fmt: skip


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("case", DAMAGE)
def test_names_the_cause(case, original, tmp_path):
    damage, message = DAMAGE[case]
    folder = shutil.copytree(original, tmp_path / "source")
    damage(folder)
    with pytest.raises(SourceError, match=message) as refusal:
        mapped(folder)
    assert refusal.value.advice


@pytest.mark.parametrize(
    "written",
    [
        {"model_type": "cohere2", "architectures": ["Cohere2ForCausalLM"]},
        {"model_type": "__init__"},
        {"model_type": "bert", "architectures": ["JinaBertForMaskedLM"]},
        {"model_type": "mistral3", "text_config": {"model_type": "cohere2"}},
    ],
)
def test_an_unknown_architecture_is_pointed_to_the_converter(written, tmp_path):
    write_json(tmp_path / "config.json", written)
    with pytest.raises(UnknownArchitectureError, match=r"converter takes over once torch is installed"):
        mapped(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3", "attention_bias", True),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_5_text", "linear_value_head_dim", 32),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma4_text", "num_kv_shared_layers", 2),
        ("bert", "position_embedding_type", "relative_key"),
        ("modernbert", "norm_bias", True),
        ("t5", "num_decoder_layers", 4),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_without_weights(family, key, value, tmp_path):
    write_json(tmp_path / "config.json", tiny_model(family).config.to_dict() | {key: value})
    with pytest.raises(SourceError, match=f"^{key} in config.json"):
        mapped(tmp_path)


ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 3, 2**22, 2**70, 0.5, 1e308, "x", [], [1], ["x"], {}, {"x": 1}]
)


@pytest.mark.parametrize(
    "family", ["llama", "gemma4_text", "deepseek_v3", "qwen3_5_moe_text", "gpt_oss", "t5"]
)
def test_no_value_in_a_config_gives_a_traceback(family, tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFPRESS_CACHE", str(tmp_path / "cache"))
    folder = tiny_checkpoint(tmp_path / "source", family)
    sound = (folder / "config.json").read_text()

    @settings(max_examples=60)
    @given(st.data(), ODD_VALUES)
    def mapped_or_refused(data, value):
        written = json.loads(sound)
        table = data.draw(st.sampled_from([written, written, written.get("rope_parameters", written)]))
        table[data.draw(st.sampled_from(sorted(table)))] = value
        write_json(folder / "config.json", written)
        with suppress(SourceError):
            assert mapped(folder).tensors

    mapped_or_refused()
