"""The token ids on which the two sides are compared."""

from dataclasses import dataclass

from ...formats.mapped import ModelKind, predicts_tokens
from ..quants.evaluation import Encoder, builtin_prose
from .plan import TOKENS

QUERY = "How did the town protect itself from the river?"
PASSAGES = 4


@dataclass(frozen=True)
class Input:
    """`second_text_from` is where a passage starts after its query, if token types are to tell them apart."""

    ids: tuple[int, ...]
    second_text_from: int | None = None

    @property
    def positions(self) -> list[int]:
        """Those whose logits are compared: of a long input, the start and the end."""
        count = len(self.ids)
        return [n for n in range(count) if n < TOKENS // 2 or n >= count - TOKENS // 2]


def make_inputs(kind: ModelKind, encode: Encoder, tokens: int, vocabulary: int) -> list[Input]:
    """One input of `tokens` ids. A model that answers once for each input gets some short ones too."""
    prose = builtin_prose()

    def fitted(ids: list[int]) -> tuple[int, ...]:
        # An excerpt lacks the later rows. Their ids go to its upper half, away from the special tokens.
        half = vocabulary // 2
        ids = ids if len(ids) <= tokens else [*ids[: tokens - 1], ids[-1]]
        return tuple(token if token < vocabulary else half + token % half for token in ids)

    long = encode(prose * (1 + tokens // len(prose.split())))
    if predicts_tokens(kind):
        return [Input(fitted(long))]
    texts = [long, *(encode(passage) for passage in prose.split("\n\n")[:PASSAGES])]
    if kind == "embedding":
        return [Input(fitted(ids)) for ids in texts]
    query = encode(QUERY)
    return [Input(fitted([*query, *ids[1:]]), second_text_from=len(query)) for ids in texts]
