"""A Hub repository that receives a release in one commit, guarded by its parent."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, get_token
from huggingface_hub.lfs import UploadInfo

from ..core import events
from ..core.digests import digest_of
from ..core.errors import AccessError
from .client import (
    MissingRepositoryError,
    ask,
    explained,
    hub_api,
    may_pass,
    status_of,
    with_retries,
)
from .commits import Operation, send
from .destination import StagedFilesGone, changed_after_gate
from .files import HubFiles, Visibility, open_repository, visibility_of
from .transfers import TRANSFER_FAULTS, transfer

BRANCH_MOVED = (409, 412)
# The Hub does not document how it refuses a commit that names an upload which it has dropped.
COMMIT_INVALID = (400, 404, 422)


class HubDestination:
    def __init__(self, repo: str, *, private: bool = False, pull_request: bool = False) -> None:
        self.repo = repo
        self.address = f"hf://{repo}"
        self._private = private
        self._pull_request = pull_request
        self._additions: list[CommitOperationAdd] = []
        self._digests: dict[str, str] = {}
        self._resumed = False
        self.files: HubFiles | None
        try:
            self.files = open_repository(repo)
        except MissingRepositoryError:
            self.files = None

    @property
    def visibility(self) -> Visibility:
        if self.files:
            return self.files.visibility
        return "private" if self._private else "public"

    def prove_access(self) -> None:
        api = hub_api()
        if not get_token():
            raise AccessError(
                f"Publishing to {self.repo} needs a Hub token.", "Run `hf auth login`, or set HF_TOKEN."
            )
        if not self.files:
            ask(self.repo, lambda: api.create_repo(self.repo, private=self._private, exist_ok=True))
            self.files = open_repository(self.repo)
        if self._private:
            self._require_still_private()
        # Creating proves nothing: the client hides a refusal if the repository can be read.
        ask(self.repo, lambda: api.auth_check(self.repo, write=not self._pull_request))

    def send_ahead(self, name: str, path: Path) -> None:
        """The Hub keeps the bytes under their hash, in no commit, and does not ask for them again."""
        with suppress(httpx2.HTTPError, *TRANSFER_FAULTS), events.step(f"Uploading {name} meanwhile"):
            addition = CommitOperationAdd(name, path)
            hub_api().preupload_lfs_files(self.repo, [addition], create_pr=self._pull_request)

    def stage(self, name: str, path: Path, sha256: str, *, move: bool = False) -> None:
        with events.step(f"Uploading {name}"):
            addition = CommitOperationAdd(name, path)
            if addition.upload_info.sha256.hex() != sha256:
                raise changed_after_gate(path)
            self._upload_ahead(addition, sha256)
        if addition.path_or_fileobj:  # Not kept in LFS, so its bytes travel with the commit.
            addition.path_or_fileobj = path.read_bytes()
        if move:
            path.unlink()

    def outlasts_run(self, name: str) -> bool:
        return any(each.path_in_repo == name and each._is_uploaded for each in self._additions)

    def stage_again(self, name: str, size: int, sha256: str) -> None:
        # The client has no call for this. It is how `preupload_lfs_files` leaves a file that it has sent.
        addition = CommitOperationAdd(name, b"")
        addition.upload_info = UploadInfo(sha256=bytes.fromhex(sha256), size=size, sample=b"")
        addition._upload_mode, addition._is_uploaded = "lfs", True
        self._additions.append(addition)
        self._digests[name], self._resumed = sha256, True

    def stage_bytes(self, name: str, data: bytes) -> None:
        self._upload_ahead(CommitOperationAdd(name, data), hashlib.sha256(data).hexdigest())

    def commit(self, message: str, delete: Collection[str] = ()) -> str:
        if self._pull_request:  # The title tells a later run that this very change is already proposed.
            message = f"{message} ({digest_of(self._digests, sorted(delete))[:12]})"
        if self.visibility == "private":  # A build can take hours.
            self._require_still_private()
        with events.step(f"Committing to {self.repo}"), explained(self.repo):
            return self._proposal(message) or self._commit_once(message, delete)

    def _require_still_private(self) -> None:
        if visibility_of(self.repo) != "private":
            raise AccessError(
                f"{self.repo} is no longer private, so nothing was published.",
                "Make it private in its settings, or publish elsewhere.",
            )

    def _upload_ahead(self, addition: CommitOperationAdd, sha256: str) -> None:
        name = addition.path_in_repo
        upload = partial(hub_api().preupload_lfs_files, self.repo, [addition], create_pr=self._pull_request)
        transfer(
            f"The upload of {name}", self.repo, "write", "main" + "?create_pr=1" * self._pull_request, upload
        )
        # The client would leave such a file out of the commit, with only a line in its log.
        if addition._should_ignore:
            raise AccessError(
                f"The Hub would ignore {name}, so nothing was published.",
                f"Remove the pattern that matches it from .gitignore in {self.repo}.",
            )
        self._additions.append(addition)
        self._digests[name] = sha256

    def _commit_once(self, message: str, delete: Collection[str]) -> str:
        def send_unless_landed() -> str:
            try:
                return self._send(message, delete)
            except httpx2.HTTPError as error:
                moved = status_of(error) in BRANCH_MOVED
                if moved or may_pass(error):
                    # A commit can be applied although its request failed, so look before sending it again.
                    landed = self._landed(message, delete, moved)
                    if landed:
                        return landed
                raise

        return with_retries(send_unless_landed)

    def _send(self, message: str, delete: Collection[str]) -> str:
        assert self.files
        try:
            operations: list[Operation] = [*self._additions, *map(CommitOperationDelete, sorted(delete))]
            commit, url = send(self.files, operations, message, as_pull_request=self._pull_request)
        except JSONDecodeError as error:  # The client parses the card's check before it looks at the status.
            raise httpx2.RemoteProtocolError("The Hub's answer was not JSON.") from error
        except (ValueError, httpx2.HTTPError) as error:
            if self._resumed and status_of(error) in COMMIT_INVALID:
                raise StagedFilesGone(
                    f"The Hub refused the commit (HTTP {status_of(error)}). It may have dropped the shards "
                    "that an earlier run uploaded.",
                    "Run the command again: it now makes all shards anew.",
                ) from error
            if not isinstance(error, ValueError):
                raise
            if error.__cause__ and may_pass(error.__cause__):
                raise error.__cause__ from None
            raise AccessError(f"The Hub refused the commit: {error}", "Fix that, then run again.") from error
        wrong = self._differences(open_repository(self.repo, commit), delete)
        if wrong:
            raise AccessError(
                f"After the commit, {self.repo} does not hold what was sent: {', '.join(wrong)}.",
                "Check the repository's .gitignore, then run the command again.",
            )
        return url

    def _landed(self, message: str, delete: Collection[str], moved: bool) -> str | None:
        proposal = self._proposal(message)
        if proposal:
            return proposal
        head = open_repository(self.repo)
        if not self._differences(head, delete):
            return f"{hub_api().endpoint}/{self.repo}/commit/{head.commit}"
        if moved or (self.files and head.commit != self.files.commit):
            raise AccessError(
                f"The branch of {self.repo} moved during this run, so nothing was committed.",
                "Run the command again: it starts from the new commit, and sends only what is missing.",
            )
        return None

    def _proposal(self, title: str) -> str | None:
        if not self._pull_request:
            return None
        listing = hub_api().get_repo_discussions
        try:
            proposals = ask(
                self.repo,
                lambda: list(listing(self.repo, discussion_type="pull_request", discussion_status="open")),
            )
        except MissingRepositoryError:  # A mirror without discussions has no open ones.
            return None
        return next((proposal.url for proposal in proposals if proposal.title == title), None)

    def _differences(self, files: HubFiles, delete: Collection[str]) -> list[str]:
        wrong = [
            n for n, sha256 in self._digests.items() if n not in files.sizes or files.digest(n) != sha256
        ]
        return wrong + [name for name in delete if name in files.sizes]
