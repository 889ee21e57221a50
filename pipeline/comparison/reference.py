"""What the files are compared with: the source's weights, or a file that the user names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...convert.gguf_source import map_gguf
from ...convert.script.conversion import script_model
from ...convert.script.staging import lossless_type
from ...formats.gguf_set import GgufSet
from ...formats.mapped import MappedModel
from ...formats.vocab import vocabulary_keys
from ...measure.scratch_model import estimated_size, stored_quant, write_scratch_model
from ..request import Request
from ..stages.disk import missing_weights
from ..stages.model import Model
from .downloads import download_size


@dataclass(frozen=True)
class Reference:
    """Its weights stay to the end, since each file is read back against them. A `file` is run as it is."""

    name: str
    model: MappedModel
    file: GgufSet | None

    @property
    def is_exact(self) -> bool:
        """Whether it holds the very weights that the files were rounded from."""
        return not (self.file and self.file.is_quantized)


def disk_of_reference(request: Request, model: Model, file: GgufSet | None) -> tuple[int, int]:
    """The bytes that it holds throughout, and those of its scratch file."""
    assert model.mapped
    if file:
        return download_size(file), 0
    download = sum(files.sizes[name] for files, name in missing_weights(request, model))
    size = estimated_size(
        model.mapped, "F32" if model.mapped.packings else lossless_type(request.checkpoint.files)
    )
    return download + size * model.mapped.scripted, size


def open_reference(request: Request, model: Model, file: GgufSet | None, scratch: Path) -> Reference:
    if file:
        file.fetched()
        return Reference(file.file_name, map_gguf(file), file)
    mapped, script = model.mapped, request.converter.script
    assert mapped
    request.checkpoint.fetch_weights(mapped)
    if mapped.scripted and script:
        mapped = script_model(script, request.checkpoint.files, scratch, header_only=False)
    return Reference(f"the source in {stored_quant(mapped)}", mapped, None)


@contextmanager
def runnable(reference: Reference, model: Model, scratch: Path, threads: int) -> Iterator[tuple[Path, ...]]:
    if reference.file:
        yield reference.file.fetched().paths
        return
    path, mapped = scratch / "baseline.gguf", reference.model.without_prediction_layers()
    write_scratch_model(mapped, vocabulary_keys(model.metadata), stored_quant(mapped), path, threads)
    yield (path,)
    path.unlink()
