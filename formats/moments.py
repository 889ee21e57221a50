"""The second moments of each matrix's inputs, on disk: an 8B model's would not fit in memory together."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Moments:
    """One file for each tensor and expert. Tensors with the same inputs, such as Q and K, share theirs."""

    folder: Path

    def add(self, name: str, matrix: int, rows: NDArray[np.float32]) -> None:
        path = self._path(name, matrix)
        product = rows.T @ rows
        if not path.exists():
            product.tofile(path)
            return
        with path.open("r+b") as file:
            product += np.fromfile(file, np.float32).reshape(product.shape)
            file.seek(0)
            product.tofile(file)

    def share(self, name: str, owner: str, matrix: int) -> None:
        path = self._path(name, matrix)
        if not path.exists():
            path.hardlink_to(self._path(owner, matrix))

    def has(self, name: str, matrix: int) -> bool:
        return self._path(name, matrix).exists()

    def read(self, name: str, matrix: int, width: int) -> NDArray[np.float32]:
        return np.fromfile(self._path(name, matrix), np.float32).reshape(width, width)

    def _path(self, name: str, matrix: int) -> Path:
        return self.folder / f"{name}.{matrix}.moments"
