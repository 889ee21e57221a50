"""T5 and Flan-T5, whole or as an encoder: relative position buckets, and a decoder that reads the encoder."""

from ...formats.header import f32, u32
from ...formats.mapped import IgnoredSetting, SettingName
from ..mapping.attention import Heads, map_sizes
from ..mapping.ends import LANGUAGE_HEADS, map_embedding, map_pooling, own_head, require_head
from ..mapping.feed_forward import require_tanh_gelu
from ..mapping.mapper import Block, Mapper

USUAL_CONTEXT = 512
RUNTIME_DISTANCE = 128
EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


def map_weights(m: Mapper) -> None:
    config = m.config
    require_head(m, (*LANGUAGE_HEADS, "EncoderModel"))
    encoder_only = m.head == "EncoderModel" or m.pooling is not None
    m.begin("t5encoder" if encoder_only else "t5", "embedding" if encoder_only else "seq2seq")
    heads = map_sizes(m, config.size("n_positions", USUAL_CONTEXT))
    _map_settings(m)
    name = next(filter(m.has, EMBEDDINGS), EMBEDDINGS[0])
    embedding = map_embedding(m, name)
    m.skip(r"(en|de)coder\.embed_tokens\.weight")  # Copies of the shared embedding.
    m.copy("enc.output_norm", "encoder.final_layer_norm", (heads.width,))
    for block in m.blocks("encoder.block", "enc.blk"):
        _map_attention(block, heads, "attn", "layer.0", "SelfAttention")
        _map_feed_forward(block, heads.width, "layer.1")
    if encoder_only:
        map_pooling(m)
        m.skip(r"(decoder|lm_head)\..*", "the decoder")
        return

    if config.size("num_decoder_layers") > config.size("num_layers"):
        config.refuse("num_decoder_layers", "llama.cpp cannot run a decoder that is deeper than its encoder")
    m.key(
        "decoder_block_count", u32(config.size("num_decoder_layers")), implied=u32(config.size("num_layers"))
    )
    m.key(
        "decoder_start_token_id",
        u32(config.size("decoder_start_token_id", config.get("pad_token_id"), least=0)),
    )
    m.copy("dec.output_norm", "decoder.final_layer_norm", (heads.width,))
    # The first T5 scales the decoder's output before its tied head, and llama.cpp does not.
    scale = heads.width**-0.5 if config.get("scale_decoder_outputs") else 1.0
    m.put("output.weight", (own_head(m, name) or embedding).times(scale))
    m.skip(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight")  # Never used.
    m.spare_tensors.add("dec.blk.0.cross_attn_rel_b.weight")
    for block in m.blocks("decoder.block", "dec.blk", "num_decoder_layers"):
        _map_attention(block, heads, "attn", "layer.0", "SelfAttention")
        _map_attention(block, heads, "cross_attn", "layer.1", "EncDecAttention")
        _map_feed_forward(block, heads.width, "layer.2")


def _map_settings(m: Mapper) -> None:
    config = m.config
    config.accept("feed_forward_proj", "num_decoder_layers", "scale_decoder_outputs")
    if config.get("is_gated_act"):
        require_tanh_gelu(m, "dense_act_fn")
    else:
        config.require("dense_act_fn", "relu")
    m.key("feed_forward_length", u32(config.size("d_ff")))
    m.key("attention.layer_norm_rms_epsilon", f32(config.number("layer_norm_epsilon")))
    m.key("attention.relative_buckets_count", u32(config.size("relative_attention_num_buckets", least=4)))
    key: SettingName = "relative_attention_max_distance"
    if config.size(key) != RUNTIME_DISTANCE:
        description = f"llama.cpp takes {key} as {RUNTIME_DISTANCE}, not {config.size(key)}."
        exact = config.size("relative_attention_num_buckets") // 4
        m.ignored.append(IgnoredSetting(key, description, {key: RUNTIME_DISTANCE}, agrees_up_to=exact))


def _map_attention(block: Block, heads: Heads, target: str, layer: str, module: str) -> None:
    inner = heads.count * heads.size
    block.copy(f"{target}_norm", f"{layer}.layer_norm", (heads.width,))
    for letter in "qkv":
        block.copy(f"{target}_{letter}", f"{layer}.{module}.{letter}", (inner, heads.width))
    block.copy(f"{target}_o", f"{layer}.{module}.o", (heads.width, inner))
    has_own_bias = block.index == 0 or block.model.config.type == "umt5"  # In T5 all share the first one's.
    if has_own_bias and target == "attn":
        shape = (block.model.config.size("relative_attention_num_buckets"), heads.count)
        block.copy("attn_rel_b", f"{layer}.{module}.relative_attention_bias", shape)


def _map_feed_forward(block: Block, width: int, layer: str) -> None:
    inner = block.model.config.size("d_ff")
    gated = block.model.config.get("is_gated_act")
    block.copy("ffn_norm", f"{layer}.layer_norm", (width,))
    if gated:
        block.copy("ffn_gate", f"{layer}.DenseReluDense.wi_0", (inner, width))
    block.copy("ffn_up", f"{layer}.DenseReluDense.{'wi_1' if gated else 'wi'}", (inner, width))
    block.copy("ffn_down", f"{layer}.DenseReluDense.wo", (width, inner))
