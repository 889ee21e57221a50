"""Each kind of change, and what it redoes. Every run starts from an empty disk, as a new CI runner does."""

import itertools
import json
import sys
from pathlib import Path

import pytest

from ggufpress.convert.quantize import write
from ggufpress.pipeline.release import inputs
from ggufpress.runtime.install import Runtime
from support.parts import ROOT
from support.press import contents, run, run_json
from support.small_source import TEMPLATE, edit_json, write_source

SOURCE, REPO = "lab/small", "me/small-GGUF"
PROSE = (ROOT / "measure" / "texts" / "prose.txt").read_text()
RECIPE = f"""
source = "{SOURCE}"
quants = ["Q8_0", "Q4_0"]
destination.to = "hf://{REPO}"
imatrix.calibration = "calibration.txt"
waivers.source_outputs = "This test is about something else."
waivers.chat_server = "This test is about something else."
"""
BOTH = {"Q8_0", "Q4_0"}


class Maintainer:
    def __init__(self, hub, monkeypatch):
        self.hub, self.runs, self.quantized = hub, itertools.count(), set()
        encode_chunk = write.encode_chunk

        def watched(tensor, span, types, *rest):
            self.quantized.update(set(types) - {"F32", "BF16"})  # Those two are the gate's scratch files.
            return encode_chunk(tensor, span, types, *rest)

        monkeypatch.setattr(write, "encode_chunk", watched)

    def recipe(self, text):
        Path("recipes").mkdir(exist_ok=True)
        Path("recipes/ours.toml").write_text(text)

    def why(self):
        return " ".join(reason for task in run_json("watch", "ours")["stale"] for reason in task["reasons"])

    def publish(self, *options):
        """What was quantized, which GGUF files changed, and whether the gate ran."""
        before, self.quantized = dict(self.hub.repos[REPO].files if REPO in self.hub.repos else {}), set()
        self.said = run("publish", "ours", "--out", f"out-{next(self.runs)}", *options).stderr
        after = self.hub.repos[REPO].files
        changed = {
            n[6:-5] for n in {*before, *after} if n.endswith(".gguf") and before.get(n) != after.get(n)
        }
        assert not self.why()
        return self.quantized, changed, "Proving chats" in self.said


@pytest.fixture(scope="module")
def first_release():
    return {}


@pytest.fixture
def maintainer(hub, source, bare_machine, monkeypatch, first_release):
    maintainer = Maintainer(hub, monkeypatch)
    maintainer.recipe(RECIPE)
    Path("recipes/calibration.txt").write_text(PROSE[:1500])
    hub.put(SOURCE, source)
    if first_release:
        hub.put(REPO, first_release)
    else:
        assert maintainer.publish()[1:] == ({*BOTH, "imatrix"}, True)
        first_release |= {name: hub.read(REPO, name) for name in hub.repos[REPO].files}
    return maintainer


def test_a_file_that_no_output_uses_makes_no_commit(maintainer, hub, source):
    readme = (source / "README.md").read_text()
    hub.put(SOURCE, {"README.md": readme + "More words.", "plot.png": b"x", "onnx/config.json": "{}"})
    head = hub.repos[REPO].head
    assert maintainer.publish() == (set(), set(), False)
    assert (hub.repos[REPO].head, "Nothing to do" in maintainer.said) == (head, True)


def test_card_text_redoes_the_card_alone(maintainer, hub):
    maintainer.recipe(RECIPE + 'card.text = "Made with **care**."')
    assert "card" in maintainer.why()
    assert maintainer.publish() == (set(), set(), False)
    assert b"Made with **care**." in hub.read(REPO, "README.md")


def test_a_template_and_a_licence_redo_headers_from_the_published_tensors(maintainer, hub, source):
    hub.put(SOURCE, {"README.md": "---\nlicense: apache-2.0\n---\n"})
    assert "licence" in maintainer.why()
    hub.put(SOURCE, {"chat_template.jinja": "{# New. #}" + TEMPLATE})
    assert "template" in maintainer.why()
    assert maintainer.publish() == (set(), BOTH, True)
    assert all(word in hub.read(REPO, "small-Q4_0.gguf") for word in (b"apache-2.0", b"{# New. #}"))


def test_a_quant_added_or_dropped_is_that_file(maintainer, hub):
    maintainer.recipe(RECIPE.replace('"Q8_0"', '"F16"'))
    assert maintainer.publish() == ({"F16"}, {"F16"}, True)
    assert len(json.loads(hub.read(REPO, "report.json"))["files"]) == 3
    assert maintainer.publish("--prune") == (set(), {"Q8_0"}, False)
    assert "small-Q8_0.gguf" not in hub.repos[REPO].files
    assert b"[Q8_0]" not in hub.read(REPO, "README.md")


def test_calibration_redoes_the_matrix_and_its_quants(maintainer):
    Path("recipes/calibration.txt").write_text(PROSE[1500:3000])
    assert maintainer.why().startswith("Q4_0: the calibration changed")
    assert maintainer.publish()[1:] == ({"Q4_0", "imatrix"}, True)


def test_a_setting_of_the_maths_redoes_the_matrix_and_only_the_header_of_a_plain_quant(
    maintainer, hub, source
):
    edit_json(source / "config.json", rope_theta=10000.0)
    hub.put(SOURCE, source)
    assert maintainer.publish()[1:] == ({*BOTH, "imatrix"}, True)
    assert "Reusing the bytes of 20 of 40 tensors" in maintainer.said


def test_new_token_ids_redo_the_matrix(maintainer, hub, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][3]
    hub.put(SOURCE, {"tokenizer.json": json.dumps(tokenizer)})
    assert maintainer.publish()[1] == {*BOTH, "imatrix"}


def test_weights_redo_everything_and_watching_downloads_none(maintainer, hub, source):
    hub.put(SOURCE, contents(write_source(source, seed=1)))
    hub.log.clear()
    assert maintainer.why() == "Q8_0, Q4_0: the weights changed, so everything is redone"
    assert not hub.requests(r"\.(safetensors|gguf)")


def test_thresholds_redo_the_gate_alone(maintainer):
    maintainer.recipe(RECIPE + "quality.max_kl = 5")
    assert "thresholds" in maintainer.why()
    assert maintainer.publish() == (set(), set(), True)


@pytest.mark.parametrize(
    ("stage", "said"),
    [
        ("header", "Q8_0, Q4_0: this ggufpress writes other headers"),
        ("tensors", "Q8_0, Q4_0: this ggufpress makes other tensors"),
        ("imatrix", "Q4_0: this ggufpress computes another importance matrix"),
        ("gate", "Q8_0, Q4_0: this ggufpress has another gate"),
        ("card", "what the card says"),
    ],
)
def test_a_release_that_changes_a_stage_redoes_that_stage(maintainer, monkeypatch, stage, said):
    monkeypatch.setitem(inputs.STAGES, stage, inputs.STAGES[stage] + 1)
    assert maintainer.why().startswith(said)


def test_a_release_that_changes_no_stage_redoes_nothing_and_a_new_runtime_the_gate(
    maintainer, hub, monkeypatch
):
    manifest = json.loads(hub.read(REPO, "manifest.json"))
    manifest["tools"]["ggufpress"] = "0.0.1"
    hub.put(REPO, {"manifest.json": json.dumps(manifest)})
    assert not maintainer.why()
    monkeypatch.setattr(Runtime, "name", "llama-cpp-python 9")
    assert maintainer.why() == "Q8_0, Q4_0: the runtime's version changed, so the gate runs again"


def test_a_verdict_is_stale_once_a_check_that_did_not_run_can(maintainer, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    assert "torch is installed now" in maintainer.why()


def test_a_published_file_that_someone_replaced_is_stale(maintainer, hub):
    hub.put(REPO, {"small-Q8_0.gguf": b"something else"})
    assert maintainer.why() == "Q8_0: small-Q8_0.gguf has changed since its gate, so it is rebuilt"
