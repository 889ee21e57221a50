"""Tending a process: its descendants, and its garbage collector."""

import gc
from contextlib import suppress


def end_descendants(pid: int) -> None:
    """For those that left the child's process group. The group in turn has those that lost their parent."""
    import psutil  # Most children end without ever needing it.

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def collect_garbage_rarely() -> None:
    """Imports and vocabularies make many lasting objects, which Python would search again and again."""
    gc.set_threshold(50_000)
