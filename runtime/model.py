"""Running a GGUF file in libllama: logits, embeddings and greedy generation, in a child process."""

import ctypes
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..core.child import Child, ChildFailed
from .batch import Step, evaluate
from .library import llama, runtime_child
from .loading import load_model, new_context

Floats = NDArray[np.float32]
Purpose = Literal["logits", "pooled", "states"]

# Positions in one step. With 262,144 tokens in the vocabulary, their logits take 256 MiB.
BATCH = 256


@dataclass(frozen=True)
class Generation:
    """`ids` ends with the end-of-generation token if the model `stopped` by itself. `text` leaves it out."""

    ids: tuple[int, ...]
    text: str
    stopped: bool


class Model:
    """A loaded file. Each call starts from an empty cache, and a failure is a `ChildFailed`."""

    def __init__(self, child: Child) -> None:
        self._child = child

    def logit_batches(self, ids: Sequence[int]) -> Iterator[Floats]:
        """One row for each id, `BATCH` at a time: the logits of the token after it.

        An encoder-decoder model encodes `ids`. Its decoder reads its start token and then all but the last
        of `ids`, so its row `n` predicts `ids[n]` itself.
        """
        inputs = self._child.call(_begin, list(ids))
        batches = [(inputs[start : start + BATCH], start) for start in range(0, len(inputs), BATCH)]
        yield from self._child.call_each(_logits, batches)

    def answer_logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Floats:
        """One row for each token of a short `answer`: the logits from which it would be drawn."""
        return self._child.call(_answer_logits, list(prompt), list(answer))

    def pooled(self, ids: Sequence[int]) -> Floats:
        """The embedding, or a reranker's scores. A file without pooling gives the mean over the tokens."""
        vector: Floats = self._child.call(_embeddings, list(ids), "pooled").mean(axis=0)
        return vector

    def token_states(self, ids: Sequence[int]) -> Floats:
        """One row for each id: the model's output before any pooling."""
        return self._child.call(_embeddings, list(ids), "states")

    def generate(self, ids: Sequence[int], budget: int) -> Generation:
        """The likeliest tokens, until one ends generation, or the budget or the context runs out."""
        return self._child.call(_generate, list(ids), budget)

    def speeds(self, prompt: Sequence[int], answer: Sequence[int]) -> tuple[float, float]:
        """Tokens a second in reading the `prompt`, and in going through the `answer` one token at a time."""
        return self._child.call(_speeds, list(prompt), list(answer))


@contextmanager
def open_model(
    path: Path | Sequence[Path],
    *,
    threads: int,
    exact: bool,
    context: int,
    ranks: bool = False,
) -> Iterator[Model]:
    """Load one file, the first of its shards, or all shards in order.

    `exact` takes away the runtime's own rounding: an F32 cache, no flash attention and no GPU.
    `ranks` does what llama-server's --reranking does: llama.cpp's script leaves a reranker's pooling unset.
    """
    paths = [path] if isinstance(path, Path) else list(path)
    with (
        runtime_child(gpu="nothing" if exact else "layers") as child,
        failures_explained(child, paths[0].parent),
    ):
        child.call(_load, paths, threads, exact, context, ranks)
        yield Model(child)


@contextmanager
def failures_explained(child: Child, folder: Path) -> Iterator[None]:
    """For calls that load a model from this folder, and run it."""
    try:
        yield
    except ChildFailed as failure:
        if not failure.cause.startswith(child.role):
            raise
        raise _with_reason(failure, folder) from None


def _with_reason(failure: ChildFailed, folder: Path) -> ChildFailed:
    """The first error that libllama logged is the cause; later ones only repeat that it gave up."""
    logged = failure.output.partition("Traceback (most recent call last)")[0].strip().partition("\n")[0]
    cause = failure.cause.replace("failed: RuntimeError: ", "")
    if logged not in cause:
        cause = f"{cause.rstrip('.')}: {logged}"
    # Reports quote this, and they hold no local path: neither the file's nor that of ggml's source.
    cause = re.sub(r"(?<!\S)/\S*/", "", cause.replace(f"{folder}/", ""))
    return ChildFailed(cause, output=failure.output)


# All that follows runs in the child.


class _Session:
    def __init__(self, model: Any, threads: int, exact: bool, length: int, ranks: bool) -> None:
        self.model, self.threads, self.exact, self.length, self.ranks = model, threads, exact, length, ranks
        self.vocab = llama().llama_model_get_vocab(model)
        self.vocab_size: int = llama().llama_vocab_n_tokens(self.vocab)
        self.has_encoder: bool = llama().llama_model_has_encoder(model)
        self.contexts: dict[Purpose, Any] = {}
        self.context: Any = None

    def fresh_context(self, purpose: Purpose) -> Any:
        if purpose not in self.contexts:
            self.contexts[purpose] = self._new_context(purpose)
        self.context = self.contexts[purpose]
        memory = llama().llama_get_memory(self.context)
        if memory:
            llama().llama_memory_clear(memory, True)
        return self.context

    def _new_context(self, purpose: Purpose) -> Any:
        api = llama()
        embeddings = purpose in ("pooled", "states")
        batch = BATCH
        if embeddings or self.has_encoder:
            # Attention in both directions must see the whole input in one step.
            batch = max(self.length, BATCH)
        settings = {"n_ctx": self.length, "n_batch": batch, "n_ubatch": batch, "embeddings": embeddings}
        if purpose == "states":
            settings["pooling_type"] = api.LLAMA_POOLING_TYPE_NONE
        if purpose == "pooled" and self.ranks:
            settings["pooling_type"] = api.LLAMA_POOLING_TYPE_RANK
        context = new_context(self.model, self.threads, exact=self.exact, **settings)
        if not context:
            _give_up("could not make a context")
        return context


def _run(step: Step, context: Any, ids: Sequence[int], position: int, all_outputs: bool) -> None:
    status = evaluate(step, context, ids, position, all_outputs)
    if status:
        _give_up(f"could not evaluate {position + len(ids)} tokens (status {status})")


def decoder_start(model: Any) -> int:
    api = llama()
    token: int = api.llama_model_decoder_start_token(model)
    return token if token >= 0 else int(api.llama_vocab_bos(api.llama_model_get_vocab(model)))


_session: _Session


def _give_up(what: str) -> Any:
    raise RuntimeError(what)


def _load(paths: list[Path], threads: int, exact: bool, length: int, ranks: bool) -> None:
    global _session
    model = load_model(paths) or _give_up(f"could not load {paths[0].name}")
    _session = _Session(model, threads, exact, length, ranks)


def _floats(pointer: Any, rows: int, width: int) -> Floats:
    return np.ctypeslib.as_array(pointer or _give_up("gave no output"), (rows, width))


def _begin(ids: list[int]) -> list[int]:
    context = _session.fresh_context("logits")
    if not _session.has_encoder:
        return ids
    _run("encode", context, ids, 0, all_outputs=True)
    return [decoder_start(_session.model), *ids[:-1]]


def _logits(ids: list[int], position: int, all_outputs: bool = True) -> Floats:
    context = _session.context
    _run("decode", context, ids, position, all_outputs)
    return _floats(llama().llama_get_logits(context), len(ids) if all_outputs else 1, _session.vocab_size)


def _embeddings(ids: list[int], purpose: Purpose) -> Floats:
    return embeddings_in(_session.model, _session.fresh_context(purpose), ids)


def embeddings_in(model: Any, context: Any, ids: Sequence[int]) -> Floats:
    """As the context pools them: a row for each id, or one row."""
    api = llama()
    decodes = api.llama_get_memory(context) and not api.llama_model_has_encoder(model)
    step: Step = "decode" if decodes else "encode"
    _run(step, context, ids, 0, all_outputs=True)
    pooling = api.llama_pooling_type(context)
    width = api.llama_model_n_embd_out(model)
    if pooling == api.LLAMA_POOLING_TYPE_NONE:
        return _floats(api.llama_get_embeddings(context), len(ids), width)
    if pooling == api.LLAMA_POOLING_TYPE_RANK:
        width = api.llama_model_n_cls_out(model)
        if step == "decode" and width == 2:
            # A decoder gives the chances of yes and no. Their odds are its score.
            chances = _floats(api.llama_get_embeddings_seq(context, 0), 1, width)
            return np.log(chances[:, :1]) - np.log(chances[:, 1:])
    return _floats(api.llama_get_embeddings_seq(context, 0), 1, width)


def _answer_logits(prompt: list[int], answer: list[int]) -> Floats:
    pending = _begin(prompt)
    *earlier, last = pending[:1] if _session.has_encoder else pending
    for start in range(0, len(earlier), BATCH):
        _logits(earlier[start : start + BATCH], start, all_outputs=False)
    return _logits([last, *answer[:-1]], len(earlier))


def _generate(prompt: list[int], budget: int) -> Generation:
    pending = _begin(prompt)
    if _session.has_encoder:
        pending = pending[:1]  # The decoder begins with its start token alone.
    made: list[int] = []
    position, stopped = 0, False
    while not stopped and len(made) < budget and position + len(pending) <= _session.length:
        for start in range(0, len(pending), BATCH):
            last = _logits(pending[start : start + BATCH], position + start, all_outputs=False)
        position += len(pending)
        pending = [int(last.argmax())]
        made += pending
        stopped = bool(llama().llama_vocab_is_eog(_session.vocab, made[-1]))
    text = b"".join(map(_piece, made[:-1] if stopped else made)).decode(errors="replace")
    return Generation(tuple(made), text, stopped)


def _speeds(prompt: list[int], answer: list[int]) -> tuple[float, float]:
    _logits(_begin(answer[:1]), 0)  # The first run reads the weights from the disk.
    _begin(prompt)
    began = time.perf_counter()
    for start in range(0, len(prompt), BATCH):
        _logits(prompt[start : start + BATCH], start, all_outputs=False)
    read = time.perf_counter()
    for position, token in enumerate(answer, len(prompt)):
        _logits([token], position)
    return len(prompt) / (read - began), len(answer) / (time.perf_counter() - read)


def _piece(token: int) -> bytes:
    size = abs(llama().llama_token_to_piece(_session.vocab, token, None, 0, 0, True))
    buffer = ctypes.create_string_buffer(size)
    llama().llama_token_to_piece(_session.vocab, token, buffer, size, 0, True)
    return buffer.raw
