"""The smallest model that carries a file's vocabulary, and that says whatever it is told to.

A server refuses a file without tensors. This one is a GPT-2 whose layer and token embeddings are all zero,
so that its next token depends on nothing but a row of its position embeddings.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from ...core.files import writing
from ...formats.header import Header, Metadata, TensorInfo, encode_header, f32, lay_out, string, u32
from ...runtime.ggml import Floats

WIDTH, CONTEXT = 32, 16384
LAYER: dict[str, tuple[int, ...]] = {"attn_norm": (), "ffn_norm": (), "attn_qkv": (3 * WIDTH,)}
LAYER |= dict.fromkeys(("attn_output", "ffn_up", "ffn_down"), (WIDTH,))
SETTINGS = {
    "general.architecture": string("gpt2"),
    "gpt2.attention.head_count": u32(1),
    "gpt2.attention.layer_norm_epsilon": f32(1e-5),
    "gpt2.block_count": u32(1),
    "gpt2.context_length": u32(CONTEXT),
    "gpt2.embedding_length": u32(WIDTH),
    "gpt2.feed_forward_length": u32(WIDTH),
}


@dataclass(frozen=True)
class Stub:
    """`codes` are the rows of its head. Each has the same length, so each is nearest to itself."""

    path: Path
    codes: Floats
    # Where each tensor starts in the file.
    offsets: Mapping[str, int]

    @classmethod
    def write(cls, path: Path, metadata: Metadata) -> Self:
        """With the tokenizer's keys of `metadata`."""
        kept = {
            key: value for key, value in metadata.items() if key.startswith(("tokenizer.", "general.name"))
        }
        count = len(kept["tokenizer.ggml.tokens"].data)
        shapes: dict[str, tuple[int, ...]] = {"position_embd.weight": (CONTEXT, WIDTH)}
        shapes |= dict.fromkeys(("token_embd.weight", "output.weight"), (count, WIDTH))
        for name, rows in (
            {f"blk.0.{name}": rows for name, rows in LAYER.items()} | {"output_norm": ()}
        ).items():
            shapes |= {f"{name}.weight": (*rows, WIDTH), f"{name}.bias": rows or (WIDTH,)}
        header = Header(
            SETTINGS | kept, lay_out(TensorInfo(name, shape, "F32") for name, shape in shapes.items())
        )
        with writing(path), path.open("wb") as file:
            start = file.write(encode_header(header))
            file.truncate(start + header.data_size)
        codes = np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)
        codes -= codes.mean(axis=1, keepdims=True)
        codes /= codes.std(axis=1, keepdims=True)
        stub = cls(path, codes, {tensor.name: start + tensor.offset for tensor in header.tensors})
        stub._overwrite("output.weight", 0, stub.codes)
        stub._overwrite("output_norm.weight", 0, np.ones((1, WIDTH), np.float32))
        return stub

    def script(self, prompt_tokens: int, reply: Sequence[int]) -> None:
        """Make it answer so, greedily. A server maps the file into memory, and so sees this at once."""
        if prompt_tokens + len(reply) <= CONTEXT:
            self._overwrite("position_embd.weight", prompt_tokens - 1, self.codes[list(reply)])

    def _overwrite(self, name: str, first_row: int, rows: Floats) -> None:
        with writing(self.path), self.path.open("r+b") as file:
            file.seek(self.offsets[name] + first_row * rows[0].nbytes)
            file.write(rows.tobytes())
