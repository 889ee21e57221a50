"""Every layer, expert and key takes part in the proof, and the reference owes nothing to the converter."""

from dataclasses import replace

import numpy as np
import pytest

from ggufpress.convert.checkpoint.packings import gptq
from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import Header, flag, i32
from ggufpress.formats.proof import Routes
from ggufpress.measure.scratch_model import EXACT, tensors_in
from support.gate import run_check, subject_of, tokenizer_of
from support.packed_models import pack_fp8, pack_gptq, pack_mxfp4, tiny_kimi_k25
from support.parts import SMOLLM2, hub_folder
from support.proofs import mapped, prove
from support.small_source import edit_json
from support.synthetic import in_memory, values_of, with_tensor
from support.tiny_models import FULL, SLIDING, edit_weights, rope, tiny_checkpoint


def changed(model, name, change):
    [values] = [values_of(tensor).astype(np.float32) for tensor in model.tensors if tensor.name == name]
    return with_tensor(model, in_memory(name, np.ascontiguousarray(change(values))))


def with_key(model, key, value):
    return replace(model, metadata=model.metadata | {f"{model.architecture}.{key}": value})


def negated(expert):
    return lambda values: (
        values * np.where(np.arange(len(values)) == expert, -1, 1).astype(np.float32)[:, None, None]
    )


def test_a_fault_in_a_late_layer_fails_under_a_cap_that_does_not_hold_the_model(tmp_path):
    folder, cap = hub_folder(SMOLLM2), 1000 << 20
    wrong = changed(mapped(folder), "blk.27.attn_v.weight", lambda values: values[::-1])
    check = prove(folder, tmp_path, wrong, memory=cap)
    assert (check.status, "the whole model" in check.summary) == ("failed", True)


def test_under_too_small_a_cap_it_does_not_run(tmp_path):
    check = prove(hub_folder(SMOLLM2), tmp_path, memory=1 << 20)
    assert (check.status, "--memory" in check.summary) == ("not_run", True)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: tiny_checkpoint(folder, "qwen3_moe", num_experts=300, norm_topk_prob=True),
        lambda folder: tiny_checkpoint(folder, "qwen3_5_moe_text", fused=True),
        lambda folder: pack_mxfp4(tiny_checkpoint(folder, "gpt_oss")),
        lambda folder: pack_fp8(tiny_checkpoint(folder, "deepseek_v3"), "block"),
        tiny_kimi_k25,
    ],
)
def test_one_wrong_expert_fails(make, tmp_path):
    make(folder := tmp_path / "source")
    model = mapped(folder)
    right = prove(folder, tmp_path, model)
    assert ("Every expert ran" in right.summary, right.figures["unread_tensors"]) == (True, [])
    wrong = changed(model, "blk.1.ffn_down_exps.weight", negated(model.setting("expert_count") - 1))
    assert prove(folder, tmp_path, wrong).figures["experts_kl"] > 0.01


def test_a_tie_between_experts_is_excused_and_hides_no_fault(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 2, "moe_intermediate_size": 32}
    plain = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
    folder = tiny_checkpoint(tmp_path / "source", "gemma4_text", **experts, **plain)

    def twin_experts(tensors):
        router = tensors["model.layers.1.router.proj.weight"]
        router[0] *= 2
        router[1:4] = router[0] + 1e-4 * router[4:7]

    edit_weights(folder, twin_experts)
    check = prove(folder, tmp_path)
    assert (check.status, check.figures["tied_routes"] > 0, check.figures["other_routes"]) == (
        "passed",
        True,
        0,
    )
    wrong = changed(mapped(folder), "blk.1.ffn_down_exps.weight", negated(7))
    assert prove(folder, tmp_path, wrong).status == "failed"


def test_a_router_that_errs_on_a_minority_of_tokens_fails(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "deepseek_v3")
    wrong = changed(
        mapped(folder),
        "blk.2.exp_probs_b.bias",
        lambda bias: bias + 0.1 * (np.arange(16) == 3).astype(np.float32),
    )
    check = prove(folder, tmp_path, wrong)
    assert (check.status, check.figures["median_kl"] < 1e-8 < check.figures["other_routes"]) == (
        "failed",
        True,
    )


def test_only_the_sources_own_scores_make_a_tie():
    scores = np.array([[5, 3, 2.999, 0], [5, 3, 2.5, 0], [5, 3, -np.inf, -np.inf]], np.float32)
    routes = Routes(np.array([[0, 1]] * 3), scores, np.zeros(3, bool), False)
    assert routes.ties_with(np.arange(3), np.array([[2, 0]] * 3)).tolist() == [True, False, False]


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_text_is_long_enough_for_an_indexer_to_choose(family, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", family, index_topk=700)
    wrong = changed(mapped(folder), "blk.1.indexer.attn_q_b.weight", lambda rows: rows[::-1])
    check = prove(folder, tmp_path, wrong)
    assert (check.status, check.figures["tokens"]) == ("failed", 875)


def test_sections_of_rope_that_only_an_image_shows_fail(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "qwen2_vl_text", **rope(mrope_section=[2, 3, 3]))
    check = prove(folder, tmp_path, with_key(mapped(folder), "rope.dimension_sections", i32([4, 2, 2, 0])))
    assert (check.status, check.figures["kl"] < 1e-8 < check.figures["image_kl"]) == ("failed", True)


def test_gptq_that_the_converter_misreads_fails(tmp_path, monkeypatch):
    pack_gptq(folder := tiny_checkpoint(tmp_path / "source"), sym=False, checkpoint_format="gptq_v2")
    assert prove(folder, tmp_path).status == "passed"
    monkeypatch.setattr(gptq, "_is_first_format", lambda _: True)
    assert prove(folder, tmp_path).status == "failed"


@pytest.mark.parametrize(("add_sep", "status"), [(True, "passed"), (False, "failed")])
def test_a_reranker_gets_as_many_separators_as_its_source(add_sep, status, tmp_path):
    folder = tiny_checkpoint(tmp_path, "xlm-roberta", head="ForSequenceClassification", num_labels=1)
    edit_json(folder / "tokenizer.json", post_processor={"type": "RobertaProcessing"})
    model = mapped(folder)
    flags = {"tokenizer.ggml.add_eos_token": flag(True), "tokenizer.ggml.add_sep_token": flag(add_sep)}
    headers = {("any.gguf",): [Header(model.metadata | flags, tensors_in(model, EXACT))]}
    subject = subject_of(
        tokenizer_of(list), tmp_path, files=FolderFiles(folder), model=model, headers=headers
    )
    assert [check.status for check in run_check("source_settings", subject)] == [status]
