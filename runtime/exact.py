"""A proof's inputs in libllama, without any rounding of its own. For use in a child process.

The inputs run side by side, each in a context of its own, so that a supplied weight is read once for all.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.turns import run_in_turns
from ..formats.mapped import ModelKind, predicts_tokens
from ..formats.proof import Answer, Input, Routes
from .batch import Entry, evaluate, evaluate_entries
from .caches import Caches, release_logits
from .ggml import Floats
from .graph import Watcher, array_at, node_at, weight_name
from .library import llama
from .loading import load_model, new_context
from .model import decoder_start, embeddings_in
from .supply import Shapes, Supply, load_hollow_model

CHOICE_OF_EXPERTS, ROUTER = b"ffn_moe_topk-", "ffn_gate_inp.weight"


@dataclass(frozen=True)
class ExactRun:
    paths: tuple[Path, ...]
    kind: ModelKind
    threads: int
    # The weights that the parent supplies, in a file that has only a header.
    supplied: Shapes = field(default_factory=dict)
    # The least that a context holds. Some models compute otherwise in a long one.
    context: int = 0
    lora: Path | None = None
    # This prediction layer runs in place of the model.
    prediction_layer: int | None = None
    # Where the source's `Routes` are.
    routes: Path | None = None


@dataclass
class Usage:
    # Each weight that ran, with the experts that did.
    weights: dict[str, set[int]] = field(default_factory=dict)
    # How often llama.cpp chose other experts than the source, at a tie and elsewhere.
    ties: int = 0
    other_routes: int = 0


def save_answers(run: ExactRun, inputs: Sequence[Input], folder: Path) -> Usage:
    api = llama()
    settings = {} if run.prediction_layer is None else {"load_mtp": True}
    model = load_hollow_model(run.paths[0], **settings) if run.supplied else load_model(run.paths, **settings)
    if not model:
        raise RuntimeError(f"could not load {run.paths[0].name}")
    lora = run.lora and api.llama_adapter_lora_init(model, bytes(run.lora))
    if run.lora and not lora:
        raise RuntimeError(f"could not load {run.lora.name}")
    usage = Usage()
    folder.mkdir(exist_ok=True)

    def save(number: int, given: Input, is_pooled: bool) -> None:
        answer = _Answering(run, model, lora, number, given, usage).answer(is_pooled)
        np.save(folder / (f"{number}-pooled.npy" if is_pooled else f"{number}.npy"), answer)

    poolings = (False, True) if run.kind == "embedding" else (False,)
    run_in_turns([partial(save, *numbered, pooled) for numbered in enumerate(inputs) for pooled in poolings])
    api.llama_model_free(model)
    return usage


def load_answers(folder: Path, count: int) -> list[Answer]:
    """In the parent: what `save_answers` saved."""
    answers = []
    for number in range(count):
        pooled = folder / f"{number}-pooled.npy"
        rows = np.load(folder / f"{number}.npy", mmap_mode="r")
        answers.append(Answer(rows, np.load(pooled).mean(axis=0) if pooled.exists() else None))
    return answers


class _Answering:
    """One input, on its way through one context."""

    def __init__(self, run: ExactRun, model: Any, lora: Any, number: int, given: Input, usage: Usage) -> None:
        self._run, self._model, self._lora = run, model, lora
        self._number, self._given, self._usage = number, given, usage
        self._supply = Supply(run.supplied, usage.weights)
        self._watcher = Watcher(self._on_node)
        self._caches = Caches()
        self._context: Any = None
        # The places in the input of the present step's tokens, and how many routers that step has passed.
        self._tokens = np.arange(len(given.ids))
        self._routers = 0

    def answer(self, is_pooled: bool) -> Floats:
        api, kind = llama(), self._run.kind
        settings: dict[str, object] = {"embeddings": not predicts_tokens(kind)}
        if kind == "reranker":
            settings["pooling_type"] = api.LLAMA_POOLING_TYPE_RANK
        if kind == "embedding" and not is_pooled:
            settings["pooling_type"] = api.LLAMA_POOLING_TYPE_NONE
        self._open(settings)
        if predicts_tokens(kind):
            result = self._logits()
        else:
            result = embeddings_in(self._model, self._context, self._given.ids).copy()
        self._watcher.raise_failure()
        api.llama_free(self._context)
        return result

    def _open(self, settings: dict[str, object]) -> None:
        api, run, tokens = llama(), self._run, len(self._given.ids)
        settings |= {"n_ctx": max(tokens, run.context), "n_batch": tokens, "n_ubatch": tokens}
        if self._given.positions:
            settings |= {"n_seq_max": max(self._given.stretches) + 1, "kv_unified": True}
        if run.prediction_layer is not None:
            settings["ctx_type"] = api.LLAMA_CONTEXT_TYPE_MTP
        self._context = new_context(
            self._model, run.threads, exact=True, cb_eval=self._watcher.callback, **settings
        )
        if not self._context:
            raise RuntimeError("could not make a context")
        if self._lora:
            api.llama_set_adapters_lora(
                self._context, (ctypes.c_void_p * 1)(self._lora), 1, (ctypes.c_float * 1)(1)
            )
        if run.prediction_layer:
            api.llama_set_nextn_layer_offset(self._context, run.prediction_layer)

    def _logits(self) -> Floats:
        """llama.cpp allows no gap within a sequence. So each stretch begins as a sequence of its own, gets a
        copy of the first stretch, and goes on in a second step.
        """
        api, given = llama(), self._given
        entries = self._entries()
        stretches = np.array(given.stretches)
        goes_on = (stretches > 0) & (np.diff(stretches, prepend=0) == 0)
        if self._run.kind == "seq2seq":
            _require_success(evaluate("encode", self._context, given.ids, 0, all_outputs=True))
        else:
            first_step = [entry for entry, is_later in zip(entries, goes_on, strict=True) if not is_later]
            nodes = self._watcher.preview(
                self._context, partial(evaluate_entries, "decode", self._context, first_step)
            )
            self._caches = Caches(nodes, are_read_again=bool(goes_on.any()))
            release_logits(self._model, self._context, sum(entry.is_output for entry in first_step))
        logits = self._decode(entries, np.flatnonzero(~goes_on))
        if not goes_on.any():
            return logits
        for sequence in range(1, stretches.max() + 1):
            api.llama_memory_seq_cp(api.llama_get_memory(self._context), 0, sequence, -1, -1)
        rows = np.empty((len(entries), logits.shape[1]), np.float32)
        rows[~goes_on], rows[goes_on] = logits, self._decode(entries, np.flatnonzero(goes_on))
        return rows

    def _entries(self) -> list[Entry]:
        given, ids = self._given, self._given.ids
        if self._run.kind == "seq2seq":
            ids = (decoder_start(self._model), *ids[:-1])
        states: Sequence[Any] = [None] * len(ids)
        if self._run.prediction_layer is not None:
            states = list(given.states(llama().llama_model_n_embd_out(self._model)))
        compared, positions = set(given.compared_rows), given.positions or range(len(ids))
        return [
            Entry(ids[n], positions[n], stretch, n in compared, states[n])
            for n, stretch in enumerate(given.stretches)
        ]

    def _decode(self, entries: Sequence[Entry], tokens: Any) -> Floats:
        api = llama()
        self._tokens, self._routers = tokens, 0
        step = [entries[token] for token in tokens]
        outputs = sum(entry.is_output for entry in step)
        _require_success(evaluate_entries("decode", self._context, step))
        width = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        logits: Floats = np.ctypeslib.as_array(api.llama_get_logits(self._context), (outputs, width))
        return logits[:, self._given.compared_logits].copy()

    def _on_node(self, address: int, asking: bool) -> bool:
        node = node_at(address)
        is_choice = node.name.startswith(CHOICE_OF_EXPERTS) and b" " not in node.name
        # Experts that are looked up by token id are no router's choice.
        chooses_experts = is_choice and weight_name(node) not in self._run.supplied
        if asking:
            self._caches.pass_node()
            if self._given.image_positions and node.op == llama().GGML_OP_ROPE:
                axes = array_at(node.src[1], np.int32).reshape(4, -1)
                # An indexer's groups have positions too. On so short an input it keeps them all.
                if axes.shape[1] == len(self._given.ids):
                    axes[:3] = self._given.image_positions
            return self._supply.before(address) or chooses_experts
        self._supply.after(address)
        self._caches.release_finished()
        if chooses_experts:
            self._follow_source(array_at(address, np.int32)[0, 0])
        elif self._given.topic == "experts" and weight_name(node).endswith(ROUTER):
            routes = self._routes()
            if routes and routes.is_silenced:
                array_at(address, np.float32)[...] = 0
        return True

    def _routes(self) -> Routes | None:
        return Routes.load(self._run.routes, self._number, self._routers) if self._run.routes else None

    def _follow_source(self, chosen: Any) -> None:
        """At a tie that the source measured, the source's experts take the place of llama.cpp's."""
        routes, tokens = self._routes(), self._tokens
        self._routers += 1
        if len(chosen) < len(tokens):  # The last layer keeps only the tokens whose results are wanted.
            tokens = np.intersect1d(tokens, self._given.compared_rows)
        if not routes or routes.chosen[tokens].shape != chosen.shape:
            return
        sources = routes.chosen[tokens]
        if self._given.topic == "experts":
            chosen[...] = sources
            return
        differs = (np.sort(chosen) != np.sort(sources)).any(axis=1)
        is_excused = differs & routes.ties_with(tokens, chosen)
        chosen[is_excused] = sources[is_excused]
        self._usage.ties += int(is_excused.sum())
        self._usage.other_routes += int((differs & ~is_excused).sum())


def _require_success(status: int) -> None:
    if status:
        raise RuntimeError(f"could not evaluate the input (status {status})")
