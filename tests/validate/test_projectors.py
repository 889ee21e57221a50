"""Each native projector gives transformers' features in libmtmd, and a faulty one does not."""

import json
from dataclasses import replace

import pytest

from ggufpress.formats.output import Output
from support.parts import program
from support.press import run, run_json, statuses
from support.projectors import judged
from support.proofs import in_this_process
from support.seeing_models import FAMILIES, seeing_checkpoint
from support.synthetic import in_memory, overwrite, values_of
from support.tiny_models import tiny_checkpoint, write_json

TOWERS = {"gemma4": {"use_clipped_linears": True, "standardize": True}}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_agree_at_a_size_that_neither_side_changes(family, tmp_path):
    check = judged(seeing_checkpoint(tmp_path / "source", family, **TOWERS.get(family, {})), tmp_path)
    assert check.status != "failed", check.summary
    assert check.figures.get("cosine", 0) > 0.9999, check.summary
    limits = {limit.name for limit in check.limits}
    if family == "gemma3":  # libmtmd pads where the source stretches, and leaves out the blank lines.
        assert limits == {"image_preprocessing", "image_tokens"}
    if family.startswith("qwen"):
        assert ("image_tokens" in limits, "not compared" in check.summary) == (False, False)


def test_a_projector_with_two_tensors_swapped_fails(tmp_path):
    names = {
        "v.blk.1.ffn_up.weight": "v.blk.2.ffn_up.weight",
        "v.blk.2.ffn_up.weight": "v.blk.1.ffn_up.weight",
    }

    def swapped(model):
        return replace(
            model, tensors=tuple(replace(t, name=names.get(t.name, t.name)) for t in model.tensors)
        )

    assert judged(seeing_checkpoint(tmp_path / "source", "qwen3_vl"), tmp_path, swapped).status == "failed"


def test_validate_judges_a_projector(tmp_path):
    source, other = seeing_checkpoint(tmp_path / "source", "qwen3_vl"), tiny_checkpoint(tmp_path / "blind")
    program("llama-server")
    run("convert", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    file = tmp_path / "out/mmproj-source-F16.gguf"
    with in_this_process():
        assert list(statuses(run_json("validate", file, "--source", source))) == ["projector_outputs"]
        overwrite(Output("", (file,)), "v.blk.1.ffn_up.weight", bytes(2048))
        assert (
            statuses(run_json("validate", file, "--source", source, expect=1))["projector_outputs"]
            == "failed"
        )
    assert "no vision tower" in run("validate", file, "--source", other, expect=2).stderr


def test_a_small_fault_fails_by_the_bound_that_the_source_gives(tmp_path):
    def scaled(model):
        name = "v.blk.0.attn_v.bias"
        tensors = (in_memory(name, 0.8 * values_of(t)) if t.name == name else t for t in model.tensors)
        return replace(model, tensors=tuple(tensors))

    assert judged(seeing_checkpoint(tmp_path / "source", "qwen2_5_vl"), tmp_path, scaled).status == "failed"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mistral3"])
def test_what_a_processors_class_supplies_need_not_be_saved(family, tmp_path):
    folder = seeing_checkpoint(tmp_path / "source", family)
    saved = json.loads((folder / "preprocessor_config.json").read_text())
    bare = {key: saved[key] for key in ("image_processor_type", "size", "patch_size") if key in saved}
    write_json(folder / "preprocessor_config.json", bare)
    assert judged(folder, tmp_path).figures["cosine"] > 0.9999
