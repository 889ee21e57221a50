"""Building and judging with another llama.cpp than the pin, and with several."""

import json
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from ggufpress import pipeline
from ggufpress.runtime import install
from ggufpress.runtime.install import find_runtime
from support.parts import GPT2, MINILM, SMOLLM2, copy_of_the_pin, other_runtime
from support.press import UNPROVED, run, run_json, statuses
from support.tiny_models import tiny_checkpoint

pytestmark = pytest.mark.usefixtures("other", "bare_machine")


@pytest.fixture(scope="module")
def other():
    return other_runtime()


def pin_with(folder, edit=lambda header: header, renamed=()):
    """Each pair in `renamed` is a text in the library, and what takes its place."""
    copy_of_the_pin(folder / "lib", folder / "include", edit)
    library = folder / "lib" / install.LIBRARY
    data = library.read_bytes()
    for old, new in renamed:
        assert old in data
        data = data.replace(old, new)
    library.write_bytes(data + b"\0")
    return folder


@pytest.mark.long
def test_smollm2_has_the_pins_bytes_and_figures_on_a_build_with_blas(other, tmp_path):
    both = pipeline.build(SMOLLM2, quants=["Q8_0"], runtime=[other, "pin"], out=tmp_path / "both")
    run("convert", SMOLLM2, "--quant", "Q8_0", "--out", tmp_path / "pin")
    [ours], [pins] = ((tmp_path / name).glob("*.gguf") for name in ("both", "pin"))
    assert ours.read_bytes() == pins.read_bytes()
    first, second = (check for check in both.checks if check.name == "quality")
    assert (first.runtime, second.runtime) == (None, find_runtime("pin").name)
    assert 0 < abs(first.figures["kl"] / second.figures["kl"] - 1) < 0.2
    card = (tmp_path / "both" / "README.md").read_text()
    # Without torch nothing is held to the source's outputs, and the card must not claim that.
    assert f"In {both.runtime} and {second.runtime}, token ids were compared with the source's." in card
    assert "The outputs were not shown to be the source model's." in card


@pytest.mark.parametrize("repo", [GPT2, MINILM])
def test_vocabularies_pass_on_the_other_build_without_the_pin(repo, other, tmp_path, monkeypatch):
    monkeypatch.setattr(install, "find_spec", lambda name: None if name == "llama_cpp" else find_spec(name))
    assert "--runtime DIR" in run("check", repo, expect=2).stderr
    assert pipeline.build(repo, vocab_only=True, runtime=other, out=tmp_path).passed


def test_a_second_runtime_is_asked_itself_and_its_failure_blocks(source, tmp_path):
    deaf = pin_with(
        tmp_path / "deaf", renamed=[(b"tokenizer.ggml.add_bos_token", b"tokenizer.ggml.add_xxx_token")]
    )
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    begin = {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}
    single = [{"SpecialToken": {"id": begin["id"], "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": single}
    tokenizer["post_processor"]["special_tokens"] = {begin["id"]: begin}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    report = run_json("build", source, "--vocab-only", "--runtime", "pin", "--runtime", deaf, expect=1)
    failed = {check["runtime"] for check in report["checks"] if check["status"] == "failed"}
    assert failed == {find_runtime(str(deaf)).name}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("experts") / "source", "qwen3_moe")


def test_a_runtime_that_is_too_old_is_not_held_against_the_file(experts, tmp_path):
    source, old = experts, pin_with(tmp_path / "old", renamed=[(b"qwen3moe\0", b"qwen3mox\0")])
    build = ("build", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    too_old = "is too old for this model: it does not know the architecture qwen3moe"
    assert too_old in run(*build, "--runtime", old, expect=3).stderr
    output = run(*build, "--runtime", "pin", "--runtime", old).stdout
    assert (output.count(too_old), f"Passed in {find_runtime('pin').name}." in output) == (1, True)
    assert too_old in (tmp_path / "out" / "README.md").read_text()
    file = tmp_path / "out" / "source-Q8_0.gguf"
    assert too_old in run("validate", file, "--source", source, "--runtime", old, expect=3).stderr


def test_a_build_with_only_the_old_or_only_the_new_decode_calls_runs(source, tmp_path):
    for number, gone in enumerate(["llama_process", "llama_(?:decode|encode|batch_init)"]):
        runtime = pin_with(tmp_path / str(number), partial(re.sub, rf"\b{gone}(?= ?\()", "llama_gone"))
        assert (
            statuses(run_json("build", source, "--quant", "Q8_0", "--runtime", runtime))["loads"] == "passed"
        )


def test_a_missing_function_names_what_cannot_run(source, tmp_path):
    runtime = pin_with(
        tmp_path / "lacking", lambda text: text.replace("llama_model_quantize(", "llama_gone(")
    )
    error = run("build", source, "--runtime", runtime, expect=3).stderr
    assert "has no llama_model_quantize, so it cannot choose the types of a quant" in error


def test_the_option_wins_over_the_environment_and_that_over_the_recipe(source, tmp_path, monkeypatch):
    def judge(*options):
        return run_json("build", "recipes/own.toml", "--vocab-only", *options)["runtime"]

    own = find_runtime(str(pin_with(tmp_path / "own")))
    Path("recipes").mkdir()
    Path("recipes/own.toml").write_text('source = "../small"\nruntime = "../own"\n')
    assert judge() == own.name
    assert own.name in Path("dist/own/manifest.json").read_text()
    monkeypatch.setenv("GGUFPRESS_RUNTIME", "pin")
    assert (judge(), judge("--runtime", own.place)) == (find_runtime("pin").name, own.name)
    monkeypatch.setenv("GGUFPRESS_RUNTIME", str(own.library.parent))
    assert run_json("build", source, "--vocab-only")["runtime"] == own.name


def test_a_publication_without_the_template_engine_says_so_last(source):
    output = run("publish", source, "--quant", "Q8_0", "--to", "place", *UNPROVED).stdout
    assert "not tried in llama.cpp's own template engine" in output.strip().splitlines()[-1]
