"""One file for each family, named after its `model_type`, with a function `map_weights(m: Mapper)`.

A file sets `CONFIG_TYPE` where transformers has another name for the config of its text model.
"""

from ..mapping.families import map_model, supported_architectures

__all__ = ["map_model", "supported_architectures"]
