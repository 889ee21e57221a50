"""The inputs that quants are compared on, and running a file on them."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile, zip_longest
from pathlib import Path

import numpy as np

from ..core.errors import SourceError, UsageError
from ..core.tokenizer import Tokenizer
from ..formats.header import Header
from ..formats.mapped import ModelKind, predicts_tokens
from ..runtime.ggml import Floats
from ..runtime.model import Model, open_model
from ..text.chat.render import Chat, Renderer
from ..text.rows.texts import CHARACTERS_PER_TOKEN
from .metrics import log_softmax
from .texts import builtin_chats, builtin_prose, builtin_text

Encoder = Callable[[str], list[int]]

PROSE, OWN_TEXT = "prose", "own text"
NO_TARGET = -1
QUERY_TOKENS = 10
# Tokens in one input. A model that answers once for each input gets several short ones.
WINDOWS: dict[ModelKind, int] = {"causal": 512, "seq2seq": 128, "embedding": 64, "reranker": 64}


class BadResults(SourceError):
    """A file runs, but its results are not finite or have the wrong size."""


@dataclass(frozen=True)
class Window:
    """One input, with the special tokens that the tokenizer adds. `scored` are the rows that count."""

    text: str
    ids: tuple[int, ...]
    scored: range


@dataclass(frozen=True)
class Evaluation:
    kind: ModelKind
    windows: tuple[Window, ...]

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)

    @property
    def predicts_tokens(self) -> bool:
        return predicts_tokens(self.kind)

    @property
    def texts(self) -> list[str]:
        """For each row of the answers, the name of its text."""
        return [window.text for window in self.windows for _ in window.scored]

    @property
    def targets(self) -> list[int]:
        """For each row, the token that it should predict. A causal model's last row has none."""
        shift = int(self.kind == "causal")
        return [(*window.ids, NO_TARGET)[row + shift] for window in self.windows for row in window.scored]

    def answers(self, paths: Sequence[Path], threads: int) -> Generator[Floats, None, None]:
        """Log-probabilities in batches of rows; or for each input, one row with its embedding or scores."""
        context = max(len(window.ids) for window in self.windows)
        ranks = self.kind == "reranker"
        with open_model(paths, threads=threads, exact=False, context=context, ranks=ranks) as model:
            for rows in chain.from_iterable(self._scored_rows(model, window) for window in self.windows):
                if not np.isfinite(rows).all():
                    raise BadResults(f"{paths[0].name} loads, but its results hold NaN or infinity.")
                yield log_softmax(rows) if self.predicts_tokens else rows

    def _scored_rows(self, model: Model, window: Window) -> Iterator[Floats]:
        start = 0
        for rows in (
            model.logit_batches(window.ids) if self.predicts_tokens else [model.pooled(window.ids)[None]]
        ):
            scored = rows[max(0, window.scored.start - start) : max(0, window.scored.stop - start)]
            start += len(rows)
            if len(scored):
                yield scored


def builtin_texts(kind: ModelKind, tokenizer: Tokenizer) -> dict[str, str]:
    return {
        PROSE: builtin_prose() + "\n" + builtin_text("essays.txt"),
        "code": builtin_text("code.txt"),
        "chat": _chat_text(kind, tokenizer),
        "other languages": builtin_text("languages.txt"),
    }


def make_evaluation(
    kind: ModelKind, header: Header, texts: Mapping[str, str], encode: Encoder, tokens: int
) -> Evaluation:
    """Inputs that fit the model's context, from each text in turn, until they hold so many tokens."""
    context = header.get(f"{header.get('general.architecture')}.context_length")
    size = min(WINDOWS[kind], context) if isinstance(context, int) else WINDOWS[kind]
    size = min(size, math.ceil(tokens / len(texts)))
    by_text = [
        _windows(kind, name, text[: tokens * CHARACTERS_PER_TOKEN], encode, size)
        for name, text in texts.items()
    ]
    windows, total = [], 0
    for window in filter(None, chain.from_iterable(zip_longest(*by_text))):
        if total < tokens:
            windows.append(window)
            total += len(window.ids)
    return Evaluation(kind, tuple(windows))


def _windows(kind: ModelKind, name: str, text: str, encode: Encoder, size: int) -> list[Window]:
    ids = encode(text)
    added = encode("")
    head = [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(added, ids, strict=False))]
    tail = added[len(head) :]
    body = ids[len(head) : len(ids) - len(tail)]
    if len(body) < 2:
        raise UsageError("The text for the quality check is empty.", "Name one with a few pages of prose.")
    if name == OWN_TEXT and kind == "causal":
        return _as_llama_perplexity(head, body, size)
    if body[: len(head)] == head:  # A chat template may write BOS itself.
        body = body[len(head) :]
    stride = max(2, size - len(added) - (QUERY_TOKENS + len(tail)) * (kind == "reranker"))
    passages = [body[at : at + stride] for at in range(0, len(body), stride)]
    if kind == "reranker":
        # Each passage is asked for by words of its own, and the next one by the same, so that scores vary.
        queries = [passages[n - n % 2][:QUERY_TOKENS] for n in range(len(passages))]
        passages = [[*query, *tail, *passage] for query, passage in zip(queries, passages, strict=True)]
    inputs = [(*head, *passage, *tail) for passage in passages]
    return [Window(name, each, range(len(each) if predicts_tokens(kind) else 1)) for each in inputs]


def _as_llama_perplexity(head: Sequence[int], body: Sequence[int], size: int) -> list[Window]:
    """It takes whole windows, writes BOS over the first token of each, and scores their second halves."""
    ids = [*head, *body]
    size = min(size, len(ids))
    inputs = [(*head, *ids[at + len(head) : at + size]) for at in range(0, len(ids) - size + 1, size)]
    return [Window(OWN_TEXT, each, range(min(size // 2, size - 2), size - 1)) for each in inputs]


def _chat_text(kind: ModelKind, tokenizer: Tokenizer) -> str:
    messages = builtin_chats()
    text = ""
    if kind == "causal" and tokenizer.templates:
        with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
            text = renderer.text(Chat(messages, add_generation_prompt=False))
    if messages[0]["content"] in text and messages[-1]["content"] in text:
        return text
    return "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)
