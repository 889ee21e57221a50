"""The grids of the IQ1 to IQ3 types, as tables in which a kernel looks up a point or its neighbours.

These types store 4 or 8 weights together, as the index of a point on a grid. A point is packed as its odd
coordinates 1, 3, 5 and so on, in a nibble each. A pattern is any row of levels, on the grid or not, packed
in 2 or 3 bits each. The table has three parts:

- For each pattern its point, or, if it has none, the sign bit with the place and the number of the vectors
  that hold its neighbours.
- For each pattern that has a point, that point's index.
- The neighbours: their points, nearest first. The last is repeated to fill whole vectors.
"""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from .lanes import LANES

PATTERNS, MOST_NEIGHBOURS = 1 << 16, 512
OFF_GRID, COUNT_BITS = -(1 << 31), 8
# Each type's grid, and within how many distinct distances of a pattern ggml looks for a point.
GRIDS = {
    "IQ1_S": (quants.IQ1_S, 3),
    "IQ1_M": (quants.IQ1_S, 3),
    "IQ2_XXS": (quants.IQ2_XXS, 2),
    "IQ2_XS": (quants.IQ2_XS, 2),
    "IQ2_S": (quants.IQ2_S, 1),
    "IQ3_XXS": (quants.IQ3_XXS, 2),
    "IQ3_S": (quants.IQ3_S, 3),
}


@cache
def codebook(tensor_type: str) -> NDArray[np.int32]:
    format_, shells = GRIDS[tensor_type]
    format_.init_grid()  # type: ignore[no-untyped-call]
    values, levels = np.unique(np.asarray(format_.grid), return_inverse=True)
    grid = levels.reshape(format_.grid_shape)
    axes = np.arange(grid.shape[1])
    points, level_places = (2 * grid + 1) @ 16**axes, (4 if len(axes) == 8 else 8) ** axes

    entries, indices = np.zeros((2, PATTERNS), np.int32)
    entries[grid @ level_places], indices[grid @ level_places] = points, np.arange(len(grid))
    lists, place = [], 2 * PATTERNS
    narrow_grid = np.ascontiguousarray(grid.T, np.int16)
    for pattern in np.indices([len(values)] * len(axes), np.int16).reshape(len(axes), -1).T:
        if entries[key := pattern @ level_places]:
            continue
        distances = np.square(narrow_grid - pattern[:, None]).sum(axis=0, dtype=np.int16)
        near = np.flatnonzero(distances <= np.flatnonzero(np.bincount(distances))[shells - 1])
        neighbours = points[near[np.argsort(distances[near], kind="stable")]].tolist()
        neighbours += neighbours[-1:] * (-len(neighbours) % LANES)
        entries[key] = OFF_GRID | place // LANES << COUNT_BITS | len(neighbours) // LANES
        lists.append(np.array(neighbours, np.int32))
        place += len(lists[-1])
    assert max(map(len, lists)) <= MOST_NEIGHBOURS
    return np.concatenate([entries, indices, *lists])
