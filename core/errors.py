"""The failures that ggufpress expects. Each has a cause, a next step and an exit code."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class GgufpressError(Exception):
    """`cause` names the file, tensor or key at fault; `advice` says what to do next."""

    exit_code = 1

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.cause}\n{self.advice}".strip()


class UsageError(GgufpressError):
    """The command, its options or the recipe are wrong."""

    exit_code = 2


class SourceError(GgufpressError):
    """The source is damaged, unsupported or untrusted."""

    exit_code = 3


class UntrustedCodeError(SourceError):
    """The source needs its own code to run, and nobody has trusted that code."""


class UnknownArchitectureError(SourceError):
    """ggufpress has no file for the source's architecture."""


class OldRuntimeError(SourceError):
    """The chosen llama.cpp lacks a function, a type or an architecture. The file is not at fault."""


class AccessError(GgufpressError):
    """The network, the disk or permissions stood in the way."""

    exit_code = 4


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """Raise the operating system's refusals as `AccessError`. Also a decorator."""
    try:
        yield
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise AccessError(
            f"{error.strerror or error}{where}.",
            "Free some disk space, or choose another --out. `ggufpress check` prints what a build needs."
            if full
            else "Check the path and its permissions, then run the command again.",
        ) from error
    except MemoryError as error:
        raise AccessError(
            "Memory ran out.", "Lower --memory or --threads, or use a larger machine."
        ) from error


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a space after it; or nothing."""
    spellings = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), spellings, n=1)
    return f"Did you mean {spellings[nearest[0]]}? " if nearest else ""
