"""The token ids on which the two sides are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...formats.mapped import ModelKind, predicts_tokens
from ...formats.proof import Input
from ...measure.texts import builtin_prose
from ...reference.lengths import Lengths
from ..subject import Source

QUERY = "How did the town protect itself from the river?"
PASSAGES = 4
SHORT_TOKENS = 256
STRETCH_TOKENS = 32
# Past this, rounding the angles of RoPE in F32 outweighs all else.
FARTHEST = 1 << 17
# An image of so many tokens a side, with some text before it and after it.
IMAGE_SIDE, TOKENS_AROUND_IMAGE = 6, 14
TOKENS_AN_EXPERT, FEWEST_TOKENS = 2, 32


def make_inputs(
    source: Source, kind: ModelKind, lengths: Lengths, tokens: int, vocabulary: int
) -> list[Input]:
    """The first has `tokens` ids of prose. A model that answers once for each input gets short ones too."""

    def fitted(ids: Sequence[int], count: int = tokens) -> tuple[int, ...]:
        # A tokenizer may have more ids than the model has rows. Those go to its upper half.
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
    if kind == "causal" and lengths.takes_image_positions:
        inputs.append(_around_an_image(inputs[0].ids))
    if kind == "causal" and lengths.takes_positions and lengths.context > tokens:
        positions = _far_positions(lengths)[:tokens]
        inputs.append(Input(inputs[0].ids[: len(positions)], "far", positions=positions))
    return inputs


def through_every_expert(prose: Input, experts: int) -> Input:
    count = max(FEWEST_TOKENS, TOKENS_AN_EXPERT * experts)
    return Input((prose.ids * count)[: min(count, max(experts, len(prose.ids)))], "experts")


def without_token_types(inputs: Sequence[Input]) -> list[Input]:
    return [replace(each, second_text_from=None) for each in inputs]


def describe(inputs: Sequence[Input]) -> str:
    """Completes "on ..."."""
    parts = [f"{prose_tokens(inputs):,} tokens of prose"]
    parts += ["a chat" for each in inputs if each.topic == "chat"]
    added = sum(len(each.ids) - 1 for each in inputs if each.topic == "added")
    if added:
        parts.append(f"{added:,} added token{'s' * (added > 1)}")
    parts += ["the positions of an image" for each in inputs if each.image_positions]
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


def _around_an_image(ids: Sequence[int]) -> Input:
    """An image's tokens share one time, and the text goes on after its longer side."""
    start, after = TOKENS_AROUND_IMAGE, TOKENS_AROUND_IMAGE + IMAGE_SIDE
    places = [(n, n, n) for n in range(start)]
    places += [
        (start, start + row, start + column) for row in range(IMAGE_SIDE) for column in range(IMAGE_SIDE)
    ]
    places += [(n, n, n) for n in range(after, after + TOKENS_AROUND_IMAGE)]
    places = places[: len(ids)]
    return Input(tuple(ids[: len(places)]), "image", image_positions=tuple(zip(*places, strict=True)))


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
