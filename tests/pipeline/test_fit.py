"""Mixes with a size, and files of tensor types."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from ggufpress.calibrate.allocation import Option, allocate
from ggufpress.calibrate.search import PROBE_TYPE, TypeSearch
from ggufpress.formats.header import aligned
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.tensor_types import byte_count
from ggufpress.measure.scratch_model import tensors_in
from ggufpress.measure.texts import builtin_prose
from ggufpress.pipeline.stages import headers
from ggufpress.runtime.model import Model
from support.parts import program
from support.press import run, run_json, statuses
from support.small_source import TEMPLATE
from support.synthetic import VOCAB, encode, in_memory, random_imatrix, random_llama, values_of, with_tensor
from support.tiny_models import with_prediction_layer

RECIPE = 'source = "small"\nimatrix.sampled_tokens = 512\n'


@pytest.fixture
def recipe(source):
    Path("own.toml").write_text(RECIPE)
    return "own.toml"


def types(path):
    return {tensor.name: tensor.type for tensor in read_header(Path(path)).tensors}


def test_bytes_go_where_they_gain_most():
    options = {
        "touchy": [Option("small", 10, 9), Option("large", 20, 1)],
        "sturdy": [Option("small", 10, 3), Option("middle", 14, 2.9), Option("large", 20, 0)],
    }
    assert allocate(options, 35) == {"touchy": "large", "sturdy": "middle"}
    assert allocate(options, 19) is None


def test_a_fitted_file_fits_passes_and_is_not_searched_for_again(recipe, bare_machine):
    build = ("build", recipe, "--fit", "0.11M", "--rounding", "compensated", "--out", "out")
    assert "0_11M_FIT takes" in run(*build).stderr
    file = Path("out/small-0_11M_FIT.gguf")
    chosen = types(file)
    assert 100_000 < file.stat().st_size <= 110_000

    file.unlink()
    assert "Measuring" not in run(*build).stderr
    assert types(file) == chosen
    run("build", recipe, "--quant", "Q8_0", "--rounding", "compensated", "--out", "out")
    assert file.exists() and Path("out/small-0_11M_FIT.types.txt").exists()


def test_the_types_are_chosen_again_for_a_longer_header_or_another_calibration(recipe, bare_machine):
    build, file = ("build", recipe, "--fit", "0.11M", "--out", "out"), Path("out/small-0_11M_FIT.gguf")
    run(*build)
    Path("long.jinja").write_text("{# " + "Long. " * 1500 + "#}" + TEMPLATE)
    report = run_json(*build, "--chat-template", "long.jinja")
    assert file.stat().st_size <= 110_000 and statuses(report)["fitted_size"] == "passed"
    Path(recipe).write_text(RECIPE.replace("512", "300"))
    assert "Measuring" in run("convert", *build[1:], "--chat-template", "long.jinja").stderr


def test_a_fitted_file_that_is_too_large_fails(recipe, bare_machine, monkeypatch):
    monkeypatch.setattr(headers, "LATER_KEYS_BYTES", -9000)
    assert "failed: fitted_size" in run("build", recipe, "--fit", "0.11M", expect=1).stderr


def test_the_chosen_types_are_read_by_llama_quantize_and_by_a_recipe(recipe):
    Path(recipe).write_text(RECIPE + 'quants = ["F32", "Q5_0", "BEST"]\n[mixes.BEST]\nsize = "q5_0"\n')
    sizes = {entry["quant"]: entry["size"] for entry in run_json("convert", recipe, "--out", "out")["files"]}
    chosen = types("out/small-BEST.gguf")
    assert sizes["BEST"] <= sizes["Q5_0"] + 256  # Its header names the importance matrix.
    assert len(set(chosen.values())) > 2

    options = ["--imatrix", "out/small-imatrix.gguf", "--tensor-type-file", "out/small-BEST.types.txt"]
    subprocess.run(
        [program("llama-quantize"), *options, "out/small-F32.gguf", "theirs.gguf", "Q8_0"],
        check=True,
        capture_output=True,
    )
    Path(recipe).write_text(RECIPE + '[mixes.READ]\nbase = "Q8_0"\ntypes_file = "out/small-BEST.types.txt"\n')
    run("convert", recipe, "--quant", "READ", "--out", "read")
    assert types("theirs.gguf") == types("read/small-READ.gguf") == chosen


@pytest.mark.parametrize(("size", "cause"), [("20K", "smallest types"), ("large", "not a size")])
def test_a_size_that_cannot_be_had_is_named(recipe, size, cause):
    assert cause in run("convert", recipe, "--fit", size, expect=2).stderr


def searched(model, folder, base):
    standard = tensors_in(model, base)
    imatrix = random_imatrix(model.without_prediction_layers())
    search = TypeSearch(model, VOCAB, encode, imatrix, folder, threads=2, kernels="ggml")
    return search.best_types("FIT", sum(aligned(info.size) for info in standard), base, None)


def test_a_layer_that_matters_more_gets_more_bits(tmp_path):
    model = random_llama(layers=3, dtype=np.float32)
    for tensor in model.tensors:
        if tensor.name.startswith(("blk.0.", "blk.2.")) and tensor.name.endswith(
            ("down.weight", "output.weight")
        ):
            model = with_tensor(model, in_memory(tensor.name, values_of(tensor) / 30))
    chosen = searched(model, tmp_path, "Q4_K_M")
    for kind in ("attn_v", "ffn_up", "ffn_down"):
        faint, loud, last = (byte_count(chosen[f"blk.{layer}.{kind}.weight"], 256) for layer in range(3))
        assert loud > max(faint, last)


def test_what_is_predicted_from_the_first_token_alone_does_not_move_the_types(tmp_path, monkeypatch):
    model = random_llama(layers=3, dtype=np.float32)
    usual = searched(model, tmp_path / "usual", "Q4_K_M")
    logit_batches = Model.logit_batches

    def as_if_the_first_layer_cancelled_huge_activations(running, ids):
        first, *later = map(np.array, logit_batches(running, ids))
        if types(tmp_path / "ruined" / "trial.gguf")["blk.0.ffn_gate.weight"] == PROBE_TYPE:
            first[0, 0] += 50
        return [first, *later]

    monkeypatch.setattr(Model, "logit_batches", as_if_the_first_layer_cancelled_huge_activations)
    assert searched(model, tmp_path / "ruined", "Q4_K_M") == usual


def test_a_prediction_layer_is_not_starved_for_being_unmeasured(tmp_path):
    source = with_prediction_layer(tmp_path / "source", "glm4_moe")
    (tmp_path / "text.txt").write_text(builtin_prose())
    quants = ("--quant", "Q4_K_M", "--quant", "Q4_K_M_FIT")
    run("convert", source, *quants, "--calibration", tmp_path / "text.txt", "--out", tmp_path / "out")
    standard, fitted = (types(tmp_path / "out" / f"source-{quant}.gguf") for quant in quants[1::2])
    of_layer = [name for name in standard if name.startswith("blk.2.")]
    assert "blk.2.nextn.eh_proj.weight" in of_layer and standard != fitted
    assert [fitted[name] for name in of_layer] == [standard[name] for name in of_layer]
