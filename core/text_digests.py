"""Hashes that take in a user's text, however large its file is, and whatever line ends it has."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from .cache import remembered
from .digests import REMEMBER_FROM_BYTES, file_digest
from .documents import open_user_text

PIECE_CHARACTERS = 1 << 16


def digest_with_texts(*values: object) -> str:
    """As `digest_of`, where each path stands for the text of that file of the user's."""
    paths = [value for value in values if isinstance(value, Path) and value.is_file()]
    if all(path.stat().st_size < REMEMBER_FROM_BYTES for path in paths):
        return _digest_in_pieces(values)
    inputs = [file_digest(value) if isinstance(value, Path) else value for value in values]
    return str(remembered(["text hash", inputs], lambda: _digest_in_pieces(values)))


def _digest_in_pieces(values: Sequence[object]) -> str:
    """It writes what `json.dumps` would, and never holds a whole text."""
    digest = hashlib.sha256(b"[")
    for place, value in enumerate(values):
        if place:
            digest.update(b", ")
        if not isinstance(value, Path):
            digest.update(json.dumps(value, sort_keys=True).encode())
            continue
        digest.update(b'"')
        with open_user_text(value) as file:
            while piece := file.read(PIECE_CHARACTERS):
                digest.update(json.dumps(piece)[1:-1].encode())
        digest.update(b'"')
    digest.update(b"]")
    return digest.hexdigest()
