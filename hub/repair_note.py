"""The block that a repair adds to someone's README."""

from collections.abc import Sequence

from ..formats.outcomes import RepairedFile
from .marked_block import block_of, with_block
from .pages import render

INTRODUCTION = """\
## Repaired headers

ggufpress corrected these header keys, and checked each file's tokens and chats against the source model.
The tensors are unchanged, and were not judged.
"""


def with_repair_note(readme: bytes, files: Sequence[RepairedFile]) -> bytes:
    """Earlier repairs stay listed."""
    earlier = block_of(readme) or INTRODUCTION
    return with_block(readme, f"{earlier}\n{render('repair.md.jinja', files=files)}")
