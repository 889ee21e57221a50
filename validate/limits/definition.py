"""How a limit is declared. It excuses a difference only through an experiment on that very probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from ...core.tokenizer import Ids
from ...runtime.vocab import Case
from ..vocab.pair import VocabPair

# Takes the limit's trigger out of a probe. The limit explains the probe if both sides then agree.
Rewrite = Callable[[Case], str]
# Reads probes with the source's own vocabulary, under one rule of llama.cpp's, and says for each whether that
# gives the runtime's ids.
Reading = Callable[[Sequence[Case], Sequence[Ids]], list[bool]]
# These give None where the source and the file cannot run into the limit.
MakeRewrite = Callable[[VocabPair], Rewrite | None]
MakeReading = Callable[[VocabPair], Reading | None]


@dataclass(frozen=True)
class RuntimeLimit:
    """Experiments of one kind are tried in their `order`. A limit without one is shown by its own check.

    A limit that is not `allowed_in_chats` fails the gate once a rendered chat runs into it.
    """

    name: str
    description: str
    order: int = 0
    allowed_in_chats: bool = True
    rewrite: MakeRewrite | None = None
    reading: MakeReading | None = None


def shown_by_rewrite(
    name: str, description: str, *, order: int, allowed_in_chats: bool = True
) -> Callable[[MakeRewrite], RuntimeLimit]:
    return lambda make: RuntimeLimit(name, description, order, allowed_in_chats, rewrite=make)


def shown_by_reading(
    name: str, description: str, *, order: int, allowed_in_chats: bool = True
) -> Callable[[MakeReading], RuntimeLimit]:
    return lambda make: RuntimeLimit(name, description, order, allowed_in_chats, reading=make)


def without_characters(triggers: Callable[[str], bool]) -> Rewrite:
    remembered = cache(triggers)
    return lambda case: "".join(letter for letter in case.text if not remembered(letter))
