"""What a downloader gets beside the files, and what the terminal says of it."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from ggufpress.formats.header_reader import read_header
from ggufpress.validate.gate import CHECKS
from support.press import UNPROVED, run, run_json

pytestmark = pytest.mark.usefixtures("bare_machine")
LLAMA = (
    "---\nlicense: other\nlicense_name: llama\nlicense_link: LICENSE\nlanguage: [en, no]\ntags: [onnx, "
    "chat]\n---\n"
)


def publish(lines="", expect=0):
    Path("own.toml").write_text(f'source = "lab/Small-150K-Chat"\nquants = ["Q8_0"]\n{lines}')
    return run("publish", "own.toml", "--to", "hf://me/s", *UNPROVED, expect=expect)


def test_the_card_the_licence_and_the_header_say_what_a_downloader_needs(source, hub):
    hub.put("lab/Small-150K-Chat", source)
    hub.put(
        "lab/Small-150K-Chat",
        {"README.md": LLAMA, "LICENSE": "Terms.", "Notice.txt": "Ours.", "license_check.py": "#"},
    )
    publish('[card]\ntext = "{name} from {repo}, {{name}} {other}"\ntags = "edge"\nquantized_by = "me"')
    assert (hub.read("me/s", "LICENSE"), hub.read("me/s", "Notice.txt")) == (b"Terms.", b"Ours.")
    assert "license_check.py" not in hub.repos["me/s"].files
    card = ModelCard(hub.read("me/s", "README.md").decode())
    assert (card.data.tags, card.data.quantized_by) == (["gguf", "ggufpress", "chat", "edge"], "me")
    assert card.data.license_link == "LICENSE"
    assert "Small-150K-Chat from me/s, {{name}} {other}" in card.text
    assert re.findall("^## (.*)", card.text, re.MULTILINE)[:3] == [
        "Which file to download",
        "Run it",
        "Prompt format",
    ]
    assert "<|im_start|>user\n{prompt}<|im_end|>" in card.text and "% Q8_0" in card.text
    assert "recipe" not in card.text and not re.search(r"&gt; \(\d+\)", card.text)

    path = Path("dist/own/Small-150K-Chat-Q8_0.gguf")
    header = read_header(path)
    weights = sum(
        tensor.size // 34 * 32 if tensor.type == "Q8_0" else tensor.size // 4 for tensor in header.tensors
    )
    assert f"| {8 * path.stat().st_size / weights:.2f} |" in card.text
    described = [header.get(f"general.{key}") for key in ("basename", "size_label", "tags", "languages")]
    assert described == ["Small", "150K", ("chat", "edge"), ("en", "no")]

    hub.put("me/s", {"Notice.txt": "Ours, and the publisher's."})
    hub.put("lab/Small-150K-Chat", {"LICENSE": "New terms."})
    Path("card.jinja").write_text(
        "# Mine\n{% for q in quants %}{{ q.name }} is {{ q.size }}{% endfor %}\n\n{{ run }}"
    )
    said = publish('[card]\nlayout = "card.jinja"\ntags = "edge"\nquantized_by = "me"').stderr
    assert "Uploading" not in said
    assert (hub.read("me/s", "LICENSE"), hub.read("me/s", "Notice.txt")) == (
        b"New terms.",
        b"Ours, and the publisher's.",
    )
    text = hub.read("me/s", "README.md").decode()
    assert "# Mine\nQ8_0 is " in text and "Which file" not in text and "The publisher waived that" in text


def test_a_bad_card_stops_before_the_build_and_a_licence_may_have_capitals(source, hub):
    hub.put("lab/Small-150K-Chat", source)
    hub.put("lab/Small-150K-Chat", {"README.md": None})
    Path("card.jinja").write_text("{% for quant in quants %}{{ quant.kl }}{% endfor %}")
    assert "no attribute 'kl'" in publish('card.layout = "card.jinja"', expect=2).stderr
    assert '"license" must be one of' in publish('card.license = "Apache 2"', expect=2).stderr
    assert "me/s" not in hub.repos and not Path("dist").exists()
    hub.plant("validate-yaml", 502)
    assert "names no licence" in publish().stderr
    publish('card.license = "Apache-2.0"')
    assert b"license: apache-2.0" in hub.read("me/s", "README.md")


def test_a_build_that_passes_ends_with_its_place_and_keeps_its_notes_for_the_report(source):
    first, second = (run("build", source, "--quant", quant).output for quant in ("Q8_0", "Q4_0"))
    notes = json.loads(Path("dist/small/report.json").read_text())["notes"]
    assert notes and not any(note in first for note in notes)
    assert "Q4_0, Q8_0 are in dist/small" in second.splitlines()[-1]


def test_the_doctor_names_each_check_that_cannot_run_and_its_remedy():
    found = run_json("doctor")
    missing = {part["name"]: part for part in found["parts"] if part["remedy"]}
    assert (
        "source_outputs" in missing["torch"]["checks"] and "chat_server" in missing["llama-server"]["checks"]
    )
    assert {*found["can_run"]} == {*CHECKS} - {name for part in missing.values() for name in part["checks"]}
    assert "ollama_images cannot run. To get it: conda install" in run("doctor").stdout
    assert "can run: none" in run("doctor", "--runtime", "nowhere", expect=2).stdout
