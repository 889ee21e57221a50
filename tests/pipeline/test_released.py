"""What earlier releases of ggufpress published and promised. The files in `released/` are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from support.interface import promises
from support.press import UNPROVED, contents, run, run_json, tensor_bytes

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def published(source, bare_machine):
    shutil.copytree(RELEASED / "published", "published")
    shutil.copytree(RELEASED / "recipes", "recipes")
    return Path("published")


def test_no_command_option_or_part_of_the_api_is_lost():
    # That list numbers the only argument of `publish` after the five options that were declared before it.
    promised = (RELEASED / "interface.txt").read_text().replace("argument 5", "argument 0").splitlines()
    assert len(promised) > 300
    assert sorted(set(promised) - set(promises())) == []


def test_no_tensor_of_the_release_is_stale(published):
    [task] = run_json("watch", "small")["stale"]
    assert task["reasons"] == ["Q8_0, Q4_0: this ggufpress writes other headers, so headers are rewritten"]


def test_publishing_over_it_keeps_every_tensor_as_it_is(published):
    def models():
        return {path.name: tensor_bytes(path) for path in published.glob("*.gguf")}

    before = models()
    run("publish", "small", "--seed", "1", UNPROVED[1])
    assert len(before) == 3 and models() == before


@pytest.fixture
def made_with_options(source, bare_machine):
    """A compensated Q4_0 with its own template, published with its calibration text and a key."""
    shutil.copytree(RELEASED / "second", ".", dirs_exist_ok=True)
    (source / "LICENSE").write_text("Terms.")
    (source / "license_key.txt").write_text("KEY-7Q2X")
    return (
        "publish",
        source,
        "--to",
        "published",
        *UNPROVED,
        "--quality-tokens",
        64,
    )


@pytest.mark.parametrize(
    "options",
    [
        ("--quant", "Q8_0"),
        ("--quant", "Q4_0", "--rounding", "compensated", "--calibration", "patients.jsonl"),
    ],
)
def test_the_next_publish_keeps_the_tensors_of_the_second_release_and_withdraws_what_is_private(
    made_with_options, options
):
    quant = Path("published/small-Q4_0.gguf")
    tensors = tensor_bytes(quant)
    assert "was made with --chat-template" in run(*made_with_options, *options, expect=2).stderr
    said = run(*made_with_options, *options, "--chat-template", "fixed.jinja").stderr
    assert tensor_bytes(quant) == tensors and "Computing the importance" not in said
    assert "Removed small-calibration.txt" in said and "Removed license_key.txt" in said
    held = contents(Path("published"))
    assert not [
        name for name, data in held.items() for word in (b"patients", b"Zebra", b"7Q2X") if word in data
    ]
    [entry] = [file for file in json.loads(held["manifest.json"])["files"] if file["name"] == quant.name]
    assert entry["settings"]["values"]["rounding"] == "compensated" and "LICENSE" in held
    assert "Nothing to do" in run(*made_with_options, *options, "--chat-template", "fixed.jinja").stderr
