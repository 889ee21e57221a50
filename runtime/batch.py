"""One step of a model, by libllama's new calls or its old ones. For use in a child process."""

import ctypes
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .library import llama

Step = Literal["encode", "decode"]


class Entry(NamedTuple):
    token: int
    position: int
    sequence: int
    is_output: bool
    # For a prediction layer: the state of the position before.
    state: NDArray[np.float32] | None = None


def evaluate(
    step: Step, context: Any, ids: Sequence[int], start: int, all_outputs: bool, sequence: int = 0
) -> int:
    """libllama's status, which is 0 for success. `start` is the first token's position."""
    entries = [
        Entry(token, start + n, sequence, all_outputs or n == len(ids) - 1) for n, token in enumerate(ids)
    ]
    return evaluate_entries(step, context, entries)


def evaluate_entries(step: Step, context: Any, entries: Sequence[Entry]) -> int:
    run = _process if llama().has("llama_process") else _encode_or_decode
    return run(step, context, entries)


def _process(step: Step, context: Any, entries: Sequence[Entry]) -> int:
    api = llama()
    batch = api.llama_batch_ext_init(context)
    try:
        for entry in entries:
            index = api.llama_batch_ext_add_token(batch, entry.sequence, entry.token)
            if index < 0:
                return int(index)
            if entry.state is not None:
                values = entry.state.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                api.llama_batch_ext_set_embd_state(batch, index, api.llama_embd(values, 1, len(entry.state)))
            api.llama_batch_ext_set_pos(batch, index, ctypes.byref(api.llama_pos(entry.position)))
            api.llama_batch_ext_set_output_logits(batch, index, entry.is_output)
        return int(api.llama_process(context, getattr(api, f"LLAMA_PROCESS_TYPE_{step.upper()}"), batch))
    finally:
        api.llama_batch_ext_free(batch)


def _encode_or_decode(step: Step, context: Any, entries: Sequence[Entry]) -> int:
    api = llama()
    batch = api.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for n, entry in enumerate(entries):
        batch.token[n], batch.pos[n], batch.logits[n] = entry.token, entry.position, entry.is_output
        batch.n_seq_id[n], batch.seq_id[n][0] = 1, entry.sequence
    status = getattr(api, f"llama_{step}")(context, batch)
    api.llama_batch_free(batch)
    return int(status)
