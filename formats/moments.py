"""What calibration knows of one matrix's inputs, for as long as that matrix is being rounded."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
RowNumbers = NDArray[np.intp]


@dataclass(frozen=True)
class Drift:
    """How far a model whose earlier weights are rounded is from the float one, at a matrix with the inputs X̂.

    The difference D is that in the inputs or, if it `is_of_results`, what the matrix's results lack.
    """

    # Dᵀ X̂.
    products: Floats
    # D, for the tokens that are held out.
    held_out: Floats
    is_of_results: bool

    def missed(self, rows: Floats, numbers: RowNumbers) -> Floats:
        """For each of these rows of the matrix, what its results lack, times X̂."""
        return self.products[numbers] if self.is_of_results else rows @ self.products

    def missed_on_held_out(self, rows: Floats, numbers: RowNumbers) -> Floats:
        """What the results of these rows lack, with a row for each token."""
        return self.held_out[:, numbers] if self.is_of_results else self.held_out @ rows.T


@dataclass(frozen=True)
class Moments:
    """`products` are the second moments X̂ᵀ X̂ over so many `tokens`. The rows `held_out` are others.

    Each token's row has been scaled to about unit length.
    """

    products: Floats
    tokens: int
    held_out: Floats
    drift: Drift | None = None
