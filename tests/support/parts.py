"""Real models and programs that tests use."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest

from ggufpress.runtime import choice, install, vision
from ggufpress.runtime.install import find_runtime

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


def missing(what):
    """A newcomer may lack an optional program. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def program(name):
    return shutil.which(name) or missing(name)


def hide_programs(monkeypatch):
    """As on a machine without llama-server, libmtmd and Ollama."""
    folders = os.environ["PATH"].split(os.pathsep)
    bare = [f for f in folders if not any(shutil.which(name, path=f) for name in ("llama-server", "ollama"))]
    monkeypatch.setenv("PATH", os.pathsep.join(bare))
    monkeypatch.setattr(install, "PINNED_SERVER", "no-server")
    monkeypatch.setattr(vision, "LIBRARY", "no-library")
    monkeypatch.setattr(choice, "_default", cache(find_runtime))


def llama_cpp_tree():
    """llama.cpp's source at the pinned commit, which `make test` unpacks."""
    tree = ROOT / ".cache" / "llama.cpp"
    return tree if tree.is_dir() else missing(tree)


@cache
def hub_folder(repo, weights=True):
    """A read-only folder with a real model's config and tokenizer, and at least its weights if asked."""
    from huggingface_hub import snapshot_download

    patterns = [*SMALL_FILES, "model.safetensors"] if weights else SMALL_FILES
    other_formats = ["onnx/*", "openvino/*", "coreml/*", "runs/*"]
    return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=other_formats))


@cache
def other_runtime():
    """The prefix of the llama-server on PATH. In CI that is conda-forge's build, which has BLAS."""
    prefix = Path(program("llama-server")).resolve().parents[1]
    return prefix if (prefix / "include" / "llama.h").is_file() else missing("llama.cpp with its headers")


def copy_of_the_pin(libraries, headers, edit=lambda header: header):
    """Its libraries and headers, laid out as the test wants them."""
    pin = find_runtime("pin")
    shutil.copytree(pin.library.parent, libraries, dirs_exist_ok=True)
    shutil.copytree(pin.llama_headers, headers, dirs_exist_ok=True)
    (headers / "llama.h").write_text(edit((headers / "llama.h").read_text()))
