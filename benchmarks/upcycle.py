"""SmolLM2-135M as a mixture of experts that still writes sense, for `quality.py` to measure.

Each expert is a copy of the layer's feed-forward with a little noise. The routers are random, so the experts
see very different shares of a text.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig, MixtralForCausalLM

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS, USED_EXPERTS, NOISE = 4, 2, 0.02
KEPT_SETTINGS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
num_key_value_heads max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings bos_token_id
eos_token_id""".split()  # noqa: SIM905


def experts_from(weight):
    copies = weight.expand(EXPERTS, *weight.shape)
    return copies * (1 + NOISE * torch.randn_like(copies))


def upcycled(dense):
    settings = {name: getattr(dense.config, name) for name in KEPT_SETTINGS}
    config = MixtralConfig(num_local_experts=EXPERTS, num_experts_per_tok=USED_EXPERTS, **settings)
    model = MixtralForCausalLM(config)
    model.load_state_dict(dense.state_dict(), strict=False)
    for layer, old in zip(model.model.layers, dense.model.layers, strict=True):
        gate_and_up = torch.cat([old.mlp.gate_proj.weight, old.mlp.up_proj.weight])
        layer.mlp.experts.gate_up_proj.copy_(experts_from(gate_and_up))
        layer.mlp.experts.down_proj.copy_(experts_from(old.mlp.down_proj.weight))
    return model


[folder] = sys.argv[1:]
torch.manual_seed(0)
with torch.no_grad():
    model = upcycled(AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32))
model.to(torch.bfloat16).save_pretrained(folder)
AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)
