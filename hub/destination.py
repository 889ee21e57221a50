"""What a place must do to receive a release."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from ..core.errors import AccessError
from ..core.source import SourceFiles
from .files import Visibility


class Destination(Protocol):
    """Files are staged one by one, unseen. `commit` then makes all of them visible together."""

    @property
    def address(self) -> str: ...

    @property
    def repo(self) -> str | None:
        """The Hub id, if this is on the Hub."""

    @property
    def visibility(self) -> Visibility | None:
        """Of the repository as it is, or as it will be created. A folder has none."""

    @property
    def files(self) -> SourceFiles | None:
        """What it held when it was opened; None if it does not exist yet."""

    def prove_access(self) -> None:
        """Create it if need be, and fail now if a commit would be denied."""

    def send_ahead(self, name: str, path: Path) -> None:
        """Make a later `stage` of these bytes quick. This stages nothing, and may fail without a word."""

    def stage(self, name: str, path: Path, sha256: str, *, move: bool = False) -> None:
        """Take a file that must have this hash. With `move`, it is gone from `path` afterwards."""

    def outlasts_run(self, name: str) -> bool:
        """Whether a later run could `stage_again` this staged file, should this one never commit."""

    def stage_again(self, name: str, size: int, sha256: str) -> None:
        """Take a file that an earlier run staged here. If it is gone, `commit` raises `StagedFilesGone`."""

    def stage_bytes(self, name: str, data: bytes) -> None: ...

    def commit(self, message: str, delete: Collection[str] = ()) -> str:
        """Returns where the result can be seen."""


class StagedFilesGone(AccessError):
    """The place has dropped files that an earlier run staged."""


def changed_after_gate(path: Path) -> AccessError:
    return AccessError(
        f"{path} changed after its gate, so nothing was published.", "Run the command again to rebuild it."
    )
