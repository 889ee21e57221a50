"""One quant on disk, as the gate sees it."""

from dataclasses import dataclass
from pathlib import Path

from .header import Header
from .header_reader import read_header


@dataclass(frozen=True)
class Output:
    """`paths` is one file, or all shards in order. `with_imatrix`: an importance matrix shaped it."""

    quant: str
    paths: tuple[Path, ...]
    with_imatrix: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(path.name for path in self.paths)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def headers(self) -> list[Header]:
        return [read_header(path) for path in self.paths]


def has_imatrix(header: Header) -> bool:
    return any(key.startswith("quantize.imatrix.") for key in header.metadata)
