"""The kinds of file that hold a checkpoint's tensors. Each is one entry of `CONTAINERS`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from ...core.source import SourceFiles
from .pickle_header import read_pickle_headers
from .safetensors_header import read_safetensors_header
from .stored import Stored

PARALLEL_HEADERS = 16


@dataclass(frozen=True)
class Container:
    """`file_name` is that of a checkpoint in one file."""

    file_name: str
    read_headers: Callable[[SourceFiles, Sequence[str]], list[Stored]]
    needs_torch: bool = False

    @property
    def suffix(self) -> str:
        return Path(self.file_name).suffix

    @property
    def index_name(self) -> str:
        return f"{self.file_name}.index.json"


def _read_safetensors_headers(files: SourceFiles, names: Sequence[str]) -> list[Stored]:
    with ThreadPoolExecutor(PARALLEL_HEADERS) as pool:
        return list(chain.from_iterable(pool.map(partial(read_safetensors_header, files), names)))


# In the order in which transformers looks for them.
CONTAINERS = (
    Container("model.safetensors", _read_safetensors_headers),
    Container("pytorch_model.bin", read_pickle_headers, needs_torch=True),
)


def container_of(name: str) -> Container:
    return next(container for container in CONTAINERS if name.endswith(container.suffix))


def read_stored(files: SourceFiles, names: Sequence[str]) -> list[Stored]:
    """The tensors of all weight files, from their headers."""
    return container_of(names[0]).read_headers(files, names)
