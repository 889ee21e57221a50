"""Whether libllama knows an architecture. No function of it lists them, so it is shown one."""

from pathlib import Path

from ..formats.header import Header, encode_header, string
from .library import captured_log, llama, runtime_child


def knows_architecture(name: str, scratch: Path) -> bool:
    path = scratch / "architecture.gguf"
    path.write_bytes(encode_header(Header({"general.architecture": string(name)})))
    with runtime_child() as child:
        return "unknown model architecture" not in child.call(log_of_loading, path)


def log_of_loading(path: Path) -> str:
    api = llama()
    with captured_log() as log:
        api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    return "".join(log)
