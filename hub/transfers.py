"""Uploads and downloads that fail as other requests do, over LFS and over Xet."""

import re
from collections.abc import Callable
from http import HTTPStatus
from itertools import count
from typing import Literal, TypeVar

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..core.errors import AccessError
from .client import (
    ATTEMPTS,
    PASSING_STATUSES,
    ask,
    explained,
    hub_api,
    hub_session,
    status_of,
    usual_wait,
    wait,
)

T = TypeVar("T")
# hf_xet gives no response with its errors, only a text.
XET_STATUS = re.compile(r"(?:\(|status:? |HTTP )([45]\d\d)\b")
# It does not pass on the storage service's Retry-After either, so a 429 gets so many first waits.
RATE_LIMIT_WAITS = 30


def transfer(what: str, repo: str, right: Literal["read", "write"], revision: str, run: Callable[[], T]) -> T:
    """`what` begins the message. A download needs the right to read, and an upload that to write."""
    for attempt in count():
        try:
            with explained(repo):
                return run()
        except (RuntimeError, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # From the disk, and not from hf_xet.
                raise
            status, over_xet = _status(error), not constants.HF_HUB_DISABLE_XET and not error.__cause__
            if f"/xet-{right}-token/" in str(error):
                _ask_for_token(repo, right, revision)
            may_pass = status in PASSING_STATUSES or (
                not status and isinstance(error, ConnectionError | TimeoutError)
            )
            if not (over_xet and may_pass) or attempt == ATTEMPTS - 1:
                cause = f"HTTP {status}" if status else f"{error!s:.300}"
                advice = "Run the command again: it transfers only what is missing."
                if status in (401, 403):
                    advice = "Check the token's rights, and the account's storage quota."
                raise AccessError(f"{what} failed ({cause}).", f"{repo} is unchanged. {advice}") from error
            wait(
                status,
                usual_wait(attempt) * (RATE_LIMIT_WAITS if status == HTTPStatus.TOO_MANY_REQUESTS else 1),
            )
    raise AssertionError("unreachable")


def _status(error: BaseException) -> int | None:
    found = XET_STATUS.search(str(error))
    return status_of(error.__cause__ or error) or (int(found[1]) if found else None)


def _ask_for_token(repo: str, right: str, revision: str) -> None:
    """As hf_xet did. If the Hub itself refuses, this waits as long as it asks, or fails with its words."""
    url = f"{hub_api().endpoint}/api/models/{repo}/xet-{right}-token/{revision}"
    ask(repo, lambda: hf_raise_for_status(hub_session().get(url, headers=build_hf_headers())))
