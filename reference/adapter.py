"""An adapter on a model of transformers, unmerged, as peft itself runs it. This imports torch."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from safetensors.torch import load_file

from ..core.child import ChildFailed
from .checkpoint import Adapter

PREFIX = "base_model.model."
# The model that was trained may have had other heads and wrappers around the same modules.
WRAPPERS = re.compile(
    r"^((model|language_model|transformer|bert|roberta|backbone|nomic_bert|module)\.)+|\b_orig_mod\."
)
# A model that is loaded for its text alone, or for its prediction layer, lacks these.
TOWERS = re.compile(r"vision|visual|audio|projector|connector|^mtp\.")


def with_adapter(model: Any, adapter: Adapter) -> Any:
    """Modules are listed by name, as this may be only a part of the trained model."""
    import peft
    from peft.utils.other import get_pattern_key

    modules = {WRAPPERS.sub("", f"{name}."): name for name, _ in model.named_modules()}
    state, targets = {}, {}
    for name, tensor in _stored_tensors(adapter).items():
        name = name.removeprefix(PREFIX)
        plain = WRAPPERS.sub("", name)
        if adapter.left_out and re.search(adapter.left_out, plain):
            continue
        known = max(
            (module for module in modules if module and plain.startswith(module)), key=len, default=""
        )
        if not known:
            if TOWERS.search(plain):
                continue
            raise ChildFailed(f"The adapter's {name} belongs to no module in transformers.")
        state[f"{PREFIX}{modules[known]}.{plain.removeprefix(known)}"] = tensor.float()
        if ".lora_" in name:
            targets[modules[known]] = name.rpartition(".lora_")[0]
    if not state:
        return model
    fields = peft.LoraConfig.__dataclass_fields__
    settings = {key: value for key, value in adapter.settings.items() if key in fields}
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = settings.get(key) or {}
        found = {re.escape(here): get_pattern_key(list(patterns), there) for here, there in targets.items()}
        settings[key] = {here: patterns[pattern] for here, pattern in found.items() if pattern in patterns}
    settings |= dict.fromkeys(["task_type", "exclude_modules", "layers_to_transform", "layers_pattern"])
    # peft refuses an adapter without a LoRA. One that has no weights of its own changes nothing.
    last_module, _ = list(model.named_modules())[-1]
    settings |= {
        "target_modules": list(targets) or [last_module],
        "init_lora_weights": True,
        "eva_config": None,
    }
    _resize(model, state, settings)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
    loading: Any = peft.set_peft_model_state_dict(wrapped, state)
    lost = [name for name in loading.unexpected_keys if ".lora_" in name]
    if lost:
        raise ChildFailed(f"peft has no place for the adapter's {lost[0]}.")
    return wrapped.get_base_model()


def _stored_tensors(adapter: Adapter) -> Any:
    if adapter.path.suffix == ".safetensors":
        return load_file(adapter.path)
    return torch.load(adapter.path, "cpu", weights_only=True)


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
    if rows == len(embedding.weight):
        return
    # Resizing swaps the values under a parameter, which an unread one does not allow.
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    for module in filter(None, (embedding, head)):
        module.weight = (
            embedding.weight if is_tied and module is head else torch.nn.Parameter(module.weight.clone())
        )
    model.resize_token_embeddings(rows, mean_resizing=False)
