"""A merged adapter computes what peft does with it unmerged, and other adapters are refused by name."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ggufpress.convert.lora import changed_tensors
from ggufpress.core.errors import SourceError
from ggufpress.measure.scratch_model import EXACT, write_scratch_model
from ggufpress.runtime.model import open_model
from support.adapters import save_adapter
from support.proofs import mapped, prove
from support.small_source import edit_json
from support.synthetic import with_tensor
from support.tiny_models import tiny_checkpoint

TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
BOTH_ENDS = ["embed_tokens", "lm_head", "q_proj"]
SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# The family, its settings, the adapter's, and whether the file has a head of its own.
ADAPTERS = {
    "LoRA": ("llama", TIED, {}, False),
    "rsLoRA": ("qwen3", UNTIED, {"use_rslora": True}, True),
    "DoRA": ("phi3", UNTIED, {"use_dora": True}, True),
    "DoRA on both ends": ("llama", TIED, {"use_dora": True, "target_modules": BOTH_ENDS}, True),
    "patterns": (
        "llama",
        TIED,
        {"rank_pattern": {"layers.1.mlp.*": 2}, "alpha_pattern": {"v_proj": 40}},
        False,
    ),
    "whole norms": ("gemma2", TIED, {"modules_to_save": ["input_layernorm"]}, False),
    "biases": ("qwen2", TIED, {"bias": "all"}, False),
    "inputs first": ("gpt2", TIED, {"use_dora": True}, False),
    "embedding alone": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}, True),
    "resized embedding alone": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "rows": 304}, True),
    "head alone": ("llama", TIED, {"modules_to_save": ["lm_head"]}, True),
    "both ends": ("llama", UNTIED, {"modules_to_save": BOTH_ENDS[:2], "rows": 304}, True),
    "kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "LoRA kept tied": (
        "llama",
        TIED,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        False,
    ),
    "LoRA on the embedding": ("llama", TIED, {"target_modules": ["embed_tokens"], "rows": 304}, True),
    "resized alone": ("llama", TIED, {"rows": 304}, False),
    "tokens": ("llama", TIED, {"trainable_token_indices": [1, 300], "rows": 304}, False),
    "tokens alone": (
        "llama",
        TIED,
        {"trainable_token_indices": [300], "rows": 301, "save": {"save_embedding_layers": False}},
        False,
    ),
    "tokens by table": (
        "llama",
        UNTIED,
        {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}},
        True,
    ),
    **{
        f"all of {family}": (family, UNTIED, {}, True)
        for family in ("qwen3_moe", "mixtral", "deepseek_v3", "qwen3_5_moe_text", "laguna")
    },
    "seven modules of experts": ("qwen3_moe", UNTIED, {"target_modules": SEVEN, "use_rslora": True}, True),
    "under other names": (
        "deepseek_v4",
        UNTIED,
        {"target_modules": ["q_b_proj"], "target_parameters": STACKS},
        True,
    ),
    "one stack": ("qwen3_moe", UNTIED, {"target_modules": [], "target_parameters": STACKS[1:]}, True),
    **{
        f"stacks of {family}": (family, UNTIED, {"target_modules": [], "target_parameters": STACKS}, True)
        for family in ("gpt_oss", "llama4_text", "granitemoehybrid", "inkling2_text")
    },
    "pickle": ("llama", TIED, {"save": {"safe_serialization": False}}, False),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_the_file_computes_what_the_trainers_own_model_does(case, tmp_path):
    family, changes, settings, has_head = ADAPTERS[case]
    folder = tmp_path / "adapter"
    trained = save_adapter(tiny_checkpoint(tmp_path / "base", family, **changes), folder, **settings)
    model, ids = mapped(folder), [5, 1, 77, 2, settings.get("rows", 300) - 1, 200]
    assert (model.head == "output.weight") == has_head
    write_scratch_model(model, {}, EXACT, tmp_path / "merged.gguf", 1)
    with open_model(tmp_path / "merged.gguf", threads=1, exact=True, context=256) as running:
        [logits] = running.logit_batches(ids)
    np.testing.assert_allclose(logits, trained(torch.tensor([ids])).logits[0].detach(), atol=0.02)
    check = prove(folder, tmp_path, model)
    assert (check.status, "against peft" in check.summary) == ("passed", True)


@pytest.mark.parametrize(("family", "module"), [("qwen3_moe", "mlp"), ("mixtral", "block_sparse_moe")])
def test_an_adapter_from_transformers_4_has_a_module_for_each_expert(family, module, tmp_path):
    base, folder = tiny_checkpoint(tmp_path / "base", family), tmp_path / "adapter"
    save_adapter(base, folder, target_modules=["q_proj"])
    factors, weights = load_file(folder / "adapter_model.safetensors"), load_file(base / "model.safetensors")
    for name in [name for name in weights if f".{module}." in name]:
        first, second = torch.randn(4, weights[name].shape[1]) / 20, torch.randn(len(weights[name]), 4) / 20
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{stem}.lora_A.weight": first, f"{stem}.lora_B.weight": second}
    save_file(factors, folder / "adapter_model.safetensors")
    model = mapped(folder)
    assert {"blk.1.ffn_gate_inp.weight", "blk.1.ffn_up_exps.weight"} < {
        t.name for t, _ in changed_tensors(model)
    }
    assert prove(folder, tmp_path, model).figures["kl"] < 1e-9


def test_the_proof_fails_a_merge_that_leaves_the_experts_out(tmp_path):
    save_adapter(base := tiny_checkpoint(tmp_path / "base", "qwen3_moe"), folder := tmp_path / "adapter")
    untrained = next(tensor for tensor in mapped(base).tensors if tensor.name == "blk.1.ffn_up_exps.weight")
    assert prove(folder, tmp_path, with_tensor(mapped(folder), untrained)).status == "failed"


def test_the_proof_fails_a_merge_at_another_scale(tmp_path):
    save_adapter(tiny_checkpoint(tmp_path / "base"), folder := tmp_path / "adapter", use_rslora=True)
    edit_json(folder / "adapter_config.json", use_rslora=False)
    wrong = mapped(folder)
    edit_json(folder / "adapter_config.json", use_rslora=True)
    assert prove(folder, tmp_path, wrong).status == "failed"


def test_an_adapter_that_is_merged_into_the_early_layers_only_fails(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", num_hidden_layers=12, tie_word_embeddings=True)
    settings = {"target_modules": ["v_proj"], "alpha_pattern": {"layers.5.*": 50}}
    save_adapter(base, folder := tmp_path / "adapter", rows=304, modules_to_save=["lm_head"], **settings)
    model = mapped(folder)
    assert prove(folder, tmp_path, model).status == "passed"
    for tensor in mapped(base).tensors:
        if tensor.name.startswith(("blk.10.", "blk.11.")):
            model = with_tensor(model, tensor)
    assert prove(folder, tmp_path, model).status == "failed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"next_years_idea": 3}, "next_years_idea"),
        ({"r": 16}, "the rank 16"),
        ({"use_dora": True}, "magnitudes"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": "/nowhere/base"}, "(?s)not here.*--base"),
        ({"base_model_name_or_path": "lab/Big-unsloth-bnb-4bit"}, "--base, probably lab/Big\\."),
    ],
)
def test_other_adapters_are_refused_by_name(change, message, tmp_path):
    save_adapter(tiny_checkpoint(tmp_path / "base"), folder := tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(SourceError, match=message):
        mapped(folder)


@pytest.mark.parametrize(
    ("change", "message"), [({"width": 128}, "does not fit"), ({"num_hidden_layers": 1}, "no place")]
)
def test_another_base_is_refused(change, message, tmp_path):
    save_adapter(tiny_checkpoint(tmp_path / "base"), tmp_path / "adapter")
    tiny_checkpoint(tmp_path / "base", **change)
    with pytest.raises(SourceError, match=message):
        mapped(tmp_path / "adapter")
