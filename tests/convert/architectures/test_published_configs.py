"""Configs at their real sizes, in the spellings and with the leftover keys that their makers published.

They are excerpts, and not all were compared with the published files.
"""

import json
import math
from dataclasses import dataclass

import pytest

from ggufpress.convert.mapping.families import map_model
from ggufpress.core.errors import SourceError
from ggufpress.reference.lengths import source_lengths
from ggufpress.validate.mapping.plan import plan_proof
from support.packed_models import compressed_tensors_config
from support.proofs import mapped
from support.shrunk import shrunk_checkpoint
from support.tiny_models import write_json

INT4 = compressed_tensors_config("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
KIMI = {
    "model_type": "kimi_k2",
    "hidden_size": 7168,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "ep_size": 1,
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 50000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 32.0,
        "beta_fast": 1.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
LONGROPE = {"type": "su", "long_factor": [2.0] * 48, "short_factor": [1.0] * 48}
MROPE = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
LATENT = {
    "first_k_dense_replace": 1,
    "head_dim": 64,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
}
QWEN4 = {"model_type": "qwen4_exp_text", "hidden_size": 2560, "num_hidden_layers": 48, "eos_token_id": 248044}
QWEN4 |= {"num_attention_heads": 24, "linear_num_value_heads": 48, "full_attention_interval": 4}
QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4, "indexer_head_dim": 128, "indexer_n_heads": 4}
QWEN4 |= {
    "indexer_kv_heads": 1,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "output_gate_type": "sigmoid",
}
QWEN4 |= {
    "partial_rotary_factor": 0.25,
    "rope_parameters": MROPE
    | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25, "rope_theta": 10000000},
}
GLM5 = {"model_type": "glm5_next_text", "head_dim": 0, "qk_head_dim": 256, "first_k_dense_replace": 3}
GLM5 |= {
    "layer_types": (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11 + ["linear_attention"]
}
GLM5 |= {"linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0}, "mhc": True}
GLM5 |= {
    "mla_use_nope": True,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "indexer_rope_interleave": True,
}
GLM5 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
INKLING = {"model_type": "inkling2_loop_text", "model_max_length": 1048576, "num_hidden_layers": 24}
INKLING |= {
    "local_layer_ids": [n for n in range(24) if n % 6 != 5],
    "n_shared_experts": 0,
    "intermediate_size": 1152,
}
INKLING |= {
    "loop_config": {"core_start": 6, "core_end": 18, "num_passes": 3, "gate_rank": 64, "is_varloop": False}
}
CONFIGS = {
    "qwen4_exp": {"text_config": QWEN4},
    "glm5_next": {"text_config": GLM5},
    "inkling2_loop": {"text_config": INKLING},
    "lfm3": {"max_position_embeddings": 262144},
    "deepseek_v4": {
        "expert_dtype": "fp4",
        "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "topk_method": "noaux_tc",
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1}
        | {"original_max_position_embeddings": 65536},
    },
    "qwen3_moe": {
        "use_qk_norm": True,
        "qkv_bias": False,
        "shared_expert_intermediate_size": 0,
        "norm_topk_prob": True,
    },
    "qwen3_vl": {
        "text_config": {"model_type": "qwen3_vl_text", "rope_scaling": MROPE, "rope_theta": 5000000}
    },
    "qwen3_vl_moe": {
        "text_config": {
            "model_type": "qwen3_vl_moe_text",
            "norm_topk_prob": True,
            "num_experts": 128,
            "rope_scaling": MROPE,
        },
        "vision_config": {"model_type": "qwen3_vl_moe", "deepstack_visual_indexes": [8, 16, 24]},
    },
    "qwen2_5_vl": {
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "sliding_window": 32768,
        "use_sliding_window": False,
    },
    "qwen3_next": {
        "full_attention_interval": 4,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "use_sliding_window": False,
    },
    "mistral3": {"text_config": {"model_type": "ministral3"}},
    "glm4_moe": {"attention_bias": True, "head_dim": 128, "partial_rotary_factor": 0.5, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | {"partial_rotary_factor": 1.0},
    "glm_moe_dsa": LATENT
    | {"rope_interleave": True, "indexer_rope_interleave": True, "scoring_func": "sigmoid"},
    "deepseek_v32": {
        "rope_scaling": KIMI["rope_scaling"],
        "moe_layer_freq": 1,
        "ep_size": 1,
        "num_nextn_predict_layers": 1,
    },
    "minimax_m2": {
        "rotary_dim": 64,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "use_mtp": True,
        "attn_type_list": [1] * 62,
        "num_hidden_layers": 62,
        "num_mtp_modules": 3,
        "mtp_transformer_layers": 1,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "MEMEM*EME",
        "num_hidden_layers": 9,
        "norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "rescale_prenorm_residual": True,
        "attention_head_dim": 128,
        "time_step_limit": [0.0, math.inf],
        "time_step_rank": 512,
        "mamba_ssm_cache_dtype": "float32",
        "sliding_window": None,
    },
    "lfm2": {
        "block_ff_dim": 6656,
        "block_mlp_init_scale": 1.0,
        "block_use_swiglu": True,
        "full_attn_idxs": [2, 5],
        "use_pos_enc": True,
        "block_norm_eps": 1e-5,
        "conv_use_xavier_init": True,
        "num_heads": 32,
        "tie_embedding": True,
    },
    "olmo2": {"rope_scaling": None, "rope_theta": 500000},
    "olmo3": {
        "rope_theta": 500000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "attention_factor": 1.2079,
            "original_max_position_embeddings": 8192,
        },
    },
    "llama4": {
        "text_config": {
            "model_type": "llama4_text",
            "max_position_embeddings": 10485760,
            "use_qk_norm": True,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 16.0,
                "high_freq_factor": 1.0,
                "low_freq_factor": 1.0,
                "original_max_position_embeddings": 8192,
            },
        }
    },
    "nomic_bert": {
        "activation_function": "swiglu",
        "n_embd": 768,
        "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None,
        "scale_attn_weights": True,
        "qkv_proj_bias": False,
    },
    "gpt_oss": {"experts_per_token": 4, "initial_context_length": 4096, "swiglu_limit": 7.0},
    "kimi_k2": KIMI,
    "qwen2": {
        "sliding_window": 32768,
        "use_sliding_window": False,
        "max_window_layers": 21,
        "use_mrope": False,
    },
    "smollm3": {"max_window_layers": 28, "pretraining_tp": 2, "no_rope_layer_interval": 4},
    "gemma2": {
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window_size": 4096,
        "cache_implementation": "hybrid",
    },
    "gemma3": {
        "text_config": {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    },
    "gemma3_text": {"rope_local_base_freq": 10000, "rope_theta": 1000000, "sliding_window_pattern": 6},
    "gemma4_text": {
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "expert_intermediate_size": None,
    },
    "phi3": {
        "max_position_embeddings": 131072,
        "sliding_window": 262144,
        "rope_scaling": LONGROPE,
        "full_attn_mod": 1,
    },
    "qwen3_5_moe_text": {
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
        },
    },
    "modernbert": {
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "global_attn_every_n_layers": 3,
        "layer_norm_eps": 1e-5,
        "position_embedding_type": "absolute",
        "classifier_pooling": "mean",
    },
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_passes_the_config_and_goes_on_to_the_weights(model_type, tmp_path):
    write_json(tmp_path / "config.json", CONFIGS[model_type] | {"model_type": model_type})
    with pytest.raises(SourceError, match="has no weights"):
        mapped(tmp_path)


@pytest.mark.parametrize("model_type", ["minimax_m2", "olmo3"])
def test_goes_on_through_tiny_weights(model_type, tmp_path):
    """As `make configs` does with whole files."""
    sizes = {"hidden_size": 4096, "intermediate_size": 1536, "num_hidden_layers": 62, "vocab_size": 100_000}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "eos_token_id": 99_000}
    sizes |= (
        {"head_dim": 128, "num_local_experts": 256, "bos_token_id": 99_001}
        if model_type == "minimax_m2"
        else {}
    )
    model = mapped(shrunk_checkpoint(tmp_path, sizes | CONFIGS[model_type] | {"model_type": model_type}))
    assert {tensor.name: tensor.shape for tensor in model.tensors}["blk.3.attn_k.weight"][0] == 2 * 128


@dataclass
class HeadersOnly:
    """A source whose files end, for a reader, where their tensor data would start."""

    starts: dict
    sizes: dict
    label = "headers"

    def read(self, name, offset=0, length=None):
        assert offset + (length or self.sizes[name]) <= len(self.starts[name])
        return self.starts[name][offset:][:length]

    def add(self, name, start, rest=0):
        self.starts[name], self.sizes[name] = start, len(start) + rest

    def add_shard(self, name, shapes):
        entries, offset = {}, 0
        for key, shape in shapes.items():
            dtype, size = ("I32", 4) if key.endswith(("_packed", "_shape")) else ("BF16", 2)
            span = [offset, offset := offset + size * math.prod(shape)]
            entries[f"language_model.{key}"] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        header = json.dumps(entries).encode()
        self.add(name, len(header).to_bytes(8, "little") + header, offset)


def kimi_layer(number):
    shapes = {
        "input_layernorm": [7168],
        "post_attention_layernorm": [7168],
        "self_attn.q_a_proj": [1536, 7168],
        "self_attn.q_a_layernorm": [1536],
        "self_attn.q_b_proj": [12288, 1536],
        "self_attn.kv_a_layernorm": [512],
        "self_attn.kv_a_proj_with_mqa": [576, 7168],
        "self_attn.kv_b_proj": [16384, 512],
        "self_attn.o_proj": [7168, 8192],
    }
    inner, dense = (2048, "mlp.shared_experts") if number else (18432, "mlp")
    matrices = {"gate_proj": [inner, 7168], "up_proj": [inner, 7168], "down_proj": [7168, inner]}
    shapes |= {f"{dense}.{name}": shape for name, shape in matrices.items()}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if number:
        shapes |= {"mlp.gate.weight": [384, 7168], "mlp.gate.e_score_correction_bias": [384]}
        for expert in range(384):
            for name, (rows, columns) in matrices.items():
                parts = {"packed": [rows, columns // 8], "scale": [rows, columns // 32], "shape": [2]}
                shapes |= {
                    f"mlp.experts.{expert}.{name}.weight_{part}": shape for part, shape in parts.items()
                }
    return {f"model.layers.{number}.{name}": shape for name, shape in shapes.items()}


def kimi_k25(layers):
    source, table = HeadersOnly({}, {}), [163840, 7168]
    text = KIMI | {"num_hidden_layers": layers, "quantization_config": INT4}
    source.add("config.json", json.dumps({"model_type": "kimi_k25", "text_config": text}).encode())
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": [7168]}
    for number, shapes in enumerate([*map(kimi_layer, range(layers)), ends], start=1):
        source.add_shard(f"model-{number:05}-of-{layers + 1:05}.safetensors", shapes)
    return source


def test_kimi_at_full_width_maps_from_headers_and_has_a_proof_that_fits():
    model = map_model(kimi_k25(layers=4))
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    assert shapes["blk.3.ffn_down_exps.weight"] == (384, 7168, 2048)
    assert [limit.description for limit in model.limits] == [
        "llama.cpp takes YaRN's beta_fast as 32.0, not 1.0."
    ]
    plan = plan_proof(model, source_lengths(kimi_k25(layers=4)), 12 << 30)
    assert (plan.fits, plan.disk < 2 << 30) == (True, True)
