"""Turning an image or a sound into embeddings with libmtmd, in a child process."""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import UsageError
from .binding import Binding
from .choice import current_runtime
from .ggml import Floats
from .install import SUFFIX, Runtime, find_runtime, first_file
from .library import llama
from .loading import load_model
from .server import find_server

LIBRARY, HEADER = f"libmtmd{SUFFIX}", "mtmd.h"
MARKER = "<__media__>"


@dataclass(frozen=True)
class Multimodal:
    """`runtime` has the libllama that `library` runs with."""

    runtime: Runtime
    library: Path
    header: Path


@dataclass(frozen=True)
class Encoded:
    """The ids before and after an image or a sound, and a row for each of its tokens."""

    before: list[int]
    after: list[int]
    rows: Floats


def find_multimodal() -> Multimodal | None:
    """The runtime's own, or that of the llama-server in use."""
    builds = [current_runtime()]
    server = find_server()
    # A CMake build has its libraries beside the server, and an install prefix one folder above.
    for folder in Path(server).resolve().parents[:2] if server else ():
        with suppress(UsageError):
            builds.append(find_runtime(str(folder)))
    for build in builds:
        headers = [build.llama_headers / HEADER, build.llama_headers.parent / "tools" / "mtmd" / HEADER]
        library = build.library.with_name(LIBRARY)
        if library.is_file() and (header := first_file(headers)):
            return Multimodal(build, library, header)
    return None


def encode_media(
    multimodal: Multimodal,
    text_model: Path,
    projector: Path,
    text: str,
    media: NDArray[np.uint8] | Floats,
    threads: int,
) -> Encoded:
    """In a `runtime_child` of that runtime. `text` has one `MARKER`. `media` is pixels, or samples."""
    mtmd, context, width = _loaded(multimodal, text_model, projector, threads)
    if media.ndim == 1:
        bitmap = mtmd.mtmd_bitmap_init_from_audio(
            len(media), media.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        )
    else:
        bitmap = mtmd.mtmd_bitmap_init(media.shape[1], media.shape[0], media.tobytes())
    prompt = mtmd.mtmd_input_text()
    chunks = mtmd.mtmd_input_chunks_init()
    prompt.text = text.encode()
    prompt.parse_special = True
    if hasattr(prompt, "text_len"):
        prompt.text_len = len(text.encode())
    if mtmd.mtmd_tokenize(context, chunks, ctypes.byref(prompt), (ctypes.c_void_p * 1)(bitmap), 1):
        raise RuntimeError("could not prepare the input")
    sides: tuple[list[int], list[int]] = ([], [])
    rows: list[Floats] = []
    for chunk in map(partial(mtmd.mtmd_input_chunks_get, chunks), range(mtmd.mtmd_input_chunks_size(chunks))):
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            sides[bool(rows)].extend(
                mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count]
            )
            continue
        if mtmd.mtmd_encode_chunk(context, chunk):
            raise RuntimeError("could not encode the input")
        sides[1].clear()  # What stands between the tiles of an image.
        rows.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), (count, width)).copy())
    return Encoded(*sides, np.concatenate(rows))


@cache
def _loaded(multimodal: Multimodal, text_model: Path, projector: Path, threads: int) -> tuple[Any, int, int]:
    api = llama()
    runtime = multimodal.runtime
    headers = [
        runtime.ggml_headers / "ggml.h",
        runtime.ggml_headers / "ggml-backend.h",
        runtime.llama_headers / "llama.h",
    ]
    mtmd: Any = Binding(multimodal.library, [*headers, multimodal.header])
    mtmd.mtmd_log_set(api.logger, None)
    model = load_model([text_model])
    params = mtmd.mtmd_context_params_default()
    params.use_gpu = params.warmup = params.print_timings = False
    params.n_threads, params.flash_attn_type = threads, api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = model and mtmd.mtmd_init_from_file(bytes(projector), model, params)
    if not context:
        raise RuntimeError(f"could not load {projector.name if model else 'the text model'}")
    return mtmd, context, api.llama_model_n_embd_inp(model)
