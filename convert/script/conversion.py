"""A model or a projector from llama.cpp's script. Every later stage treats the model as any other."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ...core import events
from ...core.digests import digest_of
from ...core.errors import SourceError
from ...core.files import scratch_folder
from ...core.overlay import AdaptedFiles
from ...core.source import FolderFiles, SourceFiles
from ...formats.gguf_set import GgufSet
from ...formats.header import Header
from ...formats.header_reader import read_header
from ...formats.mapped import MappedModel
from ...runtime.architectures import require_architecture
from ...runtime.script import Script
from ..checkpoint.parts import has_prediction_layers
from ..checkpoint.pooling import refuse_dense_modules
from ..checkpoint.select import weight_files
from ..gguf_source import map_gguf
from .staging import lossless_type, settings_files, stage, write_image_settings

SCRIPT_OUTPUT = "script.gguf"


def script_inputs(script: Script, files: SourceFiles) -> str:
    """A hash of all but the weights that the script's tensors may depend on."""
    names = [name for name in settings_files(files.sizes) if name.endswith("config.json")]
    names = [name for name in names if name not in ("tokenizer_config.json", "generation_config.json")]
    return digest_of(script.version, {name: files.digest(name) for name in names})


def script_model(script: Script, files: SourceFiles, scratch: Path, *, header_only: bool) -> MappedModel:
    """With `header_only`, nothing is downloaded, and the tensors cannot be read."""
    refuse_dense_modules(files)
    stored = lossless_type(files)
    model = _script_model(script, files, scratch / SCRIPT_OUTPUT, stored, header_only=header_only)
    if not isinstance(files, AdaptedFiles):
        return model
    path = scratch / f"base-{SCRIPT_OUTPUT}"
    base = partial(_script_model, script, files.base, path, stored, header_only=header_only)
    return replace(model, base=cache(base))


def _script_model(
    script: Script, files: SourceFiles, path: Path, stored: str, *, header_only: bool
) -> MappedModel:
    header = _run(script, files, path, "--outtype", stored.lower(), header_only=header_only)
    if header_only:
        require_architecture(header.get("general.architecture"))
    if all(tensor.name != "token_embd.weight" for tensor in header.tensors):
        raise SourceError(
            f"llama.cpp's script gave {files.label} no token embedding.", "It is not a text model."
        )
    written = GgufSet(FolderFiles(path.parent, depth=0), (path.name,))
    return replace(
        map_gguf(written, f"llama.cpp's script, with inputs {script_inputs(script, files)[:16]}"),
        scripted=True,
        weight_files=weight_files(files),
        notes=(f"The tensors were mapped by llama.cpp's convert_hf_to_gguf.py ({script.version}).",),
    )


def write_projector(
    script: Script, files: SourceFiles, name: str, path: Path, tensor_type: str, *, header_only: bool
) -> Header:
    """The header has the model's `name`, and not that of the source's folder."""
    options = ("--mmproj", "--outtype", tensor_type.lower())
    return _run(script, files, path, *options, header_only=header_only, name=name)


def write_draft(
    script: Script, files: SourceFiles, target: SourceFiles, path: Path, *, header_only: bool
) -> Header:
    """EAGLE-3, DFlash and their like have no tokenizer of their own, and take the `target`'s."""
    with scratch_folder(path.parent) as folder:
        stage(target, folder, header_only=header_only)
        options = ("--outtype", "q8_0", "--target-model-dir", str(folder.absolute()))
        return _run(script, files, path, *options, header_only=header_only)


def _run(
    script: Script, files: SourceFiles, path: Path, *options: str, header_only: bool, name: str = ""
) -> Header:
    title = "Asking llama.cpp's script for its tensors" if header_only else "Running llama.cpp's script"
    with events.step(title), scratch_folder(path.parent) as folder:
        # The script takes the model's name from its folder's.
        checkpoint = folder / "source" / (name or files.label).rpartition("/")[2]
        stage(files, checkpoint, header_only=header_only)
        if "--mmproj" in options:
            write_image_settings(files, checkpoint)
        script.run(
            checkpoint,
            folder / "mmproj-out.gguf",
            *options,
            header_only=header_only,
            has_mtp=has_prediction_layers(files),
        )
        (folder / "mmproj-out.gguf").replace(path)
    return read_header(path)
