"""bitsandbytes' int8: each row in units of its largest weight over 127."""

import numpy as np

from ..grids import require_fit
from ..lazy import Lazy
from ..packing import Packing, Scheme, marked_by
from ..scales import SCALE_TYPES, scaled
from ..stored import StoredTensors


def declared_by(scheme: Scheme) -> bool:
    return scheme.method == "bitsandbytes" and bool(scheme.settings.get("load_in_8bit"))


def decode(tensors: StoredTensors, name: str, scheme: Scheme) -> Lazy:
    levels = tensors.raw(name, ("I8",))
    largest = tensors.raw(name.removesuffix("weight") + "SCB", SCALE_TYPES)
    # Early versions could store the matrix in tiles for one kind of GPU.
    layout = tensors.raw(f"{name}_format", ("U8",)) if f"{name}_format" in tensors.stored else None
    require_fit(not (layout and layout.whole().any()), name)
    return scaled(levels.apply("over 127", lambda values: values / np.float32(127)), largest, ())


PACKING = Packing("bitsandbytes int8", "bitsandbytes", declared_by, marked_by("SCB"), decode)
