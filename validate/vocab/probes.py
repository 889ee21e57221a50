"""The texts that a vocabulary is judged on."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import regex

from ...convert.vocab.metadata import source_patterns
from ...core.tokenizer import Definition
from ...runtime.vocab import Case
from ...text.samples import SPACES, WORDS, Dice, beside_tokens, hard_texts, natural_texts
from .reference_ids import ReferenceIds

SURROGATES = range(0xD800, 0xE000)
UNASSIGNED = regex.compile(r"[\p{Cn}\p{Co}]")
LAST_TOKENS = 256
ALL_FOUR_WAYS = 24
RUN_THAT_CRASHES = 30_000


@dataclass(frozen=True)
class ProbeOptions:
    """`corpus` holds a user's own texts, and `chats` rendered conversations."""

    seed: int = 0
    corpus: tuple[str, ...] = ()
    deep: bool = False
    chats: tuple[str, ...] = ()
    threads: int = field(default_factory=lambda: os.cpu_count() or 1)


def probe_texts(reference: ReferenceIds, options: ProbeOptions) -> list[str]:
    dice = Dice(options.seed)
    definition = reference.tokenizer.definition
    texts = [
        *hard_texts(options.seed),
        *natural_texts().values(),
        *beside_tokens([token.text for token in definition.added], options.seed),
        *_from_vocabulary(reference, dice),
        *_from_patterns(definition, dice),
        *options.corpus,
        *options.chats,
    ]
    if options.deep:
        texts += _deep(reference, dice)
    return list(dict.fromkeys(texts))


def cases_of(texts: Iterable[str], reference: ReferenceIds, brief: bool) -> list[Case]:
    """Each text unframed with parsing on, and framed with parsing off; some in the other two ways as well.

    For plain text the second way tells no encodings apart, so a `brief` list leaves most of it to the gate.
    """
    cases = []
    for place, text in enumerate(texts):
        sampled = place % ALL_FOUR_WAYS == 0
        cases.append(Case(text, False, True))
        if sampled or not brief or reference.markup.search(text):
            cases.append(Case(text, True, False))
        if sampled:
            cases += [Case(text, True, True), Case(text, False, False)]
    return cases


def _words(reference: ReferenceIds, tokens: Iterable[int]) -> list[str]:
    """A token may end inside a character, which leaves less of it or nothing."""
    texts = (reference.tokenizer.token_bytes(token).decode(errors="ignore") for token in tokens)
    return [text for text in texts if text]


def _from_vocabulary(reference: ReferenceIds, dice: Dice) -> Iterator[str]:
    definition = reference.tokenizer.definition
    end = len(definition.scores) or len(definition.tokens)
    sample = _words(reference, dice.choices(range(end), k=1200)) or [""]
    yield from (dice.mix(sample, 1, 4) for _ in range(400))
    # The last merges are the rarest, and only `ignore_merges` reaches tokens that no merges lead to.
    added = {token.id for token in definition.added}
    last = [token for token in range(end) if token not in added][-LAST_TOKENS:]
    yield from _words(reference, last)
    unmerged = _words(reference, reference.unmerged_tokens)
    yield from dice.sample(unmerged, min(len(unmerged), 60))


def _from_patterns(definition: Definition, dice: Dice) -> Iterator[str]:
    """Mixes of what the source's own steps spell out, with the neighbours of the ends of their ranges."""
    steps = (*definition.normalizers, *definition.splitters)
    literals = [step["pattern"]["String"] for step in steps if "String" in step.get("pattern", {})]
    patterns = source_patterns(definition) + [
        s.get("pattern", {}).get("Regex", "") for s in definition.normalizers
    ]
    literals += [branch for pattern in patterns for branch in pattern.split("|") if 0 < len(branch) < 20]
    codes = {ord(letter) + step for letter in "".join(patterns) for step in (-1, 0, 1)}
    literals += [chr(code) for code in sorted(codes) if 0 < code <= sys.maxunicode and code not in SURROGATES]
    for _ in range(200 if literals else 0):
        yield "".join(dice.mix(pool, 1, 2) for pool in dice.choices((literals, literals, WORDS, SPACES), k=3))


def _deep(reference: ReferenceIds, dice: Dice) -> Iterator[str]:
    definition = reference.tokenizer.definition
    letters = "".join(chr(code) for code in range(sys.maxunicode + 1) if code not in SURROGATES)
    yield from _packed(UNASSIGNED.findall(letters), 64)
    # What follows a character shows which class the runtime has put it in.
    yield from _packed([f"a{letter}'s {letter}1 " for letter in UNASSIGNED.sub("", letters)], 16)
    words = _words(reference, range(len(definition.tokens)))
    yield from _packed([f"{word}\n" for word in words], 8)
    pools = (words, words, SPACES, [token.text for token in definition.added] or WORDS)
    for _ in range(20_000):
        yield "".join(dice.choice(pool) for pool in dice.choices(pools, k=dice.randint(2, 8)))
    yield "a" * RUN_THAT_CRASHES


def _packed(texts: Sequence[str], count: int) -> Iterator[str]:
    return ("".join(texts[start : start + count]) for start in range(0, len(texts), count))
