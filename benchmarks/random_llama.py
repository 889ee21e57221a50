"""A BF16 Llama checkpoint with random weights and SmolLM2's tokenizer. Ten layers make 709M weights."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HIDDEN, HEADS, KV_HEADS, TOKENS = 2048, 8192, 32, 8, 49152
KV_WIDTH = WIDTH // HEADS * KV_HEADS
ENDS = {"model.embed_tokens": (TOKENS, WIDTH), "model.norm": (WIDTH,)}
LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": TOKENS,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
POOL = 1 << 27


def weight_count(layers):
    return int(sum(map(np.prod, ENDS.values())) + layers * sum(map(np.prod, LAYER.values())))


def write_checkpoint(folder: Path, layers: int) -> Path:
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    random = np.random.default_rng(0)
    # Drawing billions of numbers would take minutes, so each matrix is another stretch of one pool.
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(ml_dtypes.bfloat16)

    def draw(shape):
        start = random.integers(POOL - np.prod(shape))
        return (
            pool[start : start + np.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, pool.dtype)
        )

    shards = [ENDS, *({f"model.layers.{n}.{name}": LAYER[name] for name in LAYER} for n in range(layers))]
    index = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder
