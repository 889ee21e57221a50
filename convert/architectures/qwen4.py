"""Qwen4: Qwen3.5 with several residual streams, whose gates stand in for the norms, and with an indexer."""

from ...core.errors import SourceError
from ...formats.header import f32, u32
from ..checkpoint.config import refuse_setting
from ..checkpoint.lazy import zeros
from ..mapping.attention import Heads
from ..mapping.ends import Ends, map_embedding, own_head
from ..mapping.mapper import Block, Mapper
from ..mapping.prediction import count_prediction_layer, qwen_prediction_block
from . import qwen3_5

CONFIG_TYPE = "qwen4_text"
INDEXED = "indexed_attention"
IDLE_EXPERT_WIDTH = 32


def map_weights(m: Mapper) -> None:
    """llama.cpp has this graph only with experts. The dense layer is the shared one, beside one of zeros."""
    width, inner = m.config.size("hidden_size"), m.config.size("intermediate_size")
    for block in blocks_with_attention(m):
        block.copy("ffn_gate_shexp", "mlp.gate_proj", (inner, width))
        block.copy("ffn_up_shexp", "mlp.up_proj", (inner, width))
        # A gate of zeros lets half through.
        block.put("ffn_down_shexp.weight", block.take("mlp.down_proj.weight", (width, inner)).times(2))
        block.put("ffn_gate_inp_shexp.weight", zeros(width))
        block.put("ffn_gate_inp.weight", zeros(1, width), "F32")
        block.put("ffn_gate_exps.weight", zeros(1, IDLE_EXPERT_WIDTH, width), "F32")
        block.put("ffn_up_exps.weight", zeros(1, IDLE_EXPERT_WIDTH, width), "F32")
        block.put("ffn_down_exps.weight", zeros(1, width, IDLE_EXPERT_WIDTH), "F32")
    m.key("expert_count", u32(1))
    m.key("expert_used_count", u32(1))
    m.key("expert_feed_forward_length", u32(IDLE_EXPERT_WIDTH))
    m.key("expert_shared_feed_forward_length", u32(inner))


def blocks_with_attention(m: Mapper) -> list[Block]:
    """Map everything but the feed-forward layers."""
    config = m.config
    heads = qwen3_5.begin_hybrid(m, "qwen4exp")
    if config.get("output_gate_type") != "sigmoid":
        reason = 'llama.cpp computes Qwen4 only with "sigmoid"'
        refuse_setting("output_gate_type", config.get("output_gate_type"), reason, SourceError)
    config.accept("number_of_conv_states", "num_mtp_layers", "mtp_layer_types")
    m.key("attention.layer_norm_rms_epsilon", f32(config.number("rms_norm_eps")))
    m.key("hyper_connection.count", u32(config.size("hc_count", least=2)))
    m.key("hyper_connection.low_rank", u32(config.size("hc_lowrank")))
    map_embedding(m, Ends().embedding)
    _map_stream_gate(m, "output_hc", "hyper_connection_mixer")
    if head := own_head(m, Ends().embedding):
        m.put("output.weight", head)
    blocks = [*m.blocks(), *_prediction_layers(m)]
    linear = qwen3_5.map_linear_layers(m, INDEXED, len(blocks))
    _map_indexer_sizes(m, linear)
    for block in blocks:
        for target, source in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
            _map_stream_gate(block, target, source)
            streams = config.size("hc_count")
            block.copy(f"{target}_inject", f"{source}.block_inject_weight", (streams, streams * heads.width))
        if linear[block.index]:
            qwen3_5.map_delta_net(block, heads.width)
        else:
            qwen3_5.map_gated_attention(block, heads)
            _map_indexer(block, heads)
    return blocks


def _map_stream_gate(block: Block, target: str, source: str) -> None:
    config = block.model.config
    wide, rank = config.size("hc_count") * config.size("hidden_size"), config.size("hc_lowrank")
    block.copy(f"{target}_norm", f"{source}.hc_norm", (wide,), plus=1)
    block.copy(f"{target}_down", f"{source}.input_mix_weight_down", (rank, wide))
    block.copy(f"{target}_up", f"{source}.input_mix_weight_up", (wide, rank))


def _map_indexer_sizes(m: Mapper, linear: list[bool]) -> None:
    config = m.config
    config.require("indexer_kv_heads", 1)
    ratio = config.size("indexer_compress_ratio", least=2)
    m.key("attention.indexer.head_count", u32(config.size("indexer_n_heads")))
    m.key("attention.indexer.key_length", u32(config.size("indexer_head_dim")))
    m.key("attention.indexer.top_k", u32(config.size("indexer_budget")))
    m.key("attention.compress_ratios", u32([0 if is_linear else ratio for is_linear in linear]))


def _map_indexer(block: Block, heads: Heads) -> None:
    size = block.model.config.size("indexer_head_dim")
    queries = block.model.config.size("indexer_n_heads") * size
    joint = block.take("self_attn.indexer.index_qk_proj.weight", (queries + size, heads.width))
    block.put("indexer.q_proj.weight", joint.outputs(range(queries), "queries"))
    block.put("indexer.k_proj.weight", joint.outputs(range(queries, queries + size), "the key"))
    block.copy("indexer.q_norm", "self_attn.indexer.q_layernorm", (size,), plus=1)
    block.copy("indexer.k_norm", "self_attn.indexer.k_layernorm", (size,), plus=1)


def _prediction_layers(m: Mapper) -> list[Block]:
    block = qwen_prediction_block(m, "fc_hidden.weight", "self_attn.q_proj.weight")
    if not block:
        return []
    width, joint = m.config.size("hidden_size"), Block(m, "mtp.", f"{block.target}nextn.", predicts=True)
    of_token, of_state = (joint.take(f"fc_{part}.weight", (width, width)) for part in ("embedding", "hidden"))
    joint.put("eh_proj.weight", of_token.beside(of_state))
    joint.copy("enorm", "pre_fc_norm_embedding", (width,), plus=1)
    joint.copy("hnorm", "pre_fc_norm_hidden", (m.config.size("hc_count") * width,), plus=1)
    _map_stream_gate(joint, "hc_head", "hyper_connection_mixer")
    count_prediction_layer(block)
    return [block]
