"""What the first release of ggufpress published and promised. The files in `released/` are never edited."""

import shutil
from pathlib import Path

import pytest

from support.interface import promises
from support.press import run, run_json, tensor_bytes

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def published(source, bare_machine):
    shutil.copytree(RELEASED / "published", "published")
    shutil.copytree(RELEASED / "recipes", "recipes")
    return Path("published")


def test_no_command_option_or_part_of_the_api_is_lost():
    promised = (RELEASED / "interface.txt").read_text().splitlines()
    assert len(promised) > 300
    assert sorted(set(promised) - set(promises())) == []


def test_no_tensor_of_the_release_is_stale(published):
    [task] = run_json("watch", "small")["stale"]
    assert task["reasons"] == ["Q8_0, Q4_0: this ggufpress writes other headers, so headers are rewritten"]


def test_publishing_over_it_keeps_every_tensor_as_it_is(published):
    def models():
        return {path.name: tensor_bytes(path) for path in published.glob("*.gguf")}

    before = models()
    run("publish", "small", "--seed", "1")
    assert len(before) == 3 and models() == before
