"""One step of a model, by libllama's new calls or its old ones. For use in a child process."""

import ctypes
from collections.abc import Sequence
from typing import Any, Literal

from .library import llama

Step = Literal["encode", "decode"]


def evaluate(
    step: Step, context: Any, ids: Sequence[int], start: int, all_outputs: bool, sequence: int = 0
) -> int:
    """libllama's status, which is 0 for success. `start` is the first token's position."""
    outputs = [all_outputs or n == len(ids) - 1 for n in range(len(ids))]
    run = _process if llama().has("llama_process") else _encode_or_decode
    return run(step, context, ids, start, outputs, sequence)


def _process(
    step: Step, context: Any, ids: Sequence[int], start: int, outputs: Sequence[bool], sequence: int
) -> int:
    api = llama()
    batch = api.llama_batch_ext_init(context)
    try:
        for n, token in enumerate(ids):
            if (index := api.llama_batch_ext_add_token(batch, sequence, token)) < 0:
                return int(index)
            api.llama_batch_ext_set_pos(batch, index, ctypes.byref(api.llama_pos(start + n)))
            api.llama_batch_ext_set_output_logits(batch, index, outputs[n])
        return int(api.llama_process(context, getattr(api, f"LLAMA_PROCESS_TYPE_{step.upper()}"), batch))
    finally:
        api.llama_batch_ext_free(batch)


def _encode_or_decode(
    step: Step, context: Any, ids: Sequence[int], start: int, outputs: Sequence[bool], sequence: int
) -> int:
    api = llama()
    batch = api.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for n, token in enumerate(ids):
        batch.token[n], batch.pos[n], batch.logits[n] = token, start + n, outputs[n]
        batch.n_seq_id[n], batch.seq_id[n][0] = 1, sequence
    status = getattr(api, f"llama_{step}")(context, batch)
    api.llama_batch_free(batch)
    return int(status)
