"""A LoRA adapter as peft saves it: its settings, and what each of its tensors is."""

import json
import math
import re
from typing import Any

import regex

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.overlay import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFiles
from ...core.source import SourceFiles, require_file
from .config import LARGEST_SIZE
from .containers import container_of
from .lazy import Lazy
from .stored import Stored
from .weights import plain_name

MERGE_ADAPTER = (
    "Merge the adapter into its 16-bit base with peft's merge_and_unload(), and convert the result."
)
UNDERSTOOD = re.compile(
    r"r|lora_alpha|use_rslora|use_dora|(rank|alpha)_pattern|fan_in_fan_out|modules_to_save|bias"
    r"|trainable_token_indices|ensure_weight_tying"
    # These chose the modules, which the tensors show, or bear only on training and bookkeeping.
    r"|(target|exclude)_modules|target_parameters|layers_(to_transform|pattern)|task_type|auto_mapping|peft_(type|version)|revision"
    r"|base_model_name_or_path|inference_mode|lora_dropout|megatron_core|qalora_group_size|eva_config"
    r"|init_lora_weights|runtime_config"
)
# The others, such as PiSSA and LoftQ, change the base model's weights too.
HARMLESS_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
WRAPPED = re.compile(r"\.(token_adapter\.)?(base_layer|original_module)(?=\.)|\.token_adapter(?=\.)")
INNER_LORA = ".base_layer.lora_"
STACK_FACTOR = re.compile(r"(?P<module>.*\.experts)(?P<inner>\.base_layer)?\.(?P<factor>lora_[AB]\.weight)")


def read_adapter_settings(files: SourceFiles) -> dict[str, Any]:
    require_file(files, ADAPTER_CONFIG)
    if files.sizes.keys().isdisjoint(ADAPTER_WEIGHTS):
        require_file(files, ADAPTER_WEIGHTS[0])
    settings = read_json(files, ADAPTER_CONFIG)
    refused = [key for key, value in settings.items() if value and not UNDERSTOOD.fullmatch(key)]
    if settings.get("init_lora_weights") not in HARMLESS_STARTS:
        refused.insert(0, "init_lora_weights")
    if str(settings.get("peft_type")).upper() != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise SourceError(
            f"{ADAPTER_CONFIG} sets {refused[0]:.80} to {json.dumps(settings.get(refused[0])):.80}, "
            "which ggufpress cannot merge.",
            MERGE_ADAPTER,
        )
    return settings


class Adapter:
    """`tensors` go by their plain names, without the wrappers that peft puts around a module."""

    def __init__(self, files: AdaptedFiles) -> None:
        self.files = files.adapter
        self.settings = read_adapter_settings(files.adapter)
        self.tensors: dict[str, Stored] = {}
        self.files.fetch(name := files.adapter_weights)
        stored = container_of(name).read_headers(self.files, [name])
        self._wrapped_twice = {t.name.partition(INNER_LORA)[0] for t in stored if INNER_LORA in t.name}
        for tensor in stored:
            kept = tensor.name.removeprefix("base_model.model.")
            # A module that was trained whole is saved under its own name, and may be saved beside its
            # original.
            if ".original_module." not in kept and ".modules_to_save." not in kept:
                self.tensors[plain_name(self._unwrapped(kept))] = tensor

    def get(self, name: str) -> Lazy | None:
        tensor = self.tensors.get(name)
        if not tensor:
            return None
        if tensor.dtype not in ("F32", "F16", "BF16"):
            raise SourceError(f"The adapter's {tensor.name:.200} has the type {tensor.dtype}.", MERGE_ADAPTER)
        return tensor.lazy(self.files)

    def scaling(self, first_factor: str, experts: int = 1) -> float:
        """Of the module with this tensor A, which has the rows of so many `experts`."""
        stored = self.tensors[first_factor]
        module = self._unwrapped(stored.name.removeprefix("base_model.model.")).rpartition(".lora_")[0]
        if self._is_targeted(f"{module}.weight"):
            module += ".weight"
        rank = self._setting("r", "rank_pattern", module)
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        if rank * experts != stored.shape[0] or not rank:
            raise SourceError(
                f"{ADAPTER_CONFIG} gives {module:.200} the rank {rank:g}, "
                f"and its tensors have {stored.shape[0] / experts:g}.",
                "Either the two files of the adapter come from different saves, or it was trained on a "
                "model with other experts: name that with --base.",
            )
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def trains_inputs_first(self, is_flagged: bool) -> bool:
        """Whether A meets the second axis of a stack of experts, and not its last.

        transformers flags some stacks as transposed, and peft has read that flag in three ways.
        """
        numbers = re.findall(r"\d{1,9}", str(self.settings.get("peft_version")))
        release = tuple(map(int, numbers[:3]))
        if release < (0, 19):
            return True
        return not is_flagged if release == (0, 19, 0) else is_flagged

    def _is_targeted(self, parameter: str) -> bool:
        targets = self.settings.get("target_parameters")
        return isinstance(targets, list) and any(f".{parameter}".endswith(f".{end}") for end in targets)

    def _unwrapped(self, name: str) -> str:
        """peft wraps a module of experts once for each of its stacks, and names none of them.

        The inner wrapper is that of the first stack.
        """
        stack = STACK_FACTOR.fullmatch(name)
        if not stack:
            return WRAPPED.sub("", name)
        module = stack["module"]
        firsts = [name for name in ("gate_up_proj", "up_proj") if self._is_targeted(f"{module}.{name}")]
        is_outer = not stack["inner"] and f"base_model.model.{module}" in self._wrapped_twice
        parameter = "down_proj" if is_outer or not firsts else firsts[0]
        return f"{module}.{parameter}.{stack['factor']}"

    def trained_tokens(self, module: str) -> list[int]:
        ids = self.settings.get("trainable_token_indices")
        if isinstance(ids, dict):
            own = [given for name, given in ids.items() if f".{module}".endswith(f".{plain_name(name)}")]
            ids = next(iter([*own, *ids.values()]), None)
        if not (isinstance(ids, list) and all(type(n) is int and 0 <= n < LARGEST_SIZE for n in ids)):
            raise SourceError(
                f"trainable_token_indices in {ADAPTER_CONFIG} lists no token ids.", MERGE_ADAPTER
            )
        return ids

    def _setting(self, key: str, pattern_key: str, module: str) -> float:
        """As in peft, the first pattern wins that matches the module's name from a dot to its end."""
        try:
            patterns = (self.settings.get(pattern_key) or {}).items()
            own = (
                value
                for pattern, value in patterns
                if regex.match(rf"(.*\.)?({pattern})$", module, timeout=1)
            )
            return float(next(own, self.settings.get(key, 8)))
        except (AttributeError, TypeError, ValueError, TimeoutError, regex.error):
            raise SourceError(
                f"{key} or {pattern_key} in {ADAPTER_CONFIG} is not valid.", MERGE_ADAPTER
            ) from None
