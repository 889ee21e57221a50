"""What some types need beyond the general sizes, to be like the models that their makers publish."""

SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
NO_GROUPING = {"num_key_value_heads": 4}
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
# llama.cpp takes a window only where the published model of that depth has one.
NO_WINDOW = {"sliding_window": 4096}
AS_DEEP_AS_32B = {"num_hidden_layers": 64, "layer_types": None}
FIRST_MAMBA = {"intermediate_size": 128, "time_step_rank": 4}
INDEXED = {"first_k_dense_replace": 3, "index_head_dim": 64}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}


def sections(*counts, share=1.0):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": share}
    return {"rope_parameters": rope | {"mrope_section": list(counts)}}


INKLING = {"unpadded_vocab_size": 300, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
INKLING |= {"sliding_window_size": 48, "n_layers_per_attn_res_block": 2}
QWEN4 = sections(2, 1, 1, share=0.5) | {"hc_lowrank": 16, "output_gate_type": "sigmoid"}
QWEN4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 64, "ngram_vocab_size_base": 500, "split_ngram_parts": 2}
NGRAMS |= {"eos_token_id": 2}
OWN_SETTINGS = {
    **dict.fromkeys(["olmoe", "stablelm"], NO_GROUPING),
    **dict.fromkeys(["hunyuan_v1_dense", "nemotron"], HEADS),
    **dict.fromkeys(["exaone4", "exaone4_5_text"], AS_DEEP_AS_32B),
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling2_vision": {"text_hidden_size": 64, "projection_hidden_dim": 96},
    "inkling2_loop_vision": {"text_hidden_size": 64, "projection_hidden_dim": 96},
    "qwen4_text": QWEN4,
    **dict.fromkeys(["qwen4_moe_text", "qwen4_exp_text"], QWEN4 | NGRAMS),
    "lfm3": {"layer_types": ["conv", SLIDING, FULL, "conv"]},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 32, "qk_rope_head_dim": 8, "index_head_dim": 64}
    | {"o_groups": 2, "o_lora_rank": 16, "rope_parameters": None, "partial_rotary_factor": 0.25},
    "glm5_next_text": {"linear_num_heads": 4, "index_head_dim": 64},
    **dict.fromkeys(["mamba", "falcon_mamba"], FIRST_MAMBA),
    **dict.fromkeys(
        ["qwen2_vl_text", "qwen2_5_vl_text", "paddleocr_vl_text", "glm_ocr_text"], sections(4, 2, 2)
    ),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_omni_moe_text"], sections(4, 2, 2)),
    **dict.fromkeys(
        ["qwen3_5_text", "qwen3_5_moe_text", "glm4v_text", "glm4v_moe_text"], sections(2, 1, 1, share=0.5)
    ),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], INDEXED),
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "bitnet": {"tie_word_embeddings": True},
    "deepseek_v2": EXPERTS | {"n_group": 1, "topk_group": 1},
    "dots1": EXPERTS
    | {"n_routed_experts": 8, "n_shared_experts": 1, "num_key_value_heads": 4, "scoring_func": "sigmoid"},
    "ernie4_5_moe": {"moe_num_shared_experts": 0},
    "eurobert": {"classifier_pooling": "mean"},
    "exaone_moe": NO_WINDOW | {"scoring_func": "sigmoid"},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 256},
    "falcon_h1": MAMBA | {"head_dim": 16, "mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 96},
    "hunyuan_v1_moe": HEADS
    | {"num_experts": 8, "moe_topk": 2, "moe_intermediate_size": [96] * 4, "num_shared_expert": [1] * 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", FULL] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "llama4_text": {"attention_chunk_size": 8192, "moe_layers": None},
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": [SLIDING, FULL] * 2},
    "mistral": {"sliding_window": None},
    "nemotron_h": {"mamba_num_heads": 8, "layers_block_type": ["linear_attention", "mlp", FULL, "mlp"]},
    "phi": NO_GROUPING | {"intermediate_size": 256},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": True},
}
