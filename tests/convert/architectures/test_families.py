"""Every family against transformers, in the real llama.cpp. A new architecture needs one row in `EXACT`."""

import re

import numpy as np
import pytest

from ggufpress.convert.mapping.families import supported_architectures
from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.convert.quantize.write import write_files
from ggufpress.core.errors import SourceError
from ggufpress.formats.header import Header
from ggufpress.formats.mapped import predicts_tokens
from ggufpress.measure.scratch_model import bare_vocabulary
from ggufpress.runtime.model import open_model
from support.proofs import mapped, prove
from support.tiny_models import (
    FULL,
    LINEAR,
    SLIDING,
    add_pooling,
    edit_config,
    edit_weights,
    rope,
    tiny_checkpoint,
    tiny_model,
)

# ggml's GELU comes from a table of 16-bit floats.
TIGHT, GELU, GEMMA4, DEEP = 1e-9, 1e-6, 5e-6, 1e-5
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"long_factor": [1 + n / 2 for n in range(16)], "short_factor": [1 + n / 20 for n in range(16)]}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None}
GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
NO_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
SHORT = {"width": 32, "max_position_embeddings": 64}
BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
PHI3_LONG = {"width": 128, "original_max_position_embeddings": 256} | rope("longrope", **LONGROPE)
NEMOTRON_EXPERTS = {"layers_block_type": [LINEAR, "moe", FULL], "moe_latent_size": 32}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 96}
LAST_SHARES = {"indexer_types": ["full"] * 3 + ["shared"], "layer_types": [LINEAR, LINEAR, FULL, FULL]}
EXAONE_WINDOWS = {"num_hidden_layers": 64, "sliding_window": 20, "layer_types": None}
GRANITE_DENSE = {"num_local_experts": 0, "position_embedding_type": "rope"}
RERANKER = {"head": "ForSequenceClassification", "num_labels": 1}

EXACT = {
    "llama": ("llama", {}, TIGHT),
    "llama tied, with biases": ("llama", BIASES | {"tie_word_embeddings": True}, TIGHT),
    "llama linear": ("llama", rope("linear", factor=3.0), TIGHT),
    "llama llama3": ("llama", rope("llama3", low_freq_factor=1.5, high_freq_factor=6.0, **YARN), TIGHT),
    "llama yarn": ("llama", rope("yarn", attention_factor=1.3, **YARN), TIGHT),
    "llama yarn, folded": ("llama", rope("yarn", beta_fast=8, beta_slow=2, truncate=False, **YARN), TIGHT),
    "llama proportional": ("llama", rope("proportional", partial_rotary_factor=0.5, factor=2.0), TIGHT),
    "mistral": ("mistral", {"dtype": "bfloat16"}, TIGHT),
    "mixtral": ("mixtral", {}, TIGHT),
    "mixtral fused": ("mixtral", {"fused": True}, TIGHT),
    "smollm3": ("smollm3", {}, TIGHT),
    "granite": ("granite", {"dtype": "float16"}, TIGHT),
    "qwen2": ("qwen2", rope("yarn", **YARN), TIGHT),
    "qwen3": ("qwen3", {}, TIGHT),
    "qwen3_moe": ("qwen3_moe", {}, TIGHT),
    "qwen3_moe fused": ("qwen3_moe", {"fused": True}, TIGHT),
    "qwen3_5": ("qwen3_5_text", {}, TIGHT),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"layer_types": [FULL, LINEAR, LINEAR, FULL]}, TIGHT),
    **{name: (f"{name}_text", {}, TIGHT) for name in ("qwen3_vl", "qwen3_vl_moe")},
    **{name: (name, {}, TIGHT) for name in ("qwen3_next", "ministral3", "olmo2", "olmo3", "lfm2")},
    **{name: (name, {}, TIGHT) for name in ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v32")},
    **{name: (name, {}, TIGHT) for name in ("minimax_m2", "nemotron_h")},
    **{name: (f"{name}_text", {}, TIGHT) for name in ("qwen4", "qwen4_moe", "qwen4_exp", "glm5_next")},
    **{name: (f"{name}_text", {}, TIGHT) for name in ("inkling2", "inkling2_loop")},
    **{name: (name, {}, TIGHT) for name in ("lfm3", "deepseek_v4")},
    **{
        f"{family} in transformers' names": (family, {"fused": True}, TIGHT)
        for family in ("qwen4_moe_text", "glm5_next_text", "inkling2_loop_text", "deepseek_v4")
    },
    "lfm3 without later norms": ("lfm3", {"use_sandwich_norm": False}, TIGHT),
    "qwen4 choosing": ("qwen4_text", {"indexer_budget": 400}, 1e-5),
    "deepseek_v4 choosing": ("deepseek_v4", {"index_topk": 100}, 1e-5),
    "glm5_next choosing": ("glm5_next_text", {"index_topk": 400} | LAST_SHARES, 1e-5),
    **{name: (name, {}, TIGHT) for name in ("afmoe", "laguna", "exaone4", "solar_open", "bamba")},
    "afmoe with muP, tied": ("afmoe", {"mup_enabled": True, "tie_word_embeddings": True}, TIGHT),
    "afmoe tied": ("afmoe", {"tie_word_embeddings": True}, TIGHT),
    "laguna without windows": ("laguna", {"layer_types": [FULL] * 4, "gating": "per-element"}, TIGHT),
    "exaone4 as deep as 32B": ("exaone4", SHORT | EXAONE_WINDOWS, DEEP),
    "granitemoehybrid": ("granitemoehybrid", {}, TIGHT),
    "granitemoehybrid fused": ("granitemoehybrid", {"fused": True}, TIGHT),
    "granitemoehybrid dense": ("granitemoehybrid", GRANITE_DENSE, TIGHT),
    **{name: (name, {}, GELU) for name in ("camembert", "distilbert", "umt5")},
    "distilbert with a masked-LM head": ("distilbert", {"head": "ForMaskedLM"}, GELU),
    "llama4": ("llama4_text", {}, TIGHT),
    "llama4 with two experts a token": ("llama4_text", {"num_experts_per_tok": 2}, TIGHT),
    "glm_moe_dsa choosing": ("glm_moe_dsa", {"index_topk": 400, "indexer_types": ["full", "shared"]}, 1e-5),
    "deepseek_v32 choosing": ("deepseek_v32", {"index_topk": 400}, 1e-5),
    "nemotron_h with experts": ("nemotron_h", NEMOTRON_EXPERTS, TIGHT),
    "nomic_bert": ("nomic_bert", {}, GELU),
    "gemma2": ("gemma2", {}, GELU),
    "gemma2 without caps": ("gemma2", NO_CAPS, GELU),
    "gemma2 as deep as 27B": ("gemma2", SHORT | {"num_hidden_layers": 46}, DEEP),
    "gemma3": ("gemma3_text", {}, GELU),
    "gemma3 in another pattern": ("gemma3_text", {"layer_types": [FULL, SLIDING, SLIDING] * 2}, GELU),
    "gemma3 as deep as 27B": ("gemma3_text", SHORT | {"num_hidden_layers": 62}, DEEP),
    "gemma4": ("gemma4_text", {}, GEMMA4),
    "gemma4 large": ("gemma4_text", GEMMA4_LARGE, GEMMA4),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS, GEMMA4),
    "gemma4_unified": ("gemma4_unified_text", {}, GEMMA4),
    "phi3": ("phi3", {}, TIGHT),
    "gpt2": ("gpt2", {}, GELU),
    "gpt2 scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, GELU),
    "gpt2 untied, unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}, GELU),
    "gpt_oss": ("gpt_oss", {}, TIGHT),
    "deepseek_v3": ("deepseek_v3", {}, TIGHT),
    "deepseek_v3 plain": (
        "deepseek_v3",
        rope("yarn", **YARN) | {"q_lora_rank": None, "rope_interleave": False, "fused": True}
        | {"n_group": 2, "topk_group": 2, "norm_topk_prob": False},
        TIGHT,
    ),
    "bert": ("bert", {}, GELU),
    "bert with a masked-LM head": ("bert", {"head": "ForMaskedLM"}, GELU),
    "roberta": ("roberta", {"head": "ForMaskedLM"}, GELU),
    "xlm_roberta": ("xlm-roberta", RERANKER, 2e-3),
    "modernbert": ("modernbert", {"head": "ForMaskedLM"}, GELU),
    "modernbert reranker": ("modernbert", RERANKER | {"hidden_activation": "silu", "num_labels": 3}, 1e-4),
    "t5": ("t5", {}, TIGHT),
    "t5 gated": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, GELU),
    "t5 encoder": ("t5", {"head": "ForTextEncoding"}, GELU),
}  # fmt: skip

# llama.cpp cannot honour these. The last number is the length up to which the two agree.
LIMITED = {
    **{name: (f"{name}_text", {}, "rms_norm_eps", 0) for name in ("qwen2_vl", "qwen2_5_vl")},
    "mistral": ("mistral", {"sliding_window": 600}, "sliding_window", 600),
    "qwen2": ("qwen2", WINDOW, "sliding_window", 40),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers", 0),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob", 0),
    "gpt_oss": ("gpt_oss", rope("yarn", truncate=False, **YARN), "yarn", 0),
    "gpt_oss clamp": ("gpt_oss", {"swiglu_limit": 1.0}, "swiglu_limit", 0),
    "deepseek_v3": ("deepseek_v3", rope("yarn", beta_fast=1, mscale=1, mscale_all_dim=1, **YARN), "yarn", 0),
    "llama longrope": ("llama", rope("longrope", **YARN, **LONGROPE), "longrope", 0),
    "phi3": ("phi3", PHI3_LONG, "longrope", 0),
    "bert": ("bert", RERANKER, "token_types", 0),
    "t5": ("t5", {"relative_attention_max_distance": 40}, "relative_attention_max_distance", 4),
}  # fmt: skip

# These share their whole mapping with a family above, and are proved in test_saved_forms.py or by
# `make coverage`.
ALIASES = {"kimi_k2", "kimi_k25", "mistral3", "lfm3_vl", "exaone4_5", "qwen3_asr"}
ALIASES |= {"qwen2_audio", "audioflamingo3", "voxtral"}


def error(figures, prefix=""):
    if f"{prefix}token_cosine" in figures:
        return 1 - figures[f"{prefix}token_cosine"]
    return figures.get(f"{prefix}kl", figures.get(f"{prefix}score_difference"))


def test_every_architecture_has_a_row():
    assert set(supported_architectures()) - ALIASES <= {*EXACT, *LIMITED}


@pytest.mark.parametrize("case", EXACT)
def test_gives_the_outputs_of_transformers(case, tmp_path):
    family, settings, bound = EXACT[case]
    check = prove(tiny_checkpoint(tmp_path / "source", family, **settings), tmp_path)
    assert check.status == "passed", check.summary
    assert error(check.figures) < bound
    assert check.figures["unread_tensors"] == []


@pytest.mark.parametrize("case", LIMITED)
def test_an_ignored_setting_is_measured(case, tmp_path):
    family, settings, name, length = LIMITED[case]
    check = prove(tiny_checkpoint(tmp_path / "source", family, **settings), tmp_path)
    assert check.status == "limited", check.summary
    assert error(check.figures) < (2e-3 if family == "bert" else TIGHT)
    assert error(check.figures, "true_") > max(1e-4, 10 * error(check.figures))
    [limit] = check.limits
    assert limit.name == name
    stated = float(re.search(r"(?:KL|scores) of up to ([\d.e-]+\d)", limit.description)[1])
    assert stated >= error(check.figures, "true_") and not limit.material  # The weights are random.
    assert (f"up to {length} tokens" in limit.description) == bool(length)


def test_dynamic_rope_agrees_within_the_trained_length(tmp_path):
    check = prove(tiny_checkpoint(tmp_path / "source", **rope("dynamic", factor=2.0)), tmp_path)
    assert check.status == "limited"
    assert check.figures["true_kl"] < TIGHT
    assert "up to 1,024 tokens" in check.limits[0].description


@pytest.mark.parametrize(("family", "mode"), [("bert", "cls_token"), ("qwen3", "lasttoken")])
def test_pools_as_sentence_transformers_does(family, mode, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", family, head="")
    add_pooling(folder, mode, ["Normalize"])
    assert mapped(folder).setting("pooling_type") == {"cls_token": 2, "lasttoken": 3}[mode]
    assert prove(folder, tmp_path).figures["cosine"] > 1 - GELU


@pytest.mark.parametrize("name", sorted(set(supported_architectures()) - ALIASES))
def test_q4_k_m_loads_and_runs(name, tmp_path):
    family, settings, *_ = (LIMITED | EXACT)[name]
    model = mapped(tiny_checkpoint(tmp_path / "source", family, **settings | {"width": 256}))
    tensors = plan_types(model, [Mix("Q4_K_M", "Q4_K_M")])["Q4_K_M"]
    assert "Q4_K" in {tensor.type for tensor in tensors}
    path = tmp_path / "tiny.gguf"
    write_files(
        model, {path: Header(bare_vocabulary(model) | model.metadata, tensors)}, threads=1, kernels="ggml"
    )
    with open_model(path, threads=1, exact=False, context=32) as running:
        first, second = (
            next(running.logit_batches(ids)) if predicts_tokens(model.kind) else running.pooled(ids)
            for ids in ([5, 6, 7, 8], [9, 6, 7, 8])
        )
    assert np.isfinite(first).all()
    assert not np.allclose(first, second)


@pytest.mark.parametrize(
    ("written", "context"),
    [
        ({}, 4096),
        ({"original_max_position_embeddings": 512}, 2048),
        ({"original_max_position_embeddings": 128}, 1024),
    ],
)
def test_a_pasted_yarn_block_stretches_the_context(written, context, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "qwen2")
    edit_config(
        folder,
        remove=["rope_parameters"],
        rope_theta=5000.0,
        rope_scaling={"type": "yarn", "factor": 4.0, **written},
    )
    assert mapped(folder).setting("context_length") == context
    assert f"positions up to {context - 1:,}" in prove(folder, tmp_path).summary


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen4_text", {"output_gate_type": None}, 'output_gate_type.*only with "sigmoid"'),
        ("qwen4_moe_text", {"ple_layer_ids": [1, 2]}, "one table of n-grams"),
        ("exaone4", {"sliding_window": 48, "layer_types": [SLIDING, FULL]}, "if it has 64 layers"),
        ("afmoe", {"global_attn_every_n_layers": 2}, "only in every 4th layer"),
        ("lfm3", {"layer_types": ["conv", FULL] * 2}, "both sliding and full"),
        ("deepseek_v4", {"layer_types": [SLIDING] * 3}, "crashes without"),
        ("distilbert", RERANKER, "ForSequenceClassification head"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused_by_name(family, settings, message, tmp_path):
    with pytest.raises(SourceError, match=message):
        mapped(tiny_checkpoint(tmp_path, family, **settings))


def test_a_llama_whose_layers_differ_in_size(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", num_hidden_layers=3)
    sizes = {"intermediate_size": 96, "num_key_value_heads": 1}
    narrow = tiny_model(num_hidden_layers=3, seed=1, **sizes).state_dict()
    edit_weights(folder, lambda tensors: tensors | {name: t for name, t in narrow.items() if ".1." in name})
    edit_config(folder, per_layer_config={"1": sizes})
    model = mapped(folder)
    assert model.setting("feed_forward_length") == (128, 96, 128)
    assert prove(folder, tmp_path, model).figures["kl"] < TIGHT
