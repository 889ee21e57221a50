"""An adapter on a model of transformers, unmerged, as peft itself runs it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from ...convert.checkpoint.adapter import ADAPTER_CONFIG, AdaptedFiles, in_excerpt
from ...convert.checkpoint.containers import container_of
from ...convert.checkpoint.weights import NOT_TEXT, plain_name
from ...core.child import ChildFailed
from ...core.documents import read_json

PREFIX = "base_model.model."


@dataclass(frozen=True)
class PeftAdapter:
    settings: dict[str, Any]
    path: Path
    layers: tuple[int, ...] | None


def peft_adapter(files: AdaptedFiles) -> PeftAdapter:
    return PeftAdapter(
        read_json(files.adapter, ADAPTER_CONFIG), files.adapter.fetch(files.adapter_weights), files.layers
    )


def with_adapter(model: Any, adapter: PeftAdapter, *, of_tower: bool = False) -> Any:
    """Modules are listed by name, as this may be an excerpt or the text part of the trained model."""
    import peft
    from peft.utils.other import get_pattern_key

    modules = {plain_name(f"{name}."): name for name, _ in model.named_modules()}
    state, targets = {}, {}
    for name, tensor in container_of(adapter.path.name).load_in_torch(adapter.path).items():
        kept = in_excerpt(name.removeprefix(PREFIX), adapter.layers)
        if not kept or bool(NOT_TEXT.fullmatch(plain := plain_name(kept))) != of_tower:
            continue
        known = max(
            (module for module in modules if module and plain.startswith(module)), key=len, default=None
        )
        if known is None:
            raise ChildFailed(f"The adapter's {name} belongs to no module in transformers.")
        state[f"{PREFIX}{modules[known]}.{plain.removeprefix(known)}"] = tensor.float()
        if ".lora_" in name:
            targets[modules[known]] = name.removeprefix(PREFIX).rpartition(".lora_")[0]
    if not state:
        return model
    settings = {
        key: value for key, value in adapter.settings.items() if key in peft.LoraConfig.__dataclass_fields__
    }
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = settings.get(key) or {}
        found = {re.escape(here): get_pattern_key(list(patterns), there) for here, there in targets.items()}
        settings[key] = {here: patterns[pattern] for here, pattern in found.items() if pattern in patterns}
    settings |= dict.fromkeys(["task_type", "exclude_modules", "layers_to_transform", "layers_pattern"])
    settings |= {"target_modules": list(targets), "init_lora_weights": True, "eva_config": None}
    if of_tower:
        settings |= {"trainable_token_indices": None, "ensure_weight_tying": False}
    else:
        _resize(model, state, settings)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
    loading: Any = peft.set_peft_model_state_dict(wrapped, state)
    lost = [name for name in loading.unexpected_keys if ".lora_" in name]
    if lost:
        raise ChildFailed(f"peft has no place for the adapter's {lost[0]}.")
    return wrapped.get_base_model()


def _resize(model: Any, state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """As the trainer did before it added the adapter."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    saved = [
        len(t) for key, t in state.items() if key.startswith(f"{PREFIX}{name}.") and key.endswith(".weight")
    ]
    tokens = settings.get("trainable_token_indices") or []
    ids = chain.from_iterable(tokens.values()) if isinstance(tokens, dict) else tokens
    rows = saved[0] if saved else max([len(embedding.weight), *(token + 1 for token in ids)])
    model.resize_token_embeddings(rows, mean_resizing=False)
