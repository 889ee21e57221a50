"""Loading libllama with its backends, and capturing its log. For use in child processes."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

from ..core.child import Child
from ..core.errors import UsageError
from .binding import Binding
from .choice import VARIABLE, current_runtime, gpu_layers

# Empty for a child that must not see any GPU.
GPU_LAYERS = "GGUFPRESS_CHILD_GPU_LAYERS"
# A backend that is linked in looks for its devices as soon as ggml is used, which can take seconds.
NO_GPU = {"GGML_DISABLE_VULKAN": "1", "CUDA_VISIBLE_DEVICES": "", GPU_LAYERS: ""}
# What a child may have a GPU do: run the layers that --gpu-layers names, or only single products.
GpuUse = Literal["nothing", "layers", "products"]

# ggml's threads wait for each other after every operation. OpenMP would spin for milliseconds each time.
SPINS_BEFORE_SLEEP = 3000
_log_watchers: list[Callable[[str], object]] = []


def runtime_version() -> str:
    """The runtime that judges, as reports, manifests and cards name it."""
    return current_runtime().name


def runtime_child(
    *, gpu: GpuUse = "nothing", numpy_threads: int = 1, answer: Callable[..., object] | None = None
) -> Child:
    """A process for calls into libllama, which aborts on some inputs."""
    visible = NO_GPU
    if gpu == "layers" and gpu_layers():
        visible = {GPU_LAYERS: str(gpu_layers())}
    elif gpu == "products" and gpu_layers() != 0:
        visible = {GPU_LAYERS: "0"}
    # numpy would start a thread for each core, which takes longer than many a child lives.
    threads = {"OPENBLAS_NUM_THREADS": str(numpy_threads)}
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        threads["GOMP_SPINCOUNT"] = str(SPINS_BEFORE_SLEEP)
    return Child("llama.cpp", env={**threads, VARIABLE: current_runtime().place, **visible}, answer=answer)


def gpu_name() -> str:
    """The devices that --gpu-layers uses."""
    with runtime_child(gpu="layers") as child:
        names = child.call(_gpu_names)
        if names:
            return " and ".join(names)
    raise UsageError(
        f"--gpu-layers is set, and {runtime_version()} finds no GPU.",
        "Leave it out, or give --runtime a build with a GPU backend.",
    )


def devices() -> list[int]:
    return _devices(llama())


def _devices(api: Binding) -> list[int]:
    return [api.ggml_backend_dev_get(n) for n in range(api.ggml_backend_dev_count())]


def _gpu_names() -> list[str]:
    api = llama()
    return [api.ggml_backend_dev_description(each).decode() for each in devices() if _is_gpu(api, each)]


def _is_gpu(api: Binding, device: int) -> bool:
    """BLAS counts as an accelerator."""
    others = (api.GGML_BACKEND_DEVICE_TYPE_CPU, api.GGML_BACKEND_DEVICE_TYPE_ACCEL)
    return api.ggml_backend_dev_type(device) not in others


def layers_on_gpu() -> int:
    return int(os.environ.get(GPU_LAYERS) or 0)


@cache
def llama() -> Any:
    runtime = current_runtime()
    headers = [runtime.ggml_headers / name for name in ("ggml.h", "ggml-alloc.h", "ggml-backend.h")]
    api = Binding(runtime.library, [*headers, runtime.llama_headers / "llama.h"])

    def on_log(level: int, data: bytes, _: object) -> None:
        text = data.decode(errors="replace")
        for watcher in _log_watchers:
            watcher(text)
        if level == api.GGML_LOG_LEVEL_ERROR:
            sys.stderr.write(text)  # The parent quotes this if the process then dies.

    vars(api)["logger"] = api.ggml_log_callback(on_log)  # ctypes frees a callback that nothing refers to.
    api.llama_log_set(api.logger, None)
    _load_backends(api)
    api.llama_backend_init()
    return api


def _load_backends(api: Binding) -> None:
    """The plain CPU path, and GPUs if asked. BLAS does not round a matrix's inputs, which flatters quants."""
    # Left to itself, ggml would look for plug-ins beside Python and in the working folder.
    for folder in current_runtime().backend_folders:
        if not api.ggml_backend_dev_by_type(api.GGML_BACKEND_DEVICE_TYPE_CPU) and folder.is_dir():
            api.ggml_backend_load_all_from_path(bytes(folder))
    cpu = api.ggml_backend_dev_by_type(api.GGML_BACKEND_DEVICE_TYPE_CPU)
    if not cpu:
        raise UsageError(
            f"{runtime_version()} has no CPU backend that loads here.", "Choose another --runtime."
        )
    kept = [cpu, *(each for each in _devices(api) if os.environ.get(GPU_LAYERS) and _is_gpu(api, each))]
    backends = {api.ggml_backend_reg_get(n) for n in range(api.ggml_backend_reg_count())}
    for backend in backends - set(map(api.ggml_backend_dev_backend_reg, kept)):
        api.ggml_backend_unload(backend)


@contextmanager
def watching_log(watcher: Callable[[str], object]) -> Iterator[None]:
    """Inside the block, it gets each piece of text that libllama logs."""
    _log_watchers.append(watcher)
    try:
        yield
    finally:
        _log_watchers.pop()


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """The pieces of text that libllama logs inside the block."""
    log: list[str] = []
    with watching_log(log.append):
        yield log
