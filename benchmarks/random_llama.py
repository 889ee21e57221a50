"""A BF16 Llama checkpoint with random weights and SmolLM2's tokenizer. Ten layers make 709M weights."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HEAD, TOKENS = 2048, 64, 49152
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": TOKENS,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
POOL = 1 << 27


def shards_of(layers, width):
    """The shapes of the tensors in each file."""
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width // 4, width),
        "self_attn.v_proj": (width // 4, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (4 * width, width),
        "mlp.up_proj": (4 * width, width),
        "mlp.down_proj": (width, 4 * width),
    }
    ends = {"model.embed_tokens": (TOKENS, width), "model.norm": (width,)}
    return [ends, *({f"model.layers.{n}.{name}": layer[name] for name in layer} for n in range(layers))]


def weight_count(layers, width=WIDTH):
    return int(sum(np.prod(shape) for shard in shards_of(layers, width) for shape in shard.values()))


def write_checkpoint(folder: Path, layers: int, width: int = WIDTH) -> Path:
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    sizes |= {"num_attention_heads": width // HEAD, "num_key_value_heads": width // HEAD // 4}
    (folder / "config.json").write_text(json.dumps(CONFIG | sizes))
    random = np.random.default_rng(0)
    # Drawing billions of numbers would take minutes, so each matrix is another stretch of one pool.
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(ml_dtypes.bfloat16)

    def draw(shape):
        start = random.integers(POOL - np.prod(shape))
        return (
            pool[start : start + np.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, pool.dtype)
        )

    shards = shards_of(layers, width)
    index = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder
