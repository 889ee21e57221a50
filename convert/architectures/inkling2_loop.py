"""Inkling 2 whose middle layers run several times, with messages from the pass before."""

from ...formats.header import flag, u32
from ..checkpoint.lazy import Lazy
from ..checkpoint.weights import renames
from ..mapping.mapper import Mapper
from . import inkling2

CONFIG_TYPE = "inkling2_loop_text"
RENAMES = renames({
    r"controllers\.attn": "q_message_gate", r"controllers\.(k|v|mlp)": r"\1_message_gate",
    "down_weight": "down_proj.weight", "gain_weight": "message_gate_proj.weight",
    "forget_weight": "forget_gate_proj.weight",
}) + inkling2.RENAMES  # fmt: skip
# Each gets a message. In this order a layer has a query for each.
RECEIVERS = {"q": "q", "k": "k", "v": "v", "mlp": "ffn"}


def map_weights(m: Mapper) -> None:
    config = m.config
    blocks = inkling2.map_weights(m, "inkling2_loop")
    start, end = config.size("loop_layer_index_start"), config.size("loop_layer_index_end")
    width, rank, passes = map(config.size, ("hidden_size", "loop_gate_rank", "loop_num_passes"))
    if not start < end <= len(blocks):
        config.refuse("loop_layer_index_end", f"it must lie after {start}, among the {len(blocks)} layers")
    for key, value in {"start": start, "end": end, "count": passes, "gate_rank": rank}.items():
        m.key(f"loop.{key}", u32(value))
    m.key("loop.varying", flag(passes == 1 or bool(config.get("loop_config", {}).get("is_varloop"))))
    for block, queries in zip(blocks[start:end], _queries(m, end - start, width), strict=True):
        block.put("loop_msg_query.weight", queries, "F32")
        for source, target in RECEIVERS.items():
            for part, matrix, shape in (
                ("down", "down_proj", (rank, 2 * width)),
                ("gain", "message_gate_proj", (width, rank)),
                ("forget", "forget_gate_proj", (width, rank)),
            ):
                tensor = block.take(f"{source}_message_gate.{matrix}.weight", shape)
                block.put(f"loop_{target}_ctrl_{part}.weight", tensor, "F32")


def _queries(m: Mapper, layers: int, width: int) -> list[Lazy]:
    """As published, one tensor has those of Q and the MLP for each layer, and another those of K and V."""
    if m.has("message_input.query"):
        return list(map(m.take("message_input.query", (layers, len(RECEIVERS), width)).matrix, range(layers)))
    outer, inner = (
        m.take(f"middle_cycle_cross_pass_{name}", (2 * layers, width)) for name in ("queries", "kv_queries")
    )
    both, first_key = outer.followed_by(inner), outer.height
    return [
        both.outputs(
            [2 * n, first_key + 2 * n, first_key + 2 * n + 1, 2 * n + 1], f"for layer {n} of the loop"
        )
        for n in range(layers)
    ]
