"""Fixtures that tests in several folders use."""

import os
import sys

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session
from hypothesis import settings

from ggufpress.core.cache import cache_folder
from ggufpress.core.child import Child
from ggufpress.hub import client
from ggufpress.runtime.converter import pinned_converter_folder
from support.fork_server import start_by_fork, start_new_interpreter
from support.loopback_hub import TOKEN, LoopbackHub
from support.parts import ROOT, hide_programs
from support.small_source import write_source

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Two test processes share the cores, so waiting threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Compiled kernels outlive the run. Nothing else that tests put in the cache does.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder("kernels")))
Child._spawn = start_by_fork


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["HF_XET_CACHE"] = str(tmp_path_factory.mktemp("xet"))
    os.environ["HF_XET_CLIENT_RETRY_BASE_DELAY"] = "1ms"
    os.environ["GGUFPRESS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    if (tree := ROOT / ".cache" / "llama.cpp").is_dir():  # It is what would be downloaded.
        pinned_converter_folder().parent.mkdir(parents=True)
        pinned_converter_folder().symlink_to(tree)


@pytest.fixture(autouse=True)
def _new_interpreters_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("new_interpreters"):
        monkeypatch.setattr(Child, "_spawn", start_new_interpreter)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small checkpoint named `small`, in a working folder of its own."""
    monkeypatch.chdir(tmp_path)
    return write_source(tmp_path / "small")


@pytest.fixture
def bare_machine(monkeypatch):
    """As after `make install` on a new machine: no torch, llama-server or Ollama. The gate is quicker so."""
    if "transformers" in sys.modules:  # It has seen torch, and would miss it in the parts that it loads late.
        from transformers import AutoTokenizer, LlamaConfig  # noqa: F401
    monkeypatch.setitem(sys.modules, "torch", None)
    hide_programs(monkeypatch)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, here and in any command that the test starts, talks to a Hub on loopback."""
    server, cache = LoopbackHub(), str(tmp_path / "hub-cache")
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_HUB_CACHE": cache,
        "HF_TOKEN": TOKEN,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # The client read these when it was imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.01)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["lfs", "xet"])
def transport(request, hub, monkeypatch):
    """Xet is what users have, unless they switch it off."""
    if request.param == "xet":
        monkeypatch.delenv("HF_HUB_DISABLE_XET")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        abort_xet_session()  # The next one reads the environment again.
    return request.param
