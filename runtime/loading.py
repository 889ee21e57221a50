"""Loading a model, and making a context for it. All of `runtime/` does so here, in a child process."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .library import captured_log, layers_on_gpu, llama

# An empty list, as libllama reads one.
NO_DEVICES = ctypes.c_void_p()


def load_model(paths: Sequence[Path], **settings: object) -> Any:
    """One file, the first of its shards, or all shards in order. None if libllama refuses them.

    `settings` are fields of `llama_model_params`.
    """
    api = llama()
    params = api.llama_model_default_params()
    params.n_gpu_layers = layers_on_gpu()
    if not layers_on_gpu():
        params.devices = ctypes.addressof(NO_DEVICES)  # Or each context would start every GPU that it sees.
    params.use_extra_bufts = False  # Repacking would copy every weight, to run it only once.
    for name, value in settings.items():
        setattr(params, name, value)
    names = [os.fsencode(path) for path in paths]
    if len(names) == 1:
        return api.llama_model_load_from_file(names[0], params)
    return api.llama_model_load_from_splits((ctypes.c_char_p * len(names))(*names), len(names), params)


def load_with_log(path: Path, **settings: object) -> tuple[Any, str]:
    """The same, with what libllama logged meanwhile. Only there does it say why it refuses a file."""
    with captured_log() as log:
        model = load_model([path], **settings)
    return model, "".join(log)


def new_context(model: Any, threads: int, *, exact: bool = False, **settings: object) -> Any:
    """None if libllama cannot make it. `settings` are fields of `llama_context_params`.

    `exact` takes away the runtime's own rounding, with an F32 cache and no flash attention.
    """
    api = llama()
    params = api.llama_context_default_params()
    params.n_threads = params.n_threads_batch = threads
    params.op_offload = bool(layers_on_gpu())
    if exact:
        params.type_k = params.type_v = api.GGML_TYPE_F32
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for name, value in settings.items():
        setattr(params, name, value)
    return api.llama_init_from_model(model, params)
