"""DistilBERT: BERT under other names, without token types."""

from ..checkpoint.weights import renames
from ..mapping.ends import require_head
from ..mapping.mapper import Mapper
from .bert import map_encoder

RENAMES = renames({
    "^layer": "encoder.layer",
    "q_lin": "self.query", "k_lin": "self.key", "v_lin": "self.value", "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm", "output_layer_norm": "output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense", r"ffn\.lin2": "output.dense", r"^vocab_\w+": r"cls.\g<0>",
})  # fmt: skip
EPSILON = 1e-12


def map_weights(m: Mapper) -> None:
    # Its classifier has a ReLU where llama.cpp's has a tanh.
    require_head(m, ("Model", "ForMaskedLM"))
    m.config.accept("sinusoidal_pos_embds")  # They are saved like learnt ones.
    m.config.also_call({"intermediate_size": "hidden_dim", "hidden_act": "activation"})
    map_encoder(m, first_position=0, epsilon=EPSILON)
