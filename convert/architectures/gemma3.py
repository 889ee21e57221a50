"""Gemma 3: Gemma 2 with norms on Q and K, and another RoPE base in the sliding layers."""

from dataclasses import replace

import numpy as np

from ...core.errors import SourceError
from ...formats.header import f32, flag, u32
from ..checkpoint.lazy import computed
from ..checkpoint.pooling import dense_matrices
from ..mapping.attention import FULL, SLIDING, map_attention, map_window
from ..mapping.ends import map_decoder_ends
from ..mapping.feed_forward import map_gated
from ..mapping.mapper import Mapper
from ..mapping.rope import map_rope, read_rope
from . import gemma2

CONFIG_TYPE = "gemma3_text"
LAYERS_OF_27B = 62


def map_weights(m: Mapper) -> None:
    config = m.config
    both_ways = config.get("use_bidirectional_attention") is True and m.pooling
    heads = gemma2.begin(m, "gemma-embedding" if both_ways else "gemma3")
    map_rope(m, read_rope(m, heads.size, ("default", "linear"), FULL))
    m.key(
        "rope.freq_base_swa", f32(read_rope(m, heads.size, ("default",), SLIDING).base), implied=f32(10000.0)
    )
    # The pattern is in layer_types, and transformers applies no softcap to Gemma 3's attention.
    config.accept("sliding_window_pattern", "attn_logit_softcapping")
    sliding = map_window(m, config.size("sliding_window"), period=6)
    if both_ways:
        _map_dense_modules(m, heads.width)
    cap = f32(config.number("final_logit_softcapping")) if config.get("final_logit_softcapping") else None
    m.key("final_logit_softcapping", cap, implied=f32(0.0))
    map_decoder_ends(m, plus=1)

    scale = gemma2.query_scale(m, heads, LAYERS_OF_27B)
    for block in m.blocks():
        gemma2.map_norms(block, heads.width, plus=1)
        map_attention(block, heads)
        # The norm would undo a scale on Q itself.
        query_norm = block.take("self_attn.q_norm.weight", (heads.size,)).plus(1)
        block.put("attn_q_norm.weight", query_norm.times(scale))
        block.copy("attn_k_norm", "self_attn.k_norm", (heads.size,), plus=1)
        map_gated(block, heads.width, config.size("intermediate_size"))
    if both_ways and len(set(sliding)) == 1:
        _add_idle_layer(m, sliding)


def _add_idle_layer(m: Mapper, sliding: list[bool]) -> None:
    """Without a cache, llama.cpp aborts unless a model has both a sliding layer and a full one.

    So the last layer is repeated as the other kind, with zeros in the norms through which it would write.
    """
    last = f"blk.{len(sliding) - 1}."
    idle = f"blk.{len(sliding)}."
    for tensor in [tensor for tensor in m.tensors if tensor.name.startswith(last)]:
        name = tensor.name.replace(last, idle)
        if name.startswith(f"{idle}post_"):
            m.put(name, computed(np.zeros(tensor.shape), "zeros"))
        else:
            m.tensors.append(replace(tensor, name=name))
    m.key("block_count", u32(len(sliding) + 1))
    m.key("attention.sliding_window_pattern", flag([*sliding, not sliding[0]]))
    m.notes.append(
        "llama.cpp needs two kinds of layer, so the file has one more layer, which changes nothing."
    )


def _map_dense_modules(m: Mapper, width: int) -> None:
    matrices = dense_matrices(m.files)
    if matrices and [matrix.shape for matrix in matrices] != [
        (matrices[0].height, width),
        (width, matrices[0].height),
    ]:
        raise SourceError(
            "llama.cpp applies two Dense modules that lead back to the model's width, "
            "and modules.json has others.",
            "No GGUF file would give this model's embeddings.",
        )
    for number, matrix in enumerate(matrices, start=2):
        m.key(f"dense_{number}_feat_in", u32(matrix.shape[1]))
        m.key(f"dense_{number}_feat_out", u32(matrix.height))
        m.put(f"dense_{number}.weight", matrix)
