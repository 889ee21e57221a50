"""Fixtures that tests in several folders use."""

import pytest
from huggingface_hub import constants
from hypothesis import settings

from ggufpress.hub import client
from support.loopback_hub import TOKEN, LoopbackHub

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
