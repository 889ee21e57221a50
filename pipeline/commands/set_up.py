"""What `make` does before its first command: get the pinned llama.cpp, and meanwhile download the model."""

import shutil
import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ...core import events
from ...core.background import in_background
from ...core.errors import GgufpressError
from ...formats.runtime_names import PINNED_TAG
from ...hub.files import HubFiles
from ...recipes.options import Options
from ...runtime.install import added_folder, server_version
from ...runtime.pin_build import install_pin
from ...runtime.releases import WrongArchiveError, add_runtime, has_recorded_hash
from ..request import resolve

# A larger model waits for the build, which plans the disk.
LARGEST_SHARE_OF_DISK = 0.2


def set_up(recipe: str | None, *, may_fetch: bool) -> None:
    if may_fetch and _fetch_release():
        return
    is_compiled = threading.Event()
    downloaded = in_background(lambda: _download(recipe, is_compiled), threads=2)
    install_pin()
    is_compiled.set()
    downloaded()


def _fetch_release() -> bool:
    """Whether the pin's release is here now, and runs."""
    if not has_recorded_hash(PINNED_TAG):
        return False
    try:
        server = add_runtime(PINNED_TAG)[1].server
    except WrongArchiveError:
        raise
    except GgufpressError as error:
        events.note(f"{error.cause.rstrip('.')}. So it is compiled.")
        return False
    if server and server_version(server) != "unknown":
        return True
    shutil.rmtree(added_folder(PINNED_TAG))
    events.note(f"The release of llama.cpp {PINNED_TAG} does not run on this system. So it is compiled.")
    return False


def _download(recipe: str | None, stop: threading.Event) -> None:
    """The build reports whatever is wrong with the source, and downloads what is still missing."""
    if not recipe:
        return
    with suppress(GgufpressError, OSError):
        checkpoint = resolve(recipe, Options()).checkpoint
        files, names = checkpoint.files, checkpoint.mapped().weight_files
        room = LARGEST_SHARE_OF_DISK * shutil.disk_usage(Path(constants.HF_HUB_CACHE)).free
        if isinstance(files, HubFiles) and sum(files.sizes[name] for name in names) <= room:
            for name in names:
                if not stop.is_set():
                    files.fetch(name)
