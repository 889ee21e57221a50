"""Uploads and downloads that fail as other requests do, over LFS and over Xet."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Literal, TypeVar

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..core.errors import AccessError
from .client import (
    PASSING_STATUSES,
    Wait,
    ask,
    explained,
    hub_api,
    hub_session,
    status_of,
    usual_wait,
    with_retries,
)

T = TypeVar("T")
TRANSFER_FAULTS = (RuntimeError, ValueError, OSError)
# hf_xet has classes of its own only for a refused token and a missing object. For any other failure it
# raises a built-in error that carries no response, so its text is the only place that holds the status.
XET_STATUS = re.compile(r"(?:\(|status:? |HTTP )([45]\d\d)\b")
# It does not pass on the storage service's Retry-After either, so a 429 gets so many first waits.
RATE_LIMIT_WAITS = 30


def transfer(what: str, repo: str, right: Literal["read", "write"], revision: str, run: Callable[[], T]) -> T:
    """`what` begins the message. A download needs the right to read, and an upload that to write."""

    def attempt() -> T:
        try:
            with explained(repo):
                return run()
        except TRANSFER_FAULTS as error:
            if f"/xet-{right}-token/" in str(error):
                _ask_for_token(repo, right, revision)
            raise

    try:
        return with_retries(attempt, _wait_for_xet)
    except TRANSFER_FAULTS as error:
        if _is_from_disk(error):
            raise
        status = _status(error)
        cause = f"HTTP {status}" if status else f"{error!s:.300}"
        advice = "Run the command again: it transfers only what is missing."
        if status in (401, 403):
            advice = "Check the token's rights, and the account's storage quota."
        raise AccessError(f"{what} failed ({cause}).", f"{repo} is unchanged. {advice}") from error


def _wait_for_xet(error: Exception, attempt: int) -> Wait | None:
    """Over LFS, the client has already tried again by itself. Its errors have a cause, and hf_xet's none."""
    is_from_xet = isinstance(error, TRANSFER_FAULTS) and not error.__cause__ and not _is_from_disk(error)
    if constants.HF_HUB_DISABLE_XET or not is_from_xet:
        return None
    status = _status(error)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return Wait(status, usual_wait(attempt) * RATE_LIMIT_WAITS)
    gave_no_answer = not status and isinstance(error, ConnectionError | TimeoutError)
    if status in PASSING_STATUSES or gave_no_answer:
        return Wait(status, usual_wait(attempt))
    return None


def _is_from_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and bool(error.errno)


def _status(error: BaseException) -> int | None:
    of_response = status_of(error.__cause__ or error)
    in_text = XET_STATUS.search(str(error))
    if of_response or not in_text:
        return of_response
    return int(in_text[1])


def _ask_for_token(repo: str, right: str, revision: str) -> None:
    """As hf_xet did. If the Hub itself refuses, this waits as long as it asks, or fails with its words."""
    url = f"{hub_api().endpoint}/api/models/{repo}/xet-{right}-token/{revision}"
    ask(repo, lambda: hf_raise_for_status(hub_session().get(url, headers=build_hf_headers())))
