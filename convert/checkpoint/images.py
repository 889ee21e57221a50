"""The settings of a source's image processor, with the defaults of its class in transformers."""

import json
import sys
from importlib.metadata import version
from typing import Any

from ...core.cache import remembered
from ...core.child import Child
from ...core.documents import read_json
from ...core.files import scratch_folder, write_file
from ...core.source import SourceFiles
from .defaults import without_loading_keys

IMAGE_SETTINGS = "preprocessor_config.json"


def saved_image_settings(files: SourceFiles) -> dict[str, Any]:
    """transformers 5 keeps them inside the processor's file, and 4 in a file of their own."""
    nested = read_json(files, "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(files, IMAGE_SETTINGS)


def image_settings(files: SourceFiles) -> dict[str, Any]:
    written = without_loading_keys(saved_image_settings(files))
    if not written:
        return written
    model_type = read_json(files, "config.json").get("model_type")

    def ask() -> Any:
        if "transformers" in sys.modules:
            return _resolve(model_type, written)
        with Child("transformers") as child:
            return child.call(_resolve, model_type, written)

    resolved: dict[str, Any] = remembered(
        ["image processor", model_type, written, version("transformers")], ask
    )
    return written | resolved


def _resolve(model_type: object, written: dict[str, Any]) -> Any:
    """Nothing, for a class that transformers lacks or cannot load here."""
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with scratch_folder() as folder:
            write_file(folder / "config.json", json.dumps({"model_type": model_type}).encode())
            write_file(folder / IMAGE_SETTINGS, json.dumps(written).encode())
            processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, KeyError, OSError, TypeError, ValueError):
        return {}
    return {key: value for key, value in json.loads(processor.to_json_string()).items() if value is not None}
