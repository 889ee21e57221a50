"""Tiny vision models, each with the processor and the special tokens that its family has."""

from pathlib import Path

from .tiny_models import add_tokenizer, family_settings, randomized, write_json

QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
TOKENS = {
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
LFM_TOWER = TOWER | {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention", "conv"]}
INKLING_TOWER = TOWER | {"posemb_grid_size": 6, "projection_hidden_dim": 96, "text_hidden_size": 64}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 36}
QWEN_IMAGES = {"size": {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024}}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN3_IMAGES = ("Qwen2VL", QWEN_IMAGES | HALVES | {"patch_size": 16})
# The text model, the tower, and the image processor with its settings.
FAMILIES = {
    "qwen2_vl": (
        "qwen2_vl_text",
        QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64},
        ("Qwen2VL", QWEN_IMAGES),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl_text",
        QWEN_TOWER | {"fullatt_block_indexes": [1, 3], "depth": 4},
        ("Qwen2VL", QWEN_IMAGES),
    ),
    "qwen3_vl": ("qwen3_vl_text", QWEN3_TOWER | {"deepstack_visual_indexes": [1]}, QWEN3_IMAGES),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}, QWEN3_IMAGES),
    "qwen3_5": ("qwen3_5_text", QWEN3_TOWER, QWEN3_IMAGES),
    **{name: (f"{name}_text", QWEN3_TOWER, QWEN3_IMAGES) for name in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "glm5_next": ("glm5_next_text", QWEN_TOWER | {"projection_intermediate_size": 96}, ("Glm5Next", {})),
    "lfm3_vl": ("lfm3", LFM_TOWER, QWEN3_IMAGES),
    **{name: (f"{name}_text", INKLING_TOWER, ("Inkling2", {})) for name in ("inkling2", "inkling2_loop")},
    "gemma3": (
        "gemma3_text",
        TOWER | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        ("Gemma3", HALVES | {"size": {"height": 112, "width": 112}}),
    ),
    "gemma4": (
        "gemma4_text",
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
        ("Gemma4", {}),
    ),
    "mistral3": (
        "mistral",
        TOWER | {"head_dim": 16, "image_size": 1540, "patch_size": 14, "hidden_act": "silu"},
        ("Pixtral", {"size": {"longest_edge": 1540}, "patch_size": 14}),
    ),
}
ROWS = 304
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.content is string %}{{ m.content }}"
    "{% elif m.content %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def seeing_model(family, text=None, **vision_changes):
    import transformers

    text_type, tower, _ = FAMILIES[family]
    settings = {
        "model_type": text_type,
        "vocab_size": ROWS,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    settings |= {"vocab_size_per_layer_input": ROWS} if family == "gemma4" else {}
    settings |= {"unpadded_vocab_size": ROWS} if "inkling" in family else {}
    ids = {f"{name}_id": number for number, name in enumerate(TOKENS.get(family, QWEN_TOKENS), start=300)}
    if family in ("gemma3", "mistral3"):
        ids = {name.replace("_id", "_index"): number for name, number in ids.items()}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text or settings | family_settings(text_type, 64),
        vision_config=tower | vision_changes,
        **ids,
        **{"mm_tokens_per_image": 4} if family == "gemma3" else {},
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def seeing_checkpoint(folder, family, **vision_changes):
    randomized(seeing_model(family, **vision_changes), family).save_pretrained(folder)
    return add_processor(Path(folder), family)


def add_processor(folder, family):
    import transformers

    add_tokenizer(folder)
    named = TOKENS.get(family, QWEN_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(named.values()), special_tokens=True)
    image = {"gemma3": "<start_of_image>", "gemma4": "<|image|>", "mistral3": "[IMG]"}
    tokenizer.chat_template = TEMPLATE.replace(
        "IMAGE", image.get(family, "<|vision_start|><|image_pad|><|vision_end|>")
    )
    tokenizer.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=named).save_pretrained(
        folder
    )
    name, settings = FAMILIES[family][2]
    if name == "Inkling2":  # Its class needs torchvision.
        write_json(folder / "preprocessor_config.json", {"image_processor_type": "Inkling2ImageProcessor"})
    else:
        getattr(transformers, f"{name}ImageProcessorPil")(**settings).save_pretrained(folder)
    return folder
