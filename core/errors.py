"""The failures that ggufpress expects. Each has a cause, a next step and an exit code."""

import errno
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SCRATCH_PREFIX = ".ggufpress-scratch-"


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
        raise failed_access(error, _usual_option(error.filename)) from error
    except MemoryError as error:
        raise AccessError(
            "Memory ran out.", "Lower --memory or --threads, or use a larger machine."
        ) from error
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which has no class to import.
            raise
        raise SourceError(
            f"The source's tokenizer file made its library fail: {error!s:.200}",
            "Restore it from its origin.",
        ) from None


def failed_access(error: OSError, option: str) -> AccessError:
    """`option` moves the place that failed."""
    where = f": {error.filename}" if error.filename else ""
    return AccessError(
        f"{error.strerror or error}{where}.",
        f"Free some disk space there, or choose another place with {option}. "
        "`ggufpress check` prints what a build needs."
        if error.errno in NO_ROOM
        else "Check the path and its permissions, then run the command again.",
    )


def _usual_option(filename: object) -> str:
    in_temporary = str(filename).startswith(str(Path(tempfile.gettempdir(), SCRATCH_PREFIX)))
    return "TMPDIR" if in_temporary else "--out"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a space after it; or nothing."""
    spellings = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), spellings, n=1)
    return f"Did you mean {spellings[nearest[0]]}? " if nearest else ""
