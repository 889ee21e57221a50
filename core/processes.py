"""Ending the programs that a child started."""

from contextlib import suppress


def end_descendants(pid: int) -> None:
    """For those that left the child's process group. The group in turn has those that lost their parent."""
    import psutil  # Most children end without ever needing it.

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
