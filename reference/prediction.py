"""A layer that predicts a further token, by equations 21 to 23 of DeepSeek-V3's report. This imports torch.

The next token's embedding and the model's last state are each normed, joined in that order, and projected.
An ordinary layer, a norm and the model's own head follow. transformers runs those three as a model of one
layer. Qwen's prediction layers are the same under other names, with Qwen's kind of norm.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..core.errors import SourceError
from ..formats.proof import Input
from .checkpoint import Checkpoint
from .model import class_and_config, load_model
from .weights import load_state

LAYERS = re.compile(r"(^|\.)(layers|mtp)\.")
FINAL_NORM = re.compile(r"(model\.)?norm\.weight")


@dataclass(frozen=True)
class Names:
    """The prefix of the ordinary layer, and the modules around it."""

    layer: str
    projection: str
    embedding_norm: str
    state_norm: str
    last_norm: str


class PredictionLayer:
    """`number` counts the prediction layers from zero."""

    def __init__(self, source: Checkpoint, changes: Mapping[str, Any], number: int) -> None:
        model_class, config = class_and_config(source, changes)
        state = {name.removeprefix("model."): tensor for name, tensor in load_state(source).items()}
        names = _names(state, config.num_hidden_layers, number)
        own = {"norm.weight": state[f"{names.last_norm}.weight"]}
        for name, tensor in state.items():
            if name.startswith(names.layer):
                own["layers.0." + name.removeprefix(names.layer)] = tensor
            elif not LAYERS.search(name) and not FINAL_NORM.fullmatch(name):
                own[name] = tensor
        _keep_one_layer(config)
        if source.adapter:  # Of an adapter, only the embeddings and the head take part.
            source = replace(source, adapter=replace(source.adapter, left_out=LAYERS.pattern))
        self.model = load_model(source, model_class, config, own)
        self._projection = state[f"{names.projection}.weight"]
        self._embedding_norm = self._norm(state[f"{names.embedding_norm}.weight"])
        self._state_norm = self._norm(state[f"{names.state_norm}.weight"])

    def logits(self, given: Input) -> Any:
        embeddings = self.model.get_input_embeddings()(torch.tensor([given.ids]))
        states = torch.from_numpy(given.states(embeddings.shape[-1]))[None]
        joined = torch.cat([self._embedding_norm(embeddings), self._state_norm(states)], dim=-1)
        projected = torch.nn.functional.linear(joined, self._projection)
        return self.model(inputs_embeds=projected).logits[0, given.compared_rows, given.compared_logits]

    def _norm(self, weight: Any) -> Any:
        norm = type(self.model.get_decoder().norm)(len(weight), eps=self.model.config.rms_norm_eps)
        norm.weight = torch.nn.Parameter(weight, requires_grad=False)
        return norm


def _names(state: Mapping[str, Any], layers: int, number: int) -> Names:
    own = f"layers.{layers + number}."
    qwens = ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    for names in (
        Names(own, *(own + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))),
        Names(f"mtp.layers.{number}.", *qwens),
    ):
        modules = (names.projection, names.embedding_norm, names.state_norm, names.last_norm)
        if all(f"{module}.weight" in state for module in modules):
            return names
    raise SourceError("Its prediction layer is built neither like DeepSeek's nor like Qwen's.")


def _keep_one_layer(config: Any) -> None:
    """A prediction layer is like the last one, and has full attention and an indexer of its own."""
    layers = config.num_hidden_layers
    for key, values in config.to_dict().items():
        if key.endswith("_types") and isinstance(values, list) and len(values) >= layers:
            kind = next((kind for kind in ("full_attention", "full") if kind in values), values[-1])
            setattr(config, key, [kind])
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = int(config.first_k_dense_replace > layers)
    config.num_hidden_layers = 1
