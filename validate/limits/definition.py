"""How a limit is declared. It excuses a difference only through an experiment on that very probe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from ...core.tokenizer import Definition, Ids
from ...formats.report import Example, Limit
from ...runtime.vocab import Case
from ...text.added import AddedTokens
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
    # Says how another file would avoid it, and why that is not the default.
    alternative: Callable[[VocabPair], str] | None = None

    def as_met(self, pair: VocabPair, count: int, example: Example) -> Limit:
        alternative = self.alternative(pair) if self.alternative else ""
        return Limit(
            name=self.name,
            description=self.description,
            count=count,
            example=example,
            alternative=alternative,
        )

    def in_ordinary_use(self, detail: str, *, material: bool) -> Limit:
        """`detail` says what was seen, or measured."""
        description = f"{self.description} {detail}".strip()
        return Limit(name=self.name, description=description, ordinary=True, material=material)


def shown_by_rewrite(
    name: str, description: str, *, order: int, allowed_in_chats: bool = True
) -> Callable[[MakeRewrite], RuntimeLimit]:
    return lambda make: RuntimeLimit(name, description, order, allowed_in_chats, rewrite=make)


def shown_by_reading(
    name: str,
    description: str,
    *,
    order: int,
    allowed_in_chats: bool = True,
    alternative: Callable[[VocabPair], str] | None = None,
) -> Callable[[MakeReading], RuntimeLimit]:
    return lambda make: RuntimeLimit(
        name, description, order, allowed_in_chats, reading=make, alternative=alternative
    )


def without_characters(triggers: Callable[[str], bool]) -> Rewrite:
    remembered = cache(triggers)
    return lambda case: "".join(letter for letter in case.text if not remembered(letter))


def between_added_tokens(definition: Definition, change: Callable[[str], str]) -> Rewrite:
    added = AddedTokens(definition.added)

    def rewrite(case: Case) -> str:
        parts = added.split(case.text, case.parse_special)
        return "".join(change(part) if isinstance(part, str) else part.text for part in parts)

    return rewrite
