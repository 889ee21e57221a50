"""From a source to its mapped model: find its family, judge the config, then account for the tensors."""

import pkgutil
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from ...core.documents import read_json
from ...core.errors import SourceError, UnknownArchitectureError
from ...core.events import warn
from ...core.overlay import AdaptedFiles
from ...core.source import SourceFiles, require_file
from ...formats.mapped import MappedModel, MappedTensor
from ..checkpoint.config import Config, UnmappedSettingError
from ..checkpoint.merged import MergedWeights, open_weights
from ..checkpoint.packing import read_packings
from ..checkpoint.pooling import refuse_dense_modules
from ..checkpoint.select import select_weights
from ..checkpoint.weights import OTHER_SENSES
from .mapper import Mapper, UnfitPredictionError

# FSDP training puts its own name before the class's.
CLASS_NAME = re.compile(r"(?:FSDP)?(\w+?)(?:Text)?(For[A-Z]\w+|(?:(?:With)?LMHead|Encoder)?Model)")
SHARED_WITH_TEXT = ("architectures", "tie_word_embeddings", "image_token_id")


def supported_architectures() -> tuple[str, ...]:
    folder = Path(__file__).parents[1] / "architectures"
    return tuple(sorted(module.name for module in pkgutil.iter_modules([str(folder)])))


def map_model(files: SourceFiles) -> MappedModel:
    """From the config and the headers of the weight files. Tensors are read when they are asked for."""
    try:
        model = _map_model(files, with_prediction_layers=True)
    except UnfitPredictionError as error:
        model = replace(_map_model(files, with_prediction_layers=False), unfit_prediction=error.cause)
    if isinstance(files, AdaptedFiles):
        return replace(model, base=partial(map_model, files.base))
    return model


def _map_model(files: SourceFiles, *, with_prediction_layers: bool) -> MappedModel:
    family, head, config = _judged_config(files)
    written = read_json(files, "config.json")
    selection = select_weights(files)
    weights = open_weights(files, selection.names, getattr(family, "RENAMES", ()))
    if isinstance(weights, MergedWeights) and (rows := weights.embedding_rows):
        config = Config(config.type, config.written | {"vocab_size": rows})
    m = Mapper(config, weights, head, files, with_prediction_layers)
    family.map_weights(m)
    m.skip(OTHER_SENSES, "the vision and audio parts, which are no part of the text model")
    if weights.decoded:
        weights.skip_zero_biases()
        m.notes.append(_packing_note(weights.decoded, m.tensors))
    if "AutoModel" in str(written.get("auto_map")):
        m.notes.append(
            f"The source's own model code was not run. It was read as transformers' {config.type}."
        )
    m.notes += selection.warnings
    for warning in selection.warnings:
        warn(warning)
    return m.finish(selection.names)


def _packing_note(packings: Collection[str], tensors: Sequence[MappedTensor]) -> str:
    names = " and ".join(sorted(packings))
    note = f"The source was already quantized, as {names}. No file can be more exact than that."
    same = sorted({tensor.grid_type for tensor in tensors if tensor.grid_type})
    if same:
        note += (
            f" The type {' or '.join(same)} has the same levels, so it is repacked and not quantized again."
        )
    return note


def _judged_config(files: SourceFiles) -> tuple[ModuleType, str, Config]:
    require_file(files, "config.json")
    written = read_json(files, "config.json")
    read_packings(files, written)
    family, head = _family_and_head(written)
    config = Config(*text_config(written))
    family.map_weights(dry_run := Mapper(config, None, head, files))
    if dry_run.architecture != "gemma-embedding":
        refuse_dense_modules(files)
    config.refuse_unread()
    return family, head, config


def unmapped_because(files: SourceFiles) -> SourceError | None:
    """The refusal, if it is one that another converter could help with."""
    try:
        _judged_config(files)
    except (UnknownArchitectureError, UnmappedSettingError) as refusal:
        return refusal
    except SourceError:
        return None
    return None


def maps_class(model_type: str, class_name: str) -> bool:
    """Whether a checkpoint of this class goes to a file here, and not to llama.cpp's converter."""
    try:
        _family_and_head({"model_type": model_type, "architectures": [class_name]})
    except UnknownArchitectureError:
        return False
    return True


def text_config(written: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """transformers' name for the text model's config, and its settings, also for a family without a file."""
    nested = written.get("text_config")
    if not isinstance(nested, dict):
        return _config_type(written.get("model_type")), written
    shared = {key: written[key] for key in SHARED_WITH_TEXT if key in written}
    return _config_type(nested.get("model_type") or written.get("model_type")), nested | shared


def _family(model_type: object) -> ModuleType | None:
    name = str(model_type).replace("-", "_").removesuffix("_text")
    if name in supported_architectures():
        return import_module(f"..architectures.{name}", __package__)
    return None


def _config_type(model_type: object) -> str:
    return str(getattr(_family(model_type), "CONFIG_TYPE", model_type))


def _family_and_head(written: dict[str, Any]) -> tuple[ModuleType, str]:
    model_type = written.get("model_type")
    classes = written.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not model_type and not name:
        raise SourceError("config.json names no model_type.", "Use a checkpoint that transformers saved.")
    family = _family(model_type)
    text_type = text_config(written)[0]
    # Qwen's own code nests an Omni model's configs in a way that transformers' class of that name does not.
    if family is None or "thinker_config" in written:
        raise _unknown(f"{model_type} ({name})" if name and model_type else name or str(model_type))
    if text_type in getattr(family, "OTHER_TEXT_TYPES", ()):
        family = cast(ModuleType, _family(text_type))
    elif text_type != _config_type(model_type):
        raise _unknown(f"{text_type or 'a text model without a model_type'} inside {model_type}")
    if not name:
        return family, "Model"
    # A class of the repository's own may compute anything, whatever model_type it borrows.
    parts = CLASS_NAME.fullmatch(name[:200])
    stems = {known.replace("_", "") for known in supported_architectures()}
    if not parts or parts[1].lower().replace("_", "") not in stems:
        raise _unknown(name)
    return family, parts[2]


def _unknown(name: str) -> UnknownArchitectureError:
    return UnknownArchitectureError(
        f"ggufpress cannot convert the architecture {name:.200} by itself.",
        "llama.cpp's converter takes over once torch is installed: pip install 'ggufpress[reference]'",
    )
