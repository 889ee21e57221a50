"""A two-layer Llama with a small vocabulary and a chat template. A seed gives the same bytes anywhere."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [
    ("Ġ", "t"),
    ("h", "e"),
    ("Ġt", "he"),
    ("i", "n"),
    ("Ġ", "a"),
    ("e", "r"),
    ("Ġ", "1"),
    ("1", "2"),
    ("Ġ", "Ġ"),
]
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WIDTH, ROWS = 64, 288


def write_source(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": WIDTH,
        "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 1024,
        "num_attention_heads": 2, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "rope_theta": 50000.0, "tie_word_embeddings": True, "vocab_size": ROWS,
        "bos_token_id": 0, "eos_token_id": 2,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": 2, "temperature": 0.6, "top_k": 20})
    )
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage: en\n---\nA small model.\n")
    save_file(_weights(seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_tokenizer(folder):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **named})
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _weights(seed):
    random = np.random.RandomState(seed)  # Unlike the newer generators, its stream is frozen.
    shapes = {"embed_tokens": (ROWS, WIDTH), "norm": (WIDTH,)}
    for layer in range(2):
        parts = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
        parts |= {"mlp.gate_proj": (256, WIDTH), "mlp.up_proj": (256, WIDTH), "mlp.down_proj": (WIDTH, 256)}
        parts |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    return {
        f"model.{name}.weight": (random.randint(-128, 128, shape) / 512 + (len(shape) == 1)).astype(
            ml_dtypes.bfloat16
        )
        for name, shape in shapes.items()
    }
