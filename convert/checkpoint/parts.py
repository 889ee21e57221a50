"""What a checkpoint holds besides its text model: towers that see or hear, and prediction layers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.documents import read_json
from ...core.source import SourceFiles
from .containers import read_stored
from .select import weight_files
from .weights import NOT_TEXT, plain_name

LAYER = re.compile(r"\b(layers|layer|h|block)\.(\d+)\.")
VISION_SETTINGS = re.compile(r"(vision|visual)(_encoder|_tower)?_config|mm_vision_tower|img_processor")
AUDIO_SETTINGS = re.compile(r"(audio|speech|sound)(_encoder|_tower)?_config|audio_(model_id|processor)")


def sees(files: SourceFiles) -> bool:
    return any(map(VISION_SETTINGS.fullmatch, _set_keys(read_json(files, "config.json"))))


def hears(files: SourceFiles) -> bool:
    return any(map(AUDIO_SETTINGS.fullmatch, _set_keys(read_json(files, "config.json"))))


def has_prediction_layers(files: SourceFiles) -> bool:
    """By the tensors, since a config may declare layers that were not saved."""
    config = read_json(files, "config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for tensor in read_stored(files, weight_files(files)):
        layer = LAYER.search(name := plain_name(tensor.name))
        is_past_last = (
            layer and int(layer[2]) == text.get("num_hidden_layers") and not NOT_TEXT.fullmatch(name)
        )
        if "mtp" in name or is_past_last:
            return True
    return False


def _set_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """Omni models keep their towers' settings one level down."""
    for key, value in config.items():
        if value:
            yield key
        if isinstance(value, dict):
            yield from (inner for inner, setting in value.items() if setting)
