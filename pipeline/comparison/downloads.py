"""Others' files on this machine, one at a time, within the disk that is allowed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import AccessError, UsageError
from ...core.files import free_disk, scratch_folder
from ...core.sizes import human_size
from ...formats.gguf_set import GgufSet
from ...formats.output import Output, labelled_quant
from ...hub.files import HubFiles


def download_size(file: GgufSet) -> int:
    files = file.files
    return file.size if isinstance(files, HubFiles) and not all(map(files.cached, file.names)) else 0


@contextmanager
def on_disk(file: GgufSet, scratch: Path) -> Iterator[Output]:
    """A download is gone when the block ends."""
    files = file.files
    with scratch_folder(scratch) as folder:
        if isinstance(files, HubFiles) and download_size(file):
            paths = tuple(files.download(name, folder) for name in file.names)
        else:
            paths = file.fetched().paths
        yield Output(labelled_quant(file.header) or file.precision, paths)


def require_disk(held: int, in_turn: Sequence[int], max_disk: int | None, scratch: Path) -> None:
    """Bytes that stay to the end, and those of the files that come and go."""
    needed = held + max(in_turn)
    cause = f"The comparison needs {human_size(needed, up=True)} of disk"
    advice = "Leave out the largest file, lower --tokens, or name a smaller --baseline."
    if max_disk and needed > max_disk:
        raise UsageError(f"{cause}, and --max-disk is {human_size(max_disk)}.", advice)
    if needed > free_disk(scratch):
        raise AccessError(
            f"{cause} at {scratch.parent}, and {human_size(free_disk(scratch))} is free.", advice
        )
