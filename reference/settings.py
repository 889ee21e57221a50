"""The source's config, as transformers reads it."""

import copy
import json
import re
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from ..core.cache import remembered
from ..core.child import Child
from ..core.documents import read_json
from ..core.source import SourceFiles

# transformers computes these with another type's classes.
RUN_AS = {"kimi_k2": "deepseek_v3", "exaone4_5_text": "exaone4"}
# These choose code or kernels, or would have transformers unpack the weights itself, in 16 bits.
NOT_PASSED_ON = re.compile(
    r"_.*|auto_map|custom_pipelines|\w+_implementation|transformers_weights|(torch_)?dtype|model_type"
    r"|(quantization|compression)_config"
)


def text_settings(written: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The type and the settings of the text model, from all of config.json."""
    own = dict(written)
    if isinstance(written.get("text_config"), dict):
        own = {"model_type": written.get("model_type"), **written["text_config"]}
        own |= {key: written[key] for key in ("architectures", "tie_word_embeddings") if key in written}
    model_type = str(own.get("model_type"))
    return RUN_AS.get(model_type, model_type), own


def make_config(model_type: str, settings: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    passed = {key: value for key, value in settings.items() if not NOT_PASSED_ON.fullmatch(key)}
    return config_class(**config_class._decode_special_floats(copy.deepcopy(passed)))


def text_config(written: Mapping[str, Any]) -> Any:
    """Older multimodal configs keep the text model's settings at their top, or name no type for them."""
    from transformers import CONFIG_MAPPING

    model_type, settings = text_settings(written)
    inner = CONFIG_MAPPING[model_type].sub_configs.get("text_config")
    if inner and getattr(inner, "model_type", ""):
        model_type = inner.model_type
    return make_config(model_type, settings)


def resolved_settings(files: SourceFiles) -> dict[str, Any] | None:
    """The text model's settings with transformers' defaults; None if it does not know or accept them."""
    written = read_json(files, "config.json")

    def resolve() -> Any:
        if "transformers" in sys.modules:
            return _resolve(written)
        with Child("transformers") as child:
            return child.call(_resolve_without_torch, written)

    found: dict[str, Any] | None = remembered(
        ["source's settings", written, version("transformers")], resolve
    )
    return found


def _resolve_without_torch(written: Mapping[str, Any]) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it would double the time.
    return _resolve(written)


def _resolve(written: Mapping[str, Any]) -> Any:
    try:
        config = text_config(written)
    except Exception:  # Each config class refuses with errors of its own.
        return None
    return json.loads(json.dumps(config.to_dict(), default=str))
