"""Layers that predict a further token are written as llama.cpp's converter writes them, and proved."""

import re
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from ggufpress.convert.script.conversion import script_model
from ggufpress.core.errors import SourceError
from ggufpress.core.source import FolderFiles
from ggufpress.formats.proof import Input
from ggufpress.reference import checkpoint, prediction
from ggufpress.reference.answers import Variation, save_answers
from ggufpress.runtime.script import Script
from ggufpress.validate.mapping.fused import fused_like
from support.packed_models import pack_fp8
from support.press import run, run_json, statuses
from support.proofs import in_this_process, mapped, prove
from support.synthetic import in_memory, values_of, with_tensor
from support.tiny_models import (
    edit_config,
    edit_weights,
    with_prediction_layer,
)
from tests.support.parts import llama_cpp_tree

FAMILIES = ["deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"]
QWENS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]


@pytest.mark.parametrize("family", FAMILIES + QWENS)
def test_the_layer_gives_what_the_equations_do_and_not_with_its_norms_swapped(family, tmp_path):
    model = mapped(folder := with_prediction_layer(tmp_path / "source", family))
    assert (model.setting("block_count"), model.setting("nextn_predict_layers")) == (3, 1)
    assert prove(folder, tmp_path, model, name="prediction_outputs").figures["kl"] < 1e-8
    names = {
        "blk.2.nextn.enorm.weight": "blk.2.nextn.hnorm.weight",
        "blk.2.nextn.hnorm.weight": "blk.2.nextn.enorm.weight",
    }
    swapped = replace(model, tensors=tuple(replace(t, name=names.get(t.name, t.name)) for t in model.tensors))
    assert prove(folder, tmp_path, swapped, name="prediction_outputs").status == "failed"


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text", "glm5_next_text"])
def test_a_layer_beside_several_streams(family, tmp_path):
    model = mapped(folder := with_prediction_layer(tmp_path / "source", family))
    for name in ("source_outputs", "prediction_outputs"):
        check = prove(folder, tmp_path, model, name=name)
        assert check.figures.get("kl", 1) < 1e-8, check.summary
    norm = next(tensor for tensor in model.tensors if tensor.name == "blk.2.nextn.hnorm.weight")
    turned = with_tensor(model, in_memory(norm.name, values_of(norm)[..., ::-1].copy()))
    assert prove(folder, tmp_path, turned, name="prediction_outputs").status == "failed"


def test_a_pruned_model_is_built_once_its_unpruned_layer_is_left_out(tmp_path):
    folder = with_prediction_layer(tmp_path / "source", "glm4_moe")

    def prune(tensors):
        kept = {
            name: t for name, t in tensors.items() if not re.search(r"layers\.1\.mlp\.experts\.[67]", name)
        }
        return {name: t[:6] if "layers.1.mlp.gate." in name else t for name, t in kept.items()}

    edit_weights(folder, prune)
    edit_config(folder, n_routed_experts=6, remove=["num_local_experts"])
    build = ("build", folder, "--quant", "Q8_0", "--out", tmp_path / "out")
    said = run(*build, expect=3).stderr
    assert ("pruning" in said, "--leave-out prediction_layers" in said, "same save" in said) == (
        True,
        True,
        False,
    )
    with in_this_process():
        assert statuses(run_json(*build, "--leave-out", "prediction_layers"))["source_outputs"] == "passed"


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen4_moe_text"])
def test_the_equations_are_those_of_transformers_own_drafter(family, tmp_path):
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    folder, given = with_prediction_layer(tmp_path / "source", family), Input(tuple(range(5, 45)))
    source = checkpoint.read_checkpoint("causal", FolderFiles(folder))
    with in_this_process(), checkpoint.reference_child(FolderFiles(folder)) as child:
        child.call(save_answers, source, Variation(prediction_layer=0), [given], tmp_path / "answers", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    # The class looks for the layer's weights under the number that the published model gives it.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*", "^mtp.*"]
    drafter = MtpModel.from_pretrained(model)
    width = 64 * getattr(model.config, "hc_count", 1)
    states, positions = torch.from_numpy(given.states(width))[None], torch.arange(len(given.ids))[None]
    with torch.no_grad():
        drafted = drafter.forward_layer(0, states, positions, None, input_ids=torch.tensor([given.ids]))
        np.testing.assert_allclose(np.load(tmp_path / "answers/0.npy"), model.lm_head(drafted)[0], atol=1e-4)


@pytest.mark.parametrize("norm", ["enorm", "hnorm", "shared_head_norm"])
def test_a_norm_of_qwens_without_its_one_fails(norm, tmp_path):
    model = mapped(folder := with_prediction_layer(tmp_path / "source", "qwen3_5_text"))
    [tensor] = [each for each in model.tensors if each.name == f"blk.2.nextn.{norm}.weight"]
    wrong = with_tensor(model, in_memory(tensor.name, values_of(tensor) - 1))
    assert prove(folder, tmp_path, wrong, name="prediction_outputs").status == "failed"


def test_the_layer_of_a_packed_source_is_proved(tmp_path):
    pack_fp8(folder := with_prediction_layer(tmp_path / "source", "deepseek_v3"), "block")
    assert prove(folder, tmp_path, name="prediction_outputs").figures["kl"] < 1e-8


def test_qwens_layer_is_the_converters(tmp_path):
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
    with in_this_process(), patch.object(prediction, "_names", side_effect=SourceError("Unknown.")):
        assert "--leave-out prediction_layers" in " ".join(run(*build, expect=1).output.split())
    with in_this_process():
        assert "prediction_outputs" not in statuses(run_json(*build, "--leave-out", "prediction_layers"))
    assert "multi-token prediction were left out" in (tmp_path / "out/README.md").read_text()
    assert b"nextn" not in (tmp_path / "out/source-Q8_0.gguf").read_bytes()
