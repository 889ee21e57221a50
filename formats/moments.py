"""What calibration knows of one matrix's inputs, for as long as that matrix is being rounded."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Drift:
    """How the float model's inputs X differ from those, X̂, of a model whose earlier weights are rounded.

    R is how its residual stream differs, for a matrix whose result is added to that.
    """

    # (X - X̂)ᵀ X̂ and Rᵀ X̂.
    of_inputs: Floats
    of_residual: Floats | None
    # X - X̂ and R, for the tokens that are held out.
    held_out_inputs: Floats
    held_out_residual: Floats | None


@dataclass(frozen=True)
class Moments:
    """`products` are the second moments X̂ᵀ X̂ over so many `tokens`. The rows `held_out` are others.

    Each token's row has been scaled to about unit length.
    """

    products: Floats
    tokens: int
    held_out: Floats
    drift: Drift | None = None
