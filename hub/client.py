"""Calls to the Hub that time out, wait when told to, and fail with a cause."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import httpx2
from huggingface_hub import HfApi, errors, get_session, set_client_factory
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, parse_ratelimit_headers
from huggingface_hub.utils._http import default_client_factory

from ..core import events
from ..core.errors import AccessError, GgufpressError, SourceError

T = TypeVar("T")

ATTEMPTS = 4
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 600
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
HUB_FAULTS = (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


class Wait(NamedTuple):
    """The pause before the next attempt, and the HTTP status that called for it."""

    status: int | None
    seconds: float


class MissingRepositoryError(AccessError):
    """No such repository, or a private one: the Hub does not say which."""


def hub_api() -> HfApi:
    _install_timeout()
    return HfApi()


def hub_session() -> httpx2.Client:
    _install_timeout()
    return get_session()


@cache
def _install_timeout() -> None:
    # The client has no timeout, and many of its calls pass `timeout=None`, which would undo a default.
    def limit(request: httpx2.Request) -> None:
        seconds = float(os.environ.get("GGUFPRESS_HUB_TIMEOUT", "120"))
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {k: given.get(k) or seconds for k in httpx2.Timeout(None).as_dict()}

    def make_client() -> httpx2.Client:
        client = default_client_factory()
        client.event_hooks["request"].append(limit)
        return client

    set_client_factory(make_client)


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return response.status_code if isinstance(response, httpx2.Response) else None


def may_pass(error: BaseException) -> bool:
    """Whether the same request might succeed later."""
    return isinstance(error, httpx2.TransportError) or status_of(error) in PASSING_STATUSES


def usual_wait(attempt: int) -> float:
    return FIRST_WAIT_SECONDS * 2.0**attempt


def wait_for_hub(error: Exception, attempt: int) -> Wait | None:
    """As long as the Hub asks, or else twice as long as the last time. None if waiting would not help."""
    if not may_pass(error):
        return None
    headers = getattr(getattr(error, "response", None), "headers", {})
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        seconds = limit.reset_in_seconds + FIRST_WAIT_SECONDS
    elif headers.get("Retry-After", "").isdecimal():
        seconds = int(headers["Retry-After"])
    else:
        seconds = usual_wait(attempt)
    return Wait(status_of(error), min(seconds, LONGEST_WAIT_SECONDS))


def with_retries(
    request: Callable[[], T], wait_for: Callable[[Exception, int], Wait | None] = wait_for_hub
) -> T:
    """Make the request up to `ATTEMPTS` times. `wait_for` gets each error, and the number of its attempt."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            wait = wait_for(error, attempt)
            if wait is None:
                raise
        events.note(f"The Hub gave {wait.status or 'no answer'}; trying again in {wait.seconds:g} s.")
        time.sleep(wait.seconds)
    return request()


def ask(repo: str, request: Callable[[], T]) -> T:
    """Make a request that is safe to repeat, and that the client would not repeat by itself."""
    with explained(repo):
        return with_retries(request)


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turn the client's errors into ours, and keep its progress bars quiet."""
    try:
        with disable_progress_bars():
            yield
    except HUB_FAULTS as error:
        raise _explain(repo, error) from error


def _explain(repo: str, error: Exception) -> GgufpressError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, HUB_FAULTS):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return AccessError(
            f"{repo} is gated.", f"Ask for access at https://huggingface.co/{repo}, then {log_in}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return SourceError(f"{repo} has no such revision.", "Name a branch, tag or commit that it has.")
    if isinstance(error, errors.RepositoryNotFoundError) or status_of(error) == 404:
        return MissingRepositoryError(
            f"{repo} was not found on the Hub: it does not exist, or it is private.",
            f"Check the spelling. For a private repository, {log_in}.",
        )
    said = str(getattr(error, "server_message", None) or "").strip()[:300]
    answer = f"HTTP {status_of(error)}" + (f": {said}" if said else "")
    if status_of(error) in (401, 403):
        return AccessError(
            f"The Hub denied access to {repo} ({answer}).", f"Check the name, and {log_in} with that right."
        )
    if status_of(error):
        return AccessError(f"The Hub failed on {repo} ({answer}).", "Run the command again later.")
    return AccessError(
        f"The Hub is unreachable, so {repo} could not be read or written ({type(error).__name__}).",
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, then run the command again.",
    )


def front_matter_faults(repo: str, front_matter: str) -> list[str]:
    """What the Hub would say of a card. A mirror without that service finds no fault."""

    def request() -> list[str]:
        response = hub_session().post(
            f"{hub_api().endpoint}/api/validate-yaml",
            json={"content": front_matter, "repoType": "model"},
            headers=build_hf_headers(),
        )
        if response.status_code == HTTPStatus.BAD_REQUEST:
            return [str(error.get("message")) for error in response.json().get("errors", [])]
        if response.status_code in PASSING_STATUSES:
            response.raise_for_status()
        return []

    return ask(repo, request)
