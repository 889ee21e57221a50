"""What the engines share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from ...core.errors import GgufpressError, SourceError
from ...core.tokenizer import Definition, Ids
from ...formats.header_reader import MAX_ARRAY_ITEMS

Framing = tuple[tuple[int, ...], tuple[int, ...]]

# A header has a text and a type for each token. The largest real vocabularies have about a million.
MAX_TOKENS = MAX_ARRAY_ITEMS // 2


class Engine(Protocol):
    """Turns text into ids, without framing. `framing` is what its own files would put around a text."""

    @property
    def definition(self) -> Definition: ...

    @property
    def framing(self) -> Framing: ...

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]: ...

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        """Stretches of text with no added token to find, and no space put in front."""

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]: ...


def token_list(pairs: Iterable[tuple[str, int]]) -> tuple[str, ...]:
    """Tokens in the order of their ids, with "" in the gaps. A later pair wins an id."""
    by_id = {token_id: text for text, token_id in pairs}
    if not by_id or min(by_id) < 0 or max(by_id) >= MAX_TOKENS:
        raise ValueError(f"it needs token ids between 0 and {MAX_TOKENS:,}")
    return tuple([by_id.get(token_id, "") for token_id in range(max(by_id) + 1)])


def framing_of(empty: Ids, sample: Ids) -> Framing:
    """From the framed ids of the empty text and of any other."""
    shared = next((n for n, (a, b) in enumerate(zip(empty, sample, strict=False)) if a != b), len(empty))
    return tuple(empty[:shared]), tuple(empty[shared:])


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Blame the file for whatever its library raises, which may be a bare Exception or a Rust panic."""
    try:
        yield
    except (GgufpressError, OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as fault:
        reason = f"it lacks {fault}" if isinstance(fault, KeyError) else str(fault)[:300]
        raise SourceError(
            f"{name} is not a usable tokenizer: {reason}.", "Restore the file from its origin."
        ) from None
