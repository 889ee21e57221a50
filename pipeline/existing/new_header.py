"""A file's tensor bytes under another header, with proof that they did not change."""

import hashlib
from dataclasses import replace
from pathlib import Path

from ...core import events
from ...core.errors import AccessError
from ...core.files import writing
from ...formats.header import Metadata, encode_header
from ...formats.header_reader import read_header
from ...formats.report import Check
from ...hub.files import HubFiles
from .files import ExistingFile

PIECE_BYTES = 32 << 20


def write_with_header(file: ExistingFile, metadata: Metadata, path: Path) -> Check:
    """Write the first file of `file` to `path`. It is read in pieces, so no other copy takes disk."""
    files, name, old = file.files, file.names[0], file.headers[0]
    size = files.sizes[name]
    whole = hashlib.sha256(files.read(name, 0, old.data_start))
    tensors = hashlib.sha256()
    with (
        writing(path),
        path.open("wb") as copy,
        events.step(f"Copying the tensors of {name}", size) as advance,
    ):
        copy.write(encode_header(replace(old, metadata=metadata)))
        for offset in range(old.data_start, size, PIECE_BYTES):
            piece = files.read(name, offset, PIECE_BYTES)
            whole.update(piece)
            tensors.update(piece)
            advance(copy.write(piece))
    if isinstance(files, HubFiles) and files.lfs_digests.get(name) not in (None, whole.hexdigest()):
        raise AccessError(f"{file.path} arrived damaged.", "Run the command again.")
    new = read_header(path)
    with path.open("rb") as written:
        written.seek(new.data_start)
        same = (
            new.tensors == old.tensors and hashlib.file_digest(written, "sha256").digest() == tensors.digest()
        )
    return Check(
        name="tensors_unchanged",
        status="passed" if same else "failed",
        summary=f"The tensors' table and bytes {'equal' if same else 'do not equal'} the original's.",
        figures={"sha256": tensors.hexdigest()},
    )
