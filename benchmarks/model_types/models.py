"""A tiny random model of any of transformers' classes, from its config's defaults."""

import re
from itertools import product
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from ggufpress.convert.mapping.families import maps_class
from support.tiny_models import VOCABULARY, add_tokenizer

from .own_settings import OWN_SETTINGS

MOST_WEIGHTS = 40_000_000
LAYERS = 4
# By the whole name of a setting. Only those that a config has, and that are set, are replaced.
SIZES = {
    "hidden_size|n_embd|d_model|dim|emb_dim|embedding_size|embed_dim|out_hidden_size|projection_dim": 64,
    "(.*_)?intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|hidden_dim|n_inner": 96,
    "num_hidden_layers|n_layers?|num_layers|num_decoder_layers|depth": LAYERS,
    "num_attention_heads|n_heads?|num_heads|linear_num_value_heads|index_n_heads": 4,
    "num_key_value_heads|n_kv_heads|kv_n_heads|linear_num_key_heads|num_global_key_value_heads": 2,
    "(.*_)?head_dim|d_kv|head_size|kv_channels|state_size|ssm_state_size|mamba_d_state": 16,
    "(q|kv)_lora_rank|hidden_size_per_layer_input": 32,
    "encoder_attention_heads|encoder_layers": 2,
    "rotary_dim|qk_rope_head_dim": 8,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts": 8,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    "n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups|num_dense_layers": 1,
    "vocab_size(_per_layer_input)?": VOCABULARY,
    "max_position_embeddings|n_positions|max_seq_len": 1024,
    "sliding_window|attention_chunk_size|local_attention": 48,
}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}


def shared_types(tree: Path) -> dict[str, str]:
    """By model type, the name of a class that `build` would take. One that predicts tokens is preferred.

    transformers also lists classes under further names, which a checkpoint that it saves never has.
    """
    code = (tree / "conversion/__init__.py").read_text()
    listed = set(re.findall(r'"(\w+)":', re.search(r"(?ms)^TEXT_MODEL_MAP.*?^}", code)[0]))
    found = {}
    tasks = ("FOR_CAUSAL_LM_", "FOR_MULTIMODAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "", "FOR_MASKED_LM_")
    for is_taken, task in product((lambda _, name: name in listed, maps_class), tasks):
        for model_type, name in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items():
            if (
                is_taken(model_type, name)
                and getattr(transformers, name).config_class.model_type == model_type
            ):
                found.setdefault(model_type, name)
    return dict(sorted(found.items()))


def tiny_settings(config: transformers.PreTrainedConfig) -> dict:
    defaults, settings = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in defaults.items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)]
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            settings[key] = tiny_settings(inner) | (
                {"model_type": inner.model_type} if inner.model_type else {}
            )
        elif sizes and type(value) is int and value > 0:
            settings[key] = sizes[-1]
        elif key in TOKEN_IDS and value is not None:
            settings[key] = TOKEN_IDS[key]
        elif isinstance(value, list) and len(value) == depth:
            settings[key] = _each_kind(value)
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings |= (
            {"num_key_value_heads": 4, "head_dim": 8}
            if "head_dim" in settings
            else {"num_key_value_heads": 4}
        )
        settings.pop("qk_head_dim", None)
    return settings | OWN_SETTINGS.get(config.model_type, {})


def _each_kind(by_layer: list) -> list:
    """The first layers, with the last of them of another kind if they would all be alike."""
    first, others = by_layer[:LAYERS], [kind for kind in by_layer if kind != by_layer[0]]
    return [*first[:-1], others[0]] if others and first == first[:1] * LAYERS else first


def write_checkpoint(class_name: str, folder: Path) -> Path:
    model_class = getattr(transformers, class_name)
    config_class = model_class.config_class
    config = config_class(**tiny_settings(config_class()))
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"the smallest model found has {count:,} weights")
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            # Large enough that a slip in the mapping shows. Vectors stay near their start, whatever that
            # means.
            if weights.ndim == 1:
                weights += 0.1 * torch.randn_like(weights)
            elif "A_log" not in name:
                weights.normal_(0, 0.7 * weights.shape[-1] ** -0.5 if weights.shape[-1] > 8 else 0.2)
        for name, ids in model.named_buffers():
            if name.endswith("tid2eid"):
                ids.copy_(torch.rand(len(ids), config.n_routed_experts).topk(ids.shape[1]).indices)
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return folder
