"""The token ids on which the two sides are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...formats.mapped import ModelKind, predicts_tokens
from ...measure.texts import builtin_prose
from ..subject import Source
from .lengths import Lengths
from .plan import TOKENS

QUERY = "How did the town protect itself from the river?"
PASSAGES = 4
SHORT_TOKENS = 256
STRETCH_TOKENS = 32
# Past this, rounding the angles of RoPE in F32 outweighs all else.
FARTHEST = 1 << 17
# A fault in a layer shows in any logits. `source_rows` judges each row of the head.
FEW_LOGITS = 4096

Topic = Literal["prose", "chat", "added", "far"]


@dataclass(frozen=True)
class Input:
    """`second_text_from` is where a passage starts after its query, if token types are to tell them apart.

    `positions` are given where they skip. The first token after each gap attends only to itself.
    """

    ids: tuple[int, ...]
    topic: Topic = "prose"
    second_text_from: int | None = None
    positions: tuple[int, ...] = ()

    @property
    def compared_rows(self) -> list[int]:
        """Of a long input, the start and the end."""
        count = len(self.ids)
        return [n for n in range(count) if n < TOKENS // 2 or n >= count - TOKENS // 2]

    @property
    def compared_logits(self) -> slice:
        return slice(None if self.topic == "prose" else FEW_LOGITS)


def make_inputs(
    source: Source, kind: ModelKind, lengths: Lengths, tokens: int, vocabulary: int
) -> list[Input]:
    """The first has `tokens` ids of prose. A model that answers once for each input gets short ones too."""

    def fitted(ids: Sequence[int], count: int = tokens) -> tuple[int, ...]:
        # An excerpt lacks the later rows. Their ids go to its upper half, away from the special tokens.
        half = vocabulary // 2
        ids = ids if len(ids) <= count else [*ids[: count - 1], ids[-1]]
        return tuple(token if token < vocabulary else half + token % half for token in ids)

    prose = builtin_prose()
    short = min(tokens, SHORT_TOKENS)
    long = source.encode(prose * (1 + tokens // len(prose.split())))
    inputs = [Input(fitted(long))]
    if not predicts_tokens(kind):
        inputs += [Input(fitted(source.encode(passage))) for passage in prose.split("\n\n")[:PASSAGES]]
    if kind == "reranker":
        query = source.encode(QUERY)
        inputs = [Input(fitted([*query, *each.ids[1:]]), second_text_from=len(query)) for each in inputs]
    chat = _richest_chat(source)
    if chat:
        inputs.append(Input(fitted(chat, short), "chat"))
    added = [token.id for token in source.tokenizer.added_tokens if token.id < vocabulary]
    inputs += _after_first(inputs[0].ids[0], [token for token in added if token != lengths.padding], short)
    if kind == "causal" and lengths.takes_positions and lengths.context > tokens:
        positions = _far_positions(lengths)[:tokens]
        inputs.append(Input(inputs[0].ids[: len(positions)], "far", positions=positions))
    return inputs


def without_token_types(inputs: Sequence[Input]) -> list[Input]:
    return [replace(each, second_text_from=None) for each in inputs]


def describe(inputs: Sequence[Input]) -> str:
    """Completes "on ..."."""
    parts = [f"{prose_tokens(inputs):,} tokens of prose"]
    parts += ["a chat" for each in inputs if each.topic == "chat"]
    added = sum(len(each.ids) - 1 for each in inputs if each.topic == "added")
    if added:
        parts.append(f"{added:,} added token{'s' * (added > 1)}")
    parts += [f"positions up to {each.positions[-1]:,}" for each in inputs if each.positions]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def prose_tokens(inputs: Sequence[Input]) -> int:
    return sum(len(each.ids) for each in inputs if each.topic == "prose")


def _richest_chat(source: Source) -> Sequence[int]:
    """The shortest of those with the most kinds of markup."""
    markup = {token.id for token in source.tokenizer.added_tokens}
    chats = source.tokenizer.encode(source.probes.chats)
    return max(chats, key=lambda ids: (len(markup.intersection(ids[:SHORT_TOKENS])), -len(ids)), default=())


def _after_first(first: int, added: Sequence[int], tokens: int) -> Iterator[Input]:
    """Models treat their first position apart, so none of the added tokens stands there."""
    for start in range(0, len(added), tokens - 1):
        yield Input((first, *added[start : start + tokens - 1]), "added")


def _far_positions(lengths: Lengths) -> tuple[int, ...]:
    """The start, stretches from which each window loses sight of it token by token, and the context's end."""
    end = min(lengths.context, FARTHEST)
    starts = {
        0,
        end // 8,
        end - STRETCH_TOKENS,
        *(window - STRETCH_TOKENS // 2 for window in lengths.windows),
    }
    stretches = (range(max(0, start), min(end, start + STRETCH_TOKENS)) for start in starts)
    return tuple(sorted({position for stretch in stretches for position in stretch}))
