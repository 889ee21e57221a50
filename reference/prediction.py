"""A layer that predicts a further token, by equations 21 to 23 of DeepSeek-V3's report. This imports torch.

The next token's embedding and the model's last state are each normed, joined in that order, and projected.
An ordinary layer, a norm and the model's own head follow. transformers runs those three as a model of one
layer. Qwen's prediction layers are the same under other names, with Qwen's kind of norm. Qwen4's
do that for each of its residual streams, and end in a mixer of those.
"""

import re
import threading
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
NOT_IN_DECODER = ("lm_head.", "visual.")


@dataclass(frozen=True)
class Names:
    """The prefix of the ordinary layer, and the modules around it.

    The `projection` may come in two halves. `last` takes the place of the model's `own_last`.
    """

    layer: str
    projection: tuple[str, ...]
    embedding_norm: str
    state_norm: str
    last: str
    own_last: str = "norm"


class PredictionLayer:
    """`number` counts the prediction layers from zero."""

    def __init__(self, source: Checkpoint, changes: Mapping[str, Any], number: int) -> None:
        model_class, whole_config = class_and_config(source, changes)
        config = self._config = getattr(whole_config, "text_config", whole_config)
        state = {name.removeprefix("model."): tensor for name, tensor in load_state(source).items()}
        names = _names(state, config.num_hidden_layers, number)
        own = {name: tensor for name, tensor in state.items() if not LAYERS.search(name)}
        own |= _moved(state, names.layer, "layers.0.") | _moved(state, f"{names.last}.", f"{names.own_last}.")
        own = _neutral_mixers(config) | own
        if config is not whole_config:
            own = {
                name if name.startswith(NOT_IN_DECODER) else f"language_model.{name}": t
                for name, t in own.items()
            }
        _keep_one_layer(config)
        if source.adapter:  # Of an adapter, only the embeddings and the head take part.
            source = replace(source, adapter=replace(source.adapter, left_out=LAYERS.pattern))
        self.model = load_model(source, model_class, whole_config, own)
        self._projection = [state[f"{half}.weight"] for half in names.projection]
        self._norms = state[f"{names.embedding_norm}.weight"], state[f"{names.state_norm}.weight"]
        self._running = threading.local()
        self.model.get_decoder().layers[0].register_forward_pre_hook(self._give_streams)

    def logits(self, given: Input) -> Any:
        embeddings = self.model.get_input_embeddings()(torch.tensor([given.ids]))
        states = torch.from_numpy(given.states(len(self._norms[1])))[None]
        token, streams = map(self._normed, (embeddings, states), self._norms)
        joined = torch.cat([token.expand_as(streams), streams], dim=-1)
        projected = torch.nn.functional.linear(joined, torch.cat(self._projection, dim=1))
        self._running.streams = projected
        logits = self.model(inputs_embeds=projected[:, :, 0]).logits
        return logits[0, given.compared_rows, given.compared_logits]

    def _normed(self, values: Any, weight: Any) -> Any:
        """With an axis for the streams, each of which has its own part of the weight."""
        layer, width = self.model.get_decoder().layers[0], self._config.hidden_size
        kind = next(type(module) for module in layer.modules() if type(module).__name__.endswith("RMSNorm"))
        streams = []
        for stream, part in zip(values.split(width, dim=-1), weight.split(width), strict=True):
            norm = kind(width, eps=self._config.rms_norm_eps)
            norm.weight = torch.nn.Parameter(part, requires_grad=False)
            streams.append(norm(stream))
        return torch.stack(streams, dim=2)

    def _give_streams(self, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The model would start all its streams alike."""
        streams = self._running.streams
        return (streams.flatten(2), *arguments[1:]) if streams.shape[2] > 1 else arguments


def _names(state: Mapping[str, Any], layers: int, number: int) -> Names:
    own, qwens = f"layers.{layers + number}.", f"mtp.layers.{number}."
    norms = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
    mixer = "hyper_connection_mixer"
    for names in (
        Names(own, (f"{own}eh_proj",), f"{own}enorm", f"{own}hnorm", f"{own}shared_head.norm"),
        Names(qwens, ("mtp.fc",), *norms, "mtp.norm"),
        Names(qwens, ("mtp.fc_embedding", "mtp.fc_hidden"), *norms, f"mtp.{mixer}", mixer),
    ):
        modules = (*names.projection, names.embedding_norm, names.state_norm, names.last)
        if all(_moved(state, f"{module}.", "") for module in modules):
            return names
    raise SourceError("Its prediction layer is built neither like DeepSeek's nor like Qwen's.")


def _moved(state: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new + name.removeprefix(old): tensor for name, tensor in state.items() if name.startswith(old)}


def _neutral_mixers(config: Any) -> dict[str, Any]:
    """GLM-5-Next's prediction layer has one residual stream. With these, several act as one."""
    streams = getattr(config, "hc_mult", 0)
    if not streams:
        return {}
    base = torch.zeros((2 + streams) * streams)
    base[:streams] = torch.logit(torch.tensor(1 / streams))
    mixer = {
        "fn": torch.zeros(len(base), streams * config.hidden_size),
        "base": base,
        "scale": torch.zeros(3),
    }
    return {f"layers.0.{part}_hc.{name}": t.clone() for part in ("attn", "ffn") for name, t in mixer.items()}


def _keep_one_layer(config: Any) -> None:
    """A prediction layer is like the last one, and has full attention and an indexer of its own."""
    layers = config.num_hidden_layers
    for key, values in config.to_dict().items():
        if key.endswith("_types") and isinstance(values, list) and len(values) >= layers:
            kind = next(
                (kind for kind in ("full_attention", "indexed_attention", "full") if kind in values),
                values[-1],
            )
            setattr(config, key, [kind])
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = int(config.first_k_dense_replace > layers)
    if hasattr(config, "ple_layer_ids"):
        config.ple_layer_ids = []
    config.num_hidden_layers = 1
