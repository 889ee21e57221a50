"""Layers of different sizes in a class of transformers that builds them all alike. This imports torch."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def config_for_layers(model_class: Any, config: Any) -> Iterator[Any]:
    """The config to load with. Inside the block, each layer is built with its own settings."""
    module = sys.modules[model_class.__module__]
    if not getattr(config, "is_heterogeneous", False) or "per_layer_config" in inspect.getsource(module):
        yield config
        return
    [layer_class] = (getattr(module, name) for name in model_class._no_split_modules)
    build = layer_class.__init__
    changes = {int(layer): own for layer, own in config.to_dict()["per_layer_config"].items()}
    shared = copy.deepcopy(config)
    shared.per_layer_config = None

    def build_own(layer: Any, config: Any, layer_idx: int) -> None:
        own = copy.copy(config)
        own.update(changes.get(layer_idx, {}))
        build(layer, own, layer_idx)

    with patch.object(layer_class, "__init__", build_own):
        yield shared
