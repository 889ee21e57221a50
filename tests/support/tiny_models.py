"""Tiny random checkpoints of each family, made and saved by transformers, with unusual settings."""

import copy
import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from support.parts import ROOT

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 300
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def rope(rope_type="default", rope_theta=5000.0, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": rope_theta, **parameters}}


def family_settings(family, width):
    head = width // 4
    base = {
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
    }
    dense = base | {"intermediate_size": 2 * width}
    decoder = dense | {"num_key_value_heads": 2, "rms_norm_eps": 1e-4} | rope()
    wide_heads = decoder | {"head_dim": 2 * head}
    gemma = wide_heads | {"sliding_window": 48, "final_logit_softcapping": 20.0}
    two_ropes = {SLIDING: rope(rope_theta=700.0)["rope_parameters"], FULL: rope()["rope_parameters"]}
    proportional = rope("proportional", partial_rotary_factor=0.5)["rope_parameters"]
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    qwen35 = wide_heads | rope(partial_rotary_factor=0.5, mrope_section=[head // 4, head // 8, head // 8])
    qwen35 |= {"num_hidden_layers": 4, "rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 3}
    qwen35 |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
    qwen35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    encoder = dense | {"max_position_embeddings": 320, "layer_norm_eps": 1e-4}
    sections = wide_heads | rope(mrope_section=[head // 2, head // 4, head // 4])
    routed = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": width,
        "routed_scaling_factor": 1.7,
    }
    latent = decoder | routed | {"num_key_value_heads": 4, "q_lora_rank": width // 2, "kv_lora_rank": width}
    latent |= {"v_head_dim": head, "qk_nope_head_dim": 2 * head, "qk_rope_head_dim": head // 2}
    indexed = latent | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    indexed |= {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 1024}
    yarn = {"factor": 4.0, "original_max_position_embeddings": 256}
    mamba = {
        "mamba_num_heads": 8,
        "mamba_head_dim": head,
        "n_groups": 2,
        "ssm_state_size": 16,
        "head_dim": head,
    }
    qwen4 = {key: value for key, value in qwen35.items() if key != "intermediate_size"}
    qwen4 |= {"hc_count": 3, "hc_lowrank": width // 2, "output_gate_type": "sigmoid"}
    qwen4 |= {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 2 * head}
    qwen4 |= {"indexer_budget": 1024, "indexer_compress_ratio": 4}
    ngrams = {
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 2,
        "heads_per_ngram": 2,
    }
    qwen4_moe = (
        qwen4 | experts | ngrams | {"shared_expert_intermediate_size": 2 * width, "eos_token_id": [2, 0]}
    )
    inkling = base | routed | {"num_hidden_layers": 4, "layer_types": ["hybrid_sliding", "hybrid"] * 2}
    inkling |= {
        "num_key_value_heads": 2,
        "head_dim": head,
        "swa_head_dim": 2 * head,
        "sliding_window_size": 48,
    }
    inkling |= {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 1, "n_layers_per_attn_res_block": 2}
    inkling |= {
        "rel_extent": 80,
        "log_scaling_n_floor": 100,
        "qk_l2_clip_threshold": 3.0,
        "mlp_up_softcap": 2.0,
    }
    loop = {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_gate_rank": 8}
    compressed = ["compressed_sparse_attention", "heavily_compressed_attention"]
    hybrid = decoder | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_n_groups": 2}
    t5 = {"d_model": width, "d_kv": 2 * head, "d_ff": 2 * width, "num_layers": 3, "num_heads": 4}
    t5 |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 16, "decoder_start_token_id": 0}
    windows = wide_heads | {"num_hidden_layers": 4, "sliding_window": 48}
    return {
        "afmoe": windows | experts | {"route_scale": 1.7},
        "laguna": windows
        | experts
        | {"layer_types": [SLIDING, FULL] * 2, "num_attention_heads_per_layer": [6, 4] * 2}
        | {"moe_routed_scaling_factor": 1.7, "shared_expert_intermediate_size": 2 * width}
        | {
            "rope_parameters": two_ropes
            | {FULL: rope("yarn", beta_fast=8, partial_rotary_factor=0.5, **yarn)["rope_parameters"]}
        },
        "exaone4": decoder | {"sliding_window": None, "layer_types": [FULL] * 2},
        "solar_open": wide_heads | routed,
        "bamba": hybrid | {"attn_layer_indices": [1]},
        "granitemoehybrid": hybrid
        | {"layer_types": [LINEAR, FULL], "shared_intermediate_size": width, "attention_multiplier": 0.2}
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5},
        "camembert": encoder | {"type_vocab_size": 1, "pad_token_id": 1},
        "distilbert": {"dim": width, "n_layers": 2, "n_heads": 4, "hidden_dim": 2 * width},
        "t5": t5,
        "umt5": t5,
        "qwen4_text": qwen4 | {"intermediate_size": 2 * width},
        "qwen4_moe_text": qwen4_moe,
        "qwen4_exp_text": qwen4_moe,
        "inkling2_text": inkling,
        "inkling2_loop_text": inkling | loop,
        "lfm3": dense
        | {"num_hidden_layers": 4, "layer_types": ["conv", SLIDING, FULL, "conv"], "sliding_window": 48}
        | {
            "num_key_value_heads": 2,
            "head_dim": 2 * head,
            "rope_parameters": two_ropes | {FULL: proportional},
        },
        "deepseek_v4": base
        | routed
        | {"num_hidden_layers": 3, "layer_types": [SLIDING, *compressed], "num_hash_layers": 1}
        | {"head_dim": 2 * head, "qk_rope_head_dim": head, "q_lora_rank": width, "sliding_window": 48}
        | {
            "o_groups": 2,
            "o_lora_rank": width // 2,
            "index_n_heads": 8,
            "index_head_dim": 64,
            "index_topk": 256,
        }
        | {"swiglu_limit": 1.5, "rope_scaling": {"rope_type": "yarn", **yarn}},
        "glm5_next_text": {key: value for key, value in indexed.items() if key != "rope_parameters"}
        | {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL] * 2, "qk_rope_head_dim": 0, "index_kpool": 4}
        | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "swiglu_limit": 1.5}
        | {"linear_num_heads": 4, "linear_head_dim": head},
        "qwen2_vl_text": decoder | rope(mrope_section=[head // 4, head // 8, head // 8]),
        "qwen2_5_vl_text": decoder | rope(mrope_section=[head // 4, head // 8, head // 8]),
        "qwen3_vl_text": sections,
        "qwen3_vl_moe_text": sections | experts | {"moe_intermediate_size": 3 * width},
        "qwen3_next": qwen35
        | rope(partial_rotary_factor=0.5)
        | experts
        | {"shared_expert_intermediate_size": 2 * width},
        "ministral3": wide_heads
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **yarn),
        "glm4_moe": wide_heads
        | routed
        | rope(partial_rotary_factor=0.5)
        | {"attention_bias": True, "use_qk_norm": True},
        "glm4_moe_lite": latent,
        "deepseek_v32": indexed | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **yarn),
        "glm_moe_dsa": indexed,
        "minimax_m2": wide_heads
        | rope(partial_rotary_factor=0.5)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        "olmo2": decoder,
        "olmo3": decoder
        | {"num_hidden_layers": 4, "sliding_window": 48}
        | {
            "rope_parameters": {
                SLIDING: rope()["rope_parameters"],
                FULL: rope("yarn", **yarn)["rope_parameters"],
            }
        },
        "llama4_text": wide_heads
        | {"num_hidden_layers": 4, "intermediate_size_mlp": 3 * width}
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2},
        "lfm2": dense | rope() | {"num_key_value_heads": 2, "layer_types": ["conv", FULL], "norm_eps": 1e-4},
        "nemotron_h": {key: value for key, value in dense.items() if key != "num_hidden_layers"}
        | mamba
        | {"num_key_value_heads": 2, "layers_block_type": [LINEAR, "mlp", FULL, "mlp"]},
        "nomic_bert": encoder | rope(rope_theta=1000.0) | {"head_dim": head},
        "llama": wide_heads,
        "mistral": wide_heads | {"sliding_window": None},
        "mixtral": decoder | {"num_local_experts": 6, "num_experts_per_tok": 2},
        "smollm3": decoder | {"num_hidden_layers": 5},
        "granite": decoder
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
        | {"logits_scaling": 1.5},
        "qwen2": decoder,
        "qwen3": wide_heads,
        "qwen3_moe": wide_heads | experts | {"norm_topk_prob": True},
        "qwen3_5_text": qwen35,
        "qwen3_5_moe_text": {key: value for key, value in qwen35.items() if key != "intermediate_size"}
        | experts
        | {"shared_expert_intermediate_size": 2 * width},
        "gemma2": gemma | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 4.0},
        "gemma3_text": gemma
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 20}
        | {"rope_parameters": two_ropes | {FULL: rope("linear", factor=4.0)["rope_parameters"]}},
        "gemma4_text": gemma
        | {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2, "global_head_dim": 4 * head}
        | {"rope_parameters": two_ropes | {FULL: proportional}}
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 3, "use_double_wide_mlp": True},
        "gemma4_unified_text": gemma
        | {"layer_types": [SLIDING, FULL], "global_head_dim": 4 * head, "rope_parameters": two_ropes},
        "phi3": decoder | rope(partial_rotary_factor=0.75),
        "gpt2": {"n_embd": width, "n_layer": 2, "n_head": 4, "n_positions": 320, "n_inner": 3 * width}
        | {"layer_norm_epsilon": 1e-4},
        "gpt_oss": wide_heads
        | rope("yarn", factor=4.0, original_max_position_embeddings=256)
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 48},
        "deepseek_v3": decoder
        | rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=0.8, mscale_all_dim=0.8)
        | {"num_hidden_layers": 3, "num_key_value_heads": 4, "first_k_dense_replace": 1}
        | {"q_lora_rank": width // 2, "kv_lora_rank": width, "v_head_dim": head}
        | {"qk_nope_head_dim": 2 * head, "qk_rope_head_dim": head // 2, "moe_intermediate_size": width}
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        | {"n_shared_experts": 2, "routed_scaling_factor": 1.7},
        "bert": encoder | {"type_vocab_size": 3},
        "roberta": encoder | {"type_vocab_size": 1, "pad_token_id": 1},
        "xlm-roberta": encoder | {"type_vocab_size": 1, "pad_token_id": 2},
        "modernbert": dense
        | {"num_hidden_layers": 4, "local_attention": 40, "norm_eps": 1e-4, "rope_parameters": two_ropes}
        | {"cls_token_id": 1, "sep_token_id": 2},
    }[family]


def tiny_model(family="llama", *, vocab_size=VOCABULARY, width=64, head=None, seed=0, **changes):
    """`head` is the end of an Auto class's name, such as ForMaskedLM. K-quants need a width of 256."""
    import transformers

    settings = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": vocab_size}
    settings |= {"vocab_size_per_layer_input": vocab_size} if family == "gemma4_text" else {}
    if "inkling" in family:
        settings |= {"unpadded_vocab_size": vocab_size, "vocab_size": vocab_size + 20}
    config = transformers.AutoConfig.for_model(
        family, **copy.deepcopy(settings | family_settings(family, width) | changes)
    )
    if "_vl_" in family or family == "glm5_next_text":
        from .seeing_models import seeing_model  # transformers has no class for the text model alone.

        return randomized(seeing_model(family.removesuffix("_text"), config.to_dict()), family, seed)
    usual = "" if "bert" in family else "ForSeq2SeqLM" if "t5" in family else "ForCausalLM"
    model = getattr(transformers, f"AutoModel{usual if head is None else head}").from_config(config)
    return randomized(model, family, seed)


def randomized(model, family, seed=0):
    """Weights large enough, and norms uneven enough, that any slip in the mapping shows."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    stored_less_one = family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            values = (
                torch.rand(len(tensor), model.config.n_routed_experts, generator=generator).topk(2).indices
            )
        elif not tensor.is_floating_point():  # The constants of Qwen4's hash.
            continue
        elif not tensor.ndim:  # The bounds of Gemma 4's clipped matrices.
            values = torch.tensor(-2.0 if name.endswith("min") else 1.5)
        elif tensor.ndim > 1:
            inputs = tensor.shape[-2 if family == "gpt2" and ".h." in name else -1]
            values = noise / inputs**0.5 * (0.25 if "t5" in family and name.endswith(".q.weight") else 1)
            values *= 3 if "lm_head" in name and not family.startswith("gemma") else 1
            values = (
                noise * 0.02
                if family.startswith("gemma") and ("embed" in name or "lm_head" in name)
                else values
            )
        elif "bias" in name or "sinks" in name or "A_log" in name:
            values = 0.2 * noise
        else:
            values = 1 + 0.2 * noise
            values *= (
                0.5
                if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight"))
                else 1
            )
            values *= 15 if family.startswith("gemma") and name.endswith("model.norm.weight") else 1
            values -= 1 if stored_less_one and "linear_attn" not in name else 0
        tensor.copy_(values)
    return model.eval()


def tiny_checkpoint(folder, family="llama", *, dtype="float32", fused=False, **options):
    """A folder with a config, weights and a tokenizer. `fused` keeps experts as transformers holds them."""
    import torch

    model = tiny_model(family, **options).to(getattr(torch, dtype))
    model.save_pretrained(folder, save_original_format=not fused)
    add_tokenizer(folder)
    return Path(folder)


def add_tokenizer(folder):
    """A byte-level BPE of `VOCABULARY` tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(ROOT / "measure" / "texts" / "prose.txt")], trainer)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    roles = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    write_json(Path(folder, "tokenizer_config.json"), {"tokenizer_class": "PreTrainedTokenizerFast", **roles})


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_config(folder, remove=(), **changes):
    path = Path(folder, "config.json")
    write_json(
        path,
        {key: value for key, value in json.loads(path.read_text()).items() if key not in remove} | changes,
    )


def edit_weights(folder, change):
    """`change` gets the dictionary of torch tensors, and edits it or returns another."""
    from safetensors.torch import load_file, save_file

    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, path, metadata={"format": "pt"})


def add_pooling(folder, mode="mean_tokens", more_modules=()):
    """The files with which sentence-transformers makes a model an embedding model."""
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more_modules)]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds]
    write_json(Path(folder, "modules.json"), modules)
    write_json(
        Path(folder, "1_Pooling", "config.json"),
        {"pooling_mode_max_tokens": False, f"pooling_mode_{mode}": True},
    )


def with_prediction_layer(folder, family, width=64):
    """A model of one more layer, whose last is then made a prediction layer."""
    import torch

    is_qwen, generator = family.startswith("qwen"), torch.Generator().manual_seed(0)
    kinds = {"layer_types": [LINEAR, FULL, FULL]} if is_qwen or family == "glm5_next_text" else {}
    kinds |= {"ple_layer_ids": [1]} if family == "qwen4_moe_text" else {}
    kinds |= {"mlp_layer_types": ["dense", "sparse", "sparse"]} if family == "glm5_next_text" else {}
    tiny_checkpoint(folder, family, width=width, num_hidden_layers=3, **kinds)
    whole = json.loads((folder / "config.json").read_text())
    config = whole.get("text_config", whole)
    config |= {key: value[:2] for key, value in config.items() if "types" in key and isinstance(value, list)}
    config |= {"num_hidden_layers": 2, "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
    write_json(folder / "config.json", whole)
    shapes = {"eh_proj": (width, 2 * width)} | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
    if family.startswith("qwen4"):
        wide, rank, mixer = 3 * width, width // 2, "hyper_connection_mixer"
        shapes = {"fc_embedding": (width, width), "fc_hidden": (width, width), f"{mixer}.hc_norm": (wide,)}
        shapes |= {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (wide,)}
        shapes |= {
            f"{mixer}.input_mix_weight_down": (rank, wide),
            f"{mixer}.input_mix_weight_up": (wide, rank),
        }
    elif is_qwen:
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        shapes = dict(zip(names, shapes.values(), strict=True))

    def change(tensors):
        layer = next(filter(None, map(re.compile(r".*layers\.2(?=\.)").match, tensors)))[0]
        tensors = {
            name.replace(layer, "mtp.layers.0") if is_qwen else name: tensor
            for name, tensor in tensors.items()
            if not name.startswith(f"{layer}.hc_")
        }
        for name, shape in shapes.items():
            noise = torch.randn(shape, generator=generator)
            tensors[f"{'mtp' if is_qwen else layer}.{name}.weight"] = (
                noise / 11 if shape[1:] else 1 + noise / 5
            )
        return tensors

    edit_weights(folder, change)
    return folder
