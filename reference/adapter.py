"""An adapter on a model of transformers, unmerged, as peft itself runs it. This imports torch."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from ..core.child import ChildFailed
from .checkpoint import Adapter
from .parameter_lora import with_parameter_lora

PREFIX = "base_model.model."
# The model that was trained may have had other heads and wrappers around the same modules.
WRAPPERS = re.compile(
    r"^((model|language_model|transformer|bert|roberta|backbone|nomic_bert|module)\.)+|\b_orig_mod\."
)
# A model that is loaded for its text alone, or for its prediction layer, lacks these.
TOWERS = re.compile(r"vision|visual|audio|projector|connector|^mtp\.")
# Under transformers 4, these were modules, with the names that the checkpoint still has.
FORMER_MODULE = re.compile(r".*\.(experts\.\d+\.\w+|block_sparse_moe\.gate)(?=\.lora_[AB]\.weight)")
FIRST_FACTOR = re.compile(r"(?P<module>.*?)(?P<inner>(\.base_layer)*)\.lora_A\.weight")


def with_former_modules(state: Mapping[str, Any], adapter: Adapter) -> dict[str, Any]:
    """The part of an adapter that goes on before transformers stacks the experts."""
    changed, names = dict(state), {WRAPPERS.sub("", name): name for name in state}
    tensors = _stored_tensors(adapter)
    for module in {found[0] for found in map(FORMER_MODULE.match, tensors) if found}:
        name = names.get(WRAPPERS.sub("", f"{module}.weight"))
        if not name:
            raise ChildFailed(f"The adapter's {module} belongs to no tensor of the base.")
        factors = tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"]
        changed[name] = with_parameter_lora(state[name], module, factors, adapter.settings)
    return changed


def with_adapter(model: Any, adapter: Adapter) -> Any:
    """Modules are listed by name, as this may be only a part of the trained model."""
    import peft
    from peft.utils.other import get_pattern_key

    modules = {WRAPPERS.sub("", f"{name}."): name for name, _ in model.named_modules()}
    state, targets = {}, {}
    tensors = {name: t for name, t in _stored_tensors(adapter).items() if not FORMER_MODULE.match(name)}
    _add_to_parameters(model, modules, tensors, adapter.settings)
    for name, tensor in tensors.items():
        plain = WRAPPERS.sub("", name)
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
    settings |= dict.fromkeys(
        ["task_type", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"]
    )
    # peft refuses an adapter without a LoRA. One that has no weights of its own changes nothing.
    last_module, _ = list(model.named_modules())[-1]
    settings |= {
        "target_modules": list(targets) or [last_module],
        "init_lora_weights": True,
        "eva_config": None,
    }
    _resize(model, state, settings)
    # Given the type of a mixture of experts, peft would take the names for old ones, and add stacks.
    with patch.object(model.config, "model_type", "custom"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
        loading: Any = peft.set_peft_model_state_dict(wrapped, state)
    lost = [name for name in loading.unexpected_keys if ".lora_" in name]
    if lost:
        raise ChildFailed(f"peft has no place for the adapter's {lost[0]}.")
    return wrapped.get_base_model()


def _add_to_parameters(
    model: Any, modules: Mapping[str, str], tensors: dict[str, Any], settings: Mapping[str, Any]
) -> None:
    """Takes those LoRAs out of `tensors`. peft wraps a module once a parameter, the first innermost."""
    targets = tuple(f".{end}" for end in settings.get("target_parameters") or ())
    for first in list(filter(None, map(FIRST_FACTOR.fullmatch, tensors))):
        trained, here = first["module"], modules.get(WRAPPERS.sub("", first["module"]) + ".")
        if not here:
            continue
        module = model.get_submodule(here)
        own = [name for name, _ in module.named_parameters(recurse=False)]
        wrapped = [name for name in own if f".{trained}.{name}".endswith(targets)]
        if wrapped:
            parameter = wrapped[-1 - first["inner"].count(".")]
            matched = f"{trained}.{parameter}"
        elif type(module).__name__.endswith("Router") and not isinstance(module, torch.nn.Linear):
            parameter, matched = "weight", trained  # It was a Linear under transformers 4.
        else:
            continue
        factors = tensors.pop(first[0]), tensors.pop(first[0].replace(".lora_A.", ".lora_B."))
        is_flagged = getattr(module, "is_transposed", False)
        changed = with_parameter_lora(getattr(module, parameter), matched, factors, settings, is_flagged)
        setattr(module, parameter, torch.nn.Parameter(changed, requires_grad=False))


def _stored_tensors(adapter: Adapter) -> dict[str, Any]:
    if adapter.path.suffix == ".safetensors":
        stored = load_file(adapter.path)
    else:
        stored = torch.load(adapter.path, "cpu", weights_only=True)
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    if not adapter.left_out:
        return tensors
    return {name: t for name, t in tensors.items() if not re.search(adapter.left_out, WRAPPERS.sub("", name))}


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
