"""Running a file on a text, and how far its answers lie from a baseline's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from ...core.errors import SourceError, UsageError
from ...formats.header import Header
from ...formats.mapped import ModelKind
from ...runtime.ggml import Floats
from ...runtime.model import open_model

Encoder = Callable[[str], list[int]]

# Tokens in one input. A model that answers once for each input gets several short ones.
WINDOWS: dict[ModelKind, int] = {"causal": 512, "seq2seq": 128, "embedding": 64, "reranker": 64}
# More than real tokenizers put in a token on average, so that a long text need not be encoded whole.
CHARACTERS_PER_TOKEN = 32


class BadResults(SourceError):
    """A file runs, but its results are not finite or have the wrong size."""


@dataclass(frozen=True)
class Trial:
    """Inputs for a model of some kind. Each has the special tokens that the tokenizer adds."""

    kind: ModelKind
    inputs: tuple[tuple[int, ...], ...]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))

    @property
    def predicts_tokens(self) -> bool:
        return self.kind in ("causal", "seq2seq")

    def answers(self, paths: Sequence[Path], threads: int) -> Iterator[Floats]:
        """Log-probabilities in batches of rows; or for each input, one row with its embedding or scores."""
        with open_model(paths, threads=threads, exact=False, context=max(map(len, self.inputs))) as model:
            for ids in self.inputs:
                for rows in model.logit_batches(ids) if self.predicts_tokens else [model.pooled(ids)[None]]:
                    if not np.isfinite(rows).all():
                        raise BadResults(f"{paths[0].name} loads, but its results hold NaN or infinity.")
                    yield _log_softmax(rows) if self.predicts_tokens else rows

    def perplexity(self, answers: Iterator[Floats]) -> float:
        # A causal model's row predicts the next token, so each input's last row has no target.
        targets = iter([t for ids in self.inputs for t in ((*ids[1:], -1) if self.kind == "causal" else ids)])
        scores = [row[t] for rows in answers for row, t in zip(rows, targets, strict=False) if t >= 0]
        return float(np.exp(min(-np.mean(scores, dtype=np.float64), 100)))

    def distance(self, baseline: Iterator[Floats], answers: Iterator[Floats]) -> dict[str, float]:
        """The figures of this kind of model, as means over all rows."""
        measure = {"embedding": _cosine, "reranker": _score_difference}.get(self.kind, _divergence)
        batches = []
        for expected, found in zip(baseline, answers, strict=True):
            if expected.shape != found.shape:
                raise BadResults(f"It gives {found.shape[1]:,} values at a time, not {expected.shape[1]:,}.")
            batches.append(measure(expected, found))
        means = {name: np.concatenate([batch[name] for batch in batches]).mean() for name in batches[0]}
        return {name: round(float(mean), 6) + 0.0 for name, mean in means.items()}


def make_trial(kind: ModelKind, header: Header, text: str, encode: Encoder, tokens: int) -> Trial:
    """The start of `text`, cut into inputs that fit the model's context."""
    ids, added = encode(text[: tokens * CHARACTERS_PER_TOKEN]), encode("")
    head = [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(added, ids, strict=False))]
    tail = added[len(head) :]
    body = ids[len(head) : len(ids) - len(tail)][: tokens - len(added)]
    if len(body) < 2:
        raise UsageError("The text for the quality check is empty.", "Name one with a few pages of prose.")
    context = header.get(f"{header.get('general.architecture')}.context_length")
    window = min(WINDOWS[kind], context) if isinstance(context, int) else WINDOWS[kind]
    stride = max(2, window - len(added))
    return Trial(kind, tuple((*head, *body[at : at + stride], *tail) for at in range(0, len(body), stride)))


def kind_of_file(header: Header) -> ModelKind:
    """Enough to run a file whose source cannot be mapped: whether it gives logits."""
    architecture = header.get("general.architecture")
    pools = (
        header.get(f"{architecture}.pooling_type") or header.get(f"{architecture}.attention.causal") is False
    )
    return "embedding" if pools or architecture == "t5encoder" else "causal"


def _log_softmax(logits: Floats) -> Floats:
    for row in logits:  # Row by row, the temporaries stay in the processor's cache.
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits


def _divergence(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    kl = [max(0, (np.exp(p) * (p - q)).sum()) for p, q in zip(baseline, answers, strict=True)]
    return {"kl": np.array(kl), "top1": baseline.argmax(axis=1) == answers.argmax(axis=1)}


def _cosine(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    lengths = np.linalg.norm(baseline, axis=1) * np.linalg.norm(answers, axis=1)
    return {"cosine": (baseline * answers).sum(axis=1) / np.maximum(lengths, 1e-30)}


def _score_difference(baseline: Floats, answers: Floats) -> dict[str, Floats]:
    return {"score_difference": np.abs(baseline - answers).max(axis=1)}
