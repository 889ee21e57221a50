"""Layers that predict a further token are written as llama.cpp's converter writes them, and proved."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from ggufpress.convert.script.conversion import script_model
from ggufpress.core.source import FolderFiles
from ggufpress.measure.scratch_model import EXACT, write_scratch_model
from ggufpress.runtime.library import runtime_child
from ggufpress.runtime.prediction import drafted_logits
from ggufpress.runtime.script import Script
from ggufpress.validate.mapping.fused import fused_like
from support.press import run, run_json, statuses
from support.proofs import in_this_process, mapped, prove
from support.tiny_models import (
    edit_weights,
    with_prediction_layer,
)
from tests.support.parts import llama_cpp_tree


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_layer_gives_what_transformers_drafts_and_not_with_its_norms_swapped(family, tmp_path):
    model = mapped(folder := with_prediction_layer(tmp_path / "source", family))
    assert (model.setting("block_count"), model.setting("nextn_predict_layers")) == (3, 1)
    assert prove(folder, tmp_path, model, name="prediction_outputs").figures["kl"] < 1e-8
    names = {
        "blk.2.nextn.enorm.weight": "blk.2.nextn.hnorm.weight",
        "blk.2.nextn.hnorm.weight": "blk.2.nextn.enorm.weight",
    }
    swapped = replace(model, tensors=tuple(replace(t, name=names.get(t.name, t.name)) for t in model.tensors))
    assert prove(folder, tmp_path, swapped, name="prediction_outputs").status == "failed"


def test_qwens_layer_is_the_converters_and_drafts_in_llama_cpp(tmp_path):
    model = mapped(folder := with_prediction_layer(tmp_path / "source", "qwen3_5_text"))
    theirs = script_model(Script(llama_cpp_tree()), FolderFiles(folder), tmp_path, header_only=False)
    ours = {
        tensor.name: tensor
        for tensor in fused_like(model, [tensor.name for tensor in theirs.tensors]).tensors
    }
    layer = [tensor for tensor in theirs.tensors if tensor.name.startswith("blk.2.")]
    assert len(layer) > 10
    for tensor in layer:
        np.testing.assert_array_equal(tensor.read(0, tensor.rows), ours[tensor.name].read(0, tensor.rows))
    write_scratch_model(model, {}, EXACT, tmp_path / "model.gguf", 1)
    with runtime_child() as child:
        assert np.isfinite(
            child.call(drafted_logits, tmp_path / "model.gguf", [5, 6], np.ones((2, 64), np.float32), 1)
        ).all()


def test_a_release_has_the_layer_and_a_file_without_it_is_right_too(tmp_path):
    folder = with_prediction_layer(tmp_path / "source", "glm4_moe")
    with in_this_process():
        assert (
            statuses(run_json("build", folder, "--quant", "Q8_0", "--out", tmp_path / "whole"))[
                "prediction_outputs"
            ]
            == "passed"
        )
        plain = shutil.copytree(folder, tmp_path / "plain")
        edit_weights(
            plain, lambda tensors: {name: t for name, t in tensors.items() if "layers.2." not in name}
        )
        run("convert", plain, "--quant", "Q8_0", "--out", tmp_path / "bare")
        run("validate", tmp_path / "bare/plain-Q8_0.gguf", "--source", folder)


def test_a_layer_that_cannot_be_proved_stops_the_build_unless_it_is_left_out(tmp_path):
    folder = with_prediction_layer(tmp_path / "source", "qwen3_5_text")
    build = ("build", folder, "--quant", "Q8_0", "--out", tmp_path / "out")
    assert "--leave-out prediction_layers" in " ".join(run(*build, expect=1).output.split())
    with in_this_process():
        assert "prediction_outputs" not in statuses(run_json(*build, "--leave-out", "prediction_layers"))
    assert "multi-token prediction were left out" in (tmp_path / "out/README.md").read_text()
    assert b"nextn" not in (tmp_path / "out/source-Q8_0.gguf").read_bytes()
