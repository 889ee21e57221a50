"""A config as transformers understands it: with its defaults, and old spellings turned into new ones."""

import copy
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from ...core.cache import remembered
from ...core.child import Child
from ...core.errors import SourceError

# Keys with which a config chooses code or files to load. None of them changes what the model computes.
LOADING_KEYS = re.compile(
    r"_.*|auto_map|custom_pipelines|(attn|experts)_implementation|transformers_weights|(torch_)?dtype"
    r"|(quantization|compression)_config|model_type"
)
# transformers makes a list of this length, so these are bounded before it sees them.
LIST_LENGTHS = {"num_hidden_layers": 512, "n_layer": 512, "num_layers": 512, "num_labels": 100_000}
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


@dataclass(frozen=True)
class Resolved:
    """`defaults` are the `values` of an empty config. `aliases` lead to the keys that both use."""

    values: dict[str, Any]
    defaults: dict[str, Any]
    aliases: dict[str, str]


def resolve_config(config_type: str, written: dict[str, Any]) -> Resolved:
    """Importing transformers takes seconds, so the answer is kept in the cache folder."""
    settings = without_loading_keys(written)
    for key, limit in LIST_LENGTHS.items():
        count = settings.get(key)
        if isinstance(count, int) and count > limit:
            raise SourceError(
                f"{key} in config.json is {count:,}; the limit is {limit:,}.", "Check the config."
            )
    inputs = ["config", config_type, settings, version("transformers")]
    return Resolved(*remembered(inputs, lambda: _ask_transformers(config_type, settings)))


def _ask_transformers(config_type: str, settings: dict[str, Any]) -> Any:
    if "transformers" in sys.modules:
        return json.loads(_resolve(config_type, settings))
    with Child("transformers") as child:
        return json.loads(child.call(_resolve_without_torch, config_type, settings))


def without_loading_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not LOADING_KEYS.fullmatch(key)}


def transformers_config(config_type: str, settings: dict[str, Any]) -> Any:
    """An instance of transformers' own class. A repository's code is never looked at."""
    from transformers import CONFIG_MAPPING

    try:
        config_class = CONFIG_MAPPING[config_type]
        # transformers saves an infinity as a small table.
        config = config_class(
            **config_class._decode_special_floats(copy.deepcopy(without_loading_keys(settings)))
        )
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise SourceError(
            f"transformers does not accept config.json as {config_type}: {reason:.400}",
            "Fix that setting, or restore the file from its origin.",
        ) from None
    _require_rope_used(config_type, settings, getattr(config, "rope_parameters", None))
    return config


def _require_rope_used(config_type: str, settings: dict[str, Any], resolved: object) -> None:
    """transformers drops a setting that is not where it looks. The proof would then agree with any file."""
    if not isinstance(resolved, dict):
        return
    # Where each kind of layer has a table of its own, nothing beside those tables is read.
    tables = [table for table in resolved.values() if isinstance(table, dict)] or [resolved]
    for key in ROPE_KEYS:
        for name, value in _numbers(key, settings.get(key)):
            is_used = any(table.get(name) == value for table in tables)
            # Phi-3 keeps this one beside the table too, and that copy wins.
            if not is_used and name != "original_max_position_embeddings":
                where = name if name == key else f"{name:.80} in {key}"
                raise SourceError(
                    f"config.json sets {where} to {json.dumps(value):.80}, "
                    f"which transformers does not use for {config_type}.",
                    "In a copy of the checkpoint, give RoPE's settings once, as transformers reads them: "
                    f"rope_parameters {_shape_of(resolved)}.",
                )


def _numbers(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(key, inner)
    elif type(value) in (int, float):
        yield name, value


def _shape_of(parameters: dict[str, Any]) -> str:
    kinds = sorted(kind for kind, table in parameters.items() if isinstance(table, dict))
    if kinds:
        return f"with one table for each of {' and '.join(kinds)}"
    return "as one table"


def _resolve_without_torch(config_type: str, settings: dict[str, Any]) -> str:
    # transformers imports torch if it finds it, which doubles the time and the memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    return _resolve(config_type, settings)


def _resolve(config_type: str, settings: dict[str, Any]) -> str:
    config = transformers_config(config_type, settings)
    empty = transformers_config(config_type, {})
    values, defaults = (without_loading_keys(each.to_dict()) for each in (config, empty))
    if "num_hidden_layers" not in config.attribute_map and hasattr(config, "num_hidden_layers"):
        values["num_hidden_layers"] = config.num_hidden_layers  # Some classes derive it from a list.
    return json.dumps([values, defaults, config.attribute_map], default=str)
