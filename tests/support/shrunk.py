"""A tiny random checkpoint under a published config. Only its sizes, its counts and its token ids change."""

import re
from pathlib import Path

from ggufpress.convert.architectures.llama4 import EXPERTS_OF_MAVERICK
from support.seeing_models import FAMILIES, QWEN_TOKENS, ROWS, TOKENS, add_processor
from support.tiny_models import add_tokenizer, randomized, write_json

HEADS, EXPERTS, LAYERS = 4, 16, 8
WIDTH_KEYS = ("hidden_size", "n_embd", "block_dim", "conv_dim", "out_hidden_size")
HEAD_KEYS = ("num_attention_heads", "n_head", "num_heads", "linear_num_value_heads", "index_n_heads")
INNER_KEY = re.compile(r".*intermediate_size(_mlp)?|n_inner|block_ff_dim")


def shrunk(config, family):
    """The sizes of heads stay, as RoPE's settings depend on them."""
    small, layers = dict(config), config.get("num_hidden_layers") or config.get("depth")
    heads = config.get("num_attention_heads") or config.get("num_heads") or 1
    width = 256 if "head_dim" in config else HEADS * (config.get("hidden_size", 0) // heads)
    kept = min(LAYERS, layers) if "hybrid_override_pattern" in config else 4
    image_ids = {
        name.removesuffix("_token"): n for n, name in enumerate(TOKENS.get(family, QWEN_TOKENS), 300)
    }
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            small[key] = shrunk(value, family)
        elif key in WIDTH_KEYS:
            small[key] = width
        elif key in HEAD_KEYS:
            small[key] = HEADS
        elif key in ("num_key_value_heads", "linear_num_key_heads"):
            small[key] = HEADS if value == heads and key == "num_key_value_heads" else HEADS // 2
        elif key == "mamba_num_heads":
            small[key] = 2 * width // config["mamba_head_dim"]
        elif INNER_KEY.fullmatch(key) and value:
            small[key] = 96
        elif key in ("num_hidden_layers", "n_layer", "depth"):
            small[key] = kept
        elif key == "num_local_experts" and value == EXPERTS_OF_MAVERICK:
            continue
        elif key in ("num_experts", "num_local_experts", "n_routed_experts"):
            small[key] = 2 * EXPERTS if config.get("n_group", 1) > 1 else EXPERTS
        elif key.endswith("_indexes"):
            small[key] = [1, 3] if key.startswith("fullatt") else [0, 2]
        elif isinstance(value, list | str) and len(value) == layers and not key.endswith(("_act", "type")):
            small[key] = value[:kept]
        elif key == "vocab_size":
            small[key] = ROWS
        elif role := re.fullmatch(r"(.+)_token_(id|index)", key):
            small[key] = {"bos": 1, "eos": 2, **image_ids}.get(role[1], 0)
    if "out_hidden_size" in small.get("vision_config", ()):
        small["vision_config"]["out_hidden_size"] = small.get("text_config", small)["hidden_size"]
    return small


def shrunk_checkpoint(folder, config):
    """transformers makes the weights. The config is then written as it came, not as transformers saves it."""
    import torch
    import transformers

    family = config["model_type"]
    small = shrunk(config, family)
    write_json(Path(folder, "config.json"), small)
    loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    head = "ForImageTextToText" if "vision_config" in small else "" if "bert" in family else "ForCausalLM"
    model = getattr(transformers, f"AutoModel{head}").from_config(
        loaded, dtype=torch.float32, trust_remote_code=False
    )
    randomized(model, family).to(torch.bfloat16).save_pretrained(folder)
    Path(folder, "generation_config.json").unlink(missing_ok=True)
    if family in FAMILIES:
        add_processor(Path(folder), family)
    else:
        add_tokenizer(folder)
    write_json(Path(folder, "config.json"), small)
    return Path(folder)
