"""Running a model's first prediction layer, on states that are given to it. For use in a child process."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .ggml import Floats
from .library import llama
from .loading import load_model, new_context


def drafted_logits(path: Path, ids: Sequence[int], states: Floats, threads: int) -> Floats:
    """For each id, with the state of the position before it, the logits of the token after it."""
    api = llama()
    model = load_model([path], load_mtp=True)
    context = model and new_context(
        model, threads, exact=True, ctx_type=api.LLAMA_CONTEXT_TYPE_MTP, n_ctx=len(ids)
    )
    if not context:
        raise RuntimeError("could not load the prediction layer")
    batch = api.llama_batch_ext_init(context)
    for position, (token, state) in enumerate(zip(ids, states, strict=True)):
        index = api.llama_batch_ext_add_token(batch, 0, token)
        given = api.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))
        api.llama_batch_ext_set_embd_state(batch, index, given)
        api.llama_batch_ext_set_pos(batch, index, ctypes.byref(api.llama_pos(position)))
        api.llama_batch_ext_set_output_logits(batch, index, True)
    if api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch):
        raise RuntimeError("could not run the prediction layer")
    width = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(api.llama_get_logits(context), (len(ids), width)).copy()
