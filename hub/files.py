"""A Hub repository at one commit, seen as `SourceFiles`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import ModelInfo, RepoFile, constants, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from tqdm import tqdm

from ..core import events
from ..core.background import in_background
from ..core.digests import file_digest
from ..core.errors import AccessError, UsageError, failed_access
from ..core.source import read_range, require_file
from .client import ask, explained, hub_api, hub_session
from .rolling import RollingCopies
from .transfers import transfer

ANNOUNCE_FROM_BYTES = 1 << 24
FILES_AT_ONCE = 4
# A safetensors file has its header's length in so many bytes, and then the header.
HEADER_START = 8

Visibility = Literal["public", "gated", "private"]


@dataclass(frozen=True)
class HubFiles:
    """`lfs_digests` are the hashes that the listing gives."""

    label: str
    commit: str
    visibility: Visibility
    sizes: Mapping[str, int]
    lfs_digests: Mapping[str, str]
    _fetched: dict[str, Path] = field(default_factory=dict, compare=False, repr=False)
    _streamed: dict[str, RollingCopies] = field(default_factory=dict, compare=False, repr=False)
    _arriving: dict[str, Callable[[], Path]] = field(default_factory=dict, compare=False, repr=False)

    def cached(self, name: str) -> Path | None:
        """The local copy, if there is one."""
        if name not in self._fetched and name not in self._arriving:
            path = try_to_load_from_cache(self.label, name, revision=self.commit)
            if not isinstance(path, str):
                return None
            self._fetched[name] = Path(path)
        return self._fetched[name]

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        require_file(self, name)
        if length is None or name in self._arriving or self.cached(name):
            return read_range(self.fetch(name), offset, length)
        if name in self._streamed and offset > HEADER_START:
            return self._streamed[name].read(name, offset, length)
        length = min(length, self.sizes[name] - offset)
        if length > 0:
            return ask(self.label, lambda: self._get_range(name, offset, length))
        return b""

    def fetch(self, name: str) -> Path:
        require_file(self, name)
        arrival = self._arriving.get(name)
        if arrival:
            try:
                self._fetched[name] = arrival()
            finally:
                self._arriving.pop(name, None)
        if not self.cached(name):
            if self.is_streamed(name):
                raise UsageError("That needs all of the source's weights on the disk.", "Raise --max-disk.")
            self._fetched[name] = self.download(name)
        return self._fetched[name]

    def start_fetching(self, names: Iterable[str]) -> None:
        """A few at a time, in order. Whoever reads one of them waits for it, and gets its error."""
        missing = [name for name in names if not self.cached(name) and name not in self._arriving]
        for number, name in enumerate(missing):
            earlier = self._arriving.get(missing[number - FILES_AT_ONCE]) if number >= FILES_AT_ONCE else None
            self._arriving[name] = in_background(partial(self._download_after, earlier, name), threads=2)

    def _download_after(self, earlier: Callable[[], Path] | None, name: str) -> Path:
        if earlier:
            earlier()
        return self.download(name)

    @contextmanager
    def streaming(self, names: Iterable[str], folder: Path, room: int) -> Iterator[None]:
        """Within the block, reading these files downloads them into `folder`, `room` bytes at a time."""
        self._streamed.update(dict.fromkeys(names, RollingCopies(folder, room, self.sizes, self.download)))
        try:
            yield
        finally:
            self._streamed.clear()

    def is_streamed(self, name: str) -> bool:
        return name in self._streamed

    def digest(self, name: str) -> str:
        return self.lfs_digests.get(name) or file_digest(self.fetch(name))

    def download(self, name: str, folder: Path | None = None) -> Path:
        """Into the Hub's cache, unless there is a `folder`."""
        size = self.sizes[name]
        with (
            events.step(f"Downloading {name}", size)
            if size >= ANNOUNCE_FROM_BYTES
            else nullcontext() as advance
        ):
            # By commit, never by branch: on a server error the client would return an older copy in silence.
            download = partial(
                hub_api().hf_hub_download,
                self.label,
                name,
                revision=self.commit,
                local_dir=folder,
                tqdm_class=_bar_that_calls(advance, size) if advance else None,
            )
            try:
                path = Path(
                    str(transfer(f"The download of {name}", self.label, "read", self.commit, download))
                )
            except OSError as error:
                error.filename = error.filename or folder or constants.HF_HUB_CACHE
                raise failed_access(error, "--out" if folder else "HF_HOME") from error
        if name in self.lfs_digests and file_digest(path) != self.lfs_digests[name]:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise AccessError(f"{name} of {self.label} arrived damaged.", "Run the command again.")
        return path

    def _get_range(self, name: str, offset: int, length: int) -> bytes:
        url = hf_hub_url(self.label, name, revision=self.commit)
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with hub_session().stream("GET", url, headers=build_hf_headers() | wanted) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and length < self.sizes[name]:
                raise AccessError(
                    f"The server sent all of {name} when asked for a part.",
                    "Set HF_ENDPOINT to a server that honours Range requests.",
                )
            return response.read()


def open_repository(repo: str, revision: str | None = None) -> HubFiles:
    """Resolve the revision to a commit, and list that commit's files."""
    api = hub_api()
    info = ask(repo, lambda: api.model_info(repo, revision=revision))
    with explained(repo):
        tree = api.list_repo_tree(repo, revision=info.sha, recursive=True)
        listed = [e for e in tree if isinstance(e, RepoFile) and not {"", ".."} & set(e.path.split("/"))]
    return HubFiles(
        label=info.id,
        commit=str(info.sha),
        visibility=_visibility(info),
        sizes={entry.path: entry.size for entry in listed},
        lfs_digests={entry.path: entry.lfs.sha256 for entry in listed if entry.lfs},
    )


def visibility_of(repo: str) -> Visibility:
    return _visibility(ask(repo, lambda: hub_api().model_info(repo)))


def _visibility(info: ModelInfo) -> Visibility:
    if info.private:
        return "private"
    return "gated" if info.gated else "public"


def _bar_that_calls(advance: Callable[[int], None], size: int) -> "type[tqdm[Any]]":
    reported = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        """Xet has one bar for the bytes received and one for those written, and a retry makes new ones."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)
            self.done = 0
            self.update(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            nonlocal reported
            self.done = min(size, self.done + int(n or 0))
            advance(max(0, self.done - reported))
            reported = max(reported, self.done)

    return Bar
