"""The smallest model that carries a file's vocabulary, since llama-server refuses a file without tensors."""

from pathlib import Path

from ...core.files import writing
from ...formats.header import Header, Metadata, TensorInfo, encode_header, f32, lay_out, string, u32

WIDTH = 32
LAYER = {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
    **{f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")},
    **{f"ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
}
SETTINGS = {
    "general.architecture": string("llama"),
    "llama.attention.head_count": u32(1),
    "llama.attention.layer_norm_rms_epsilon": f32(1e-5),
    "llama.block_count": u32(1),
    "llama.context_length": u32(2048),
    "llama.embedding_length": u32(WIDTH),
    "llama.feed_forward_length": u32(WIDTH),
}


def write_stub(path: Path, metadata: Metadata) -> Path:
    """One layer whose weights are all zero, with the tokenizer's keys of `metadata`."""
    kept = {
        key: value for key, value in metadata.items() if key.startswith("tokenizer.") or key == "general.name"
    }
    shapes = {"token_embd": (len(kept["tokenizer.ggml.tokens"].data), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.0.{name}": shape for name, shape in LAYER.items()}
    tensors = lay_out(TensorInfo(f"{name}.weight", shape, "F32") for name, shape in shapes.items())
    header = Header(SETTINGS | kept, tensors)
    with writing(path), path.open("wb") as file:
        file.truncate(file.write(encode_header(header)) + header.data_size)
    return path
