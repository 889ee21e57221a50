"""Right quants are run only as far as the verdict needs, and not at all where a file has their bytes."""

from dataclasses import replace

import pytest

from ggufpress.formats.header import Header
from ggufpress.measure.evaluation import make_evaluation
from ggufpress.measure.figures import compare_answers, keep_answers
from ggufpress.measure.texts import builtin_prose
from ggufpress.validate.quants.right_quant import are_right_quants, bound_from, run_right_quant
from ggufpress.validate.quants.runs import files_at_once
from ggufpress.validate.subject import Resources
from support.synthetic import encode, overwrite, random_llama, write_quants


@pytest.fixture(scope="module")
def model():
    return random_llama(width=256, hidden=256)


def test_only_files_with_every_byte_of_ggmls_rounding_are_their_own_right_quants(model, tmp_path):
    outputs = write_quants(model, tmp_path, ["Q8_0", "Q4_K_M", "Q4_K_S", "TQ2_0"])
    overwrite(outputs["Q4_K_S"], "blk.1.ffn_up.weight", b"\x12\x34", offset=20_000)
    found = are_right_quants(model, list(outputs.values()), 2, "ggml")
    assert found == {outputs["Q8_0"], outputs["Q4_K_M"]}


@pytest.mark.parametrize(("share", "is_cut_short"), [(0.3, True), (1, True), (1.49, False), (3, False)])
def test_stopping_early_never_changes_the_verdict(model, tmp_path, share, is_cut_short):
    outputs = write_quants(model, tmp_path, ["F32", "Q2_K"])
    evaluation = make_evaluation(model.kind, Header(model.metadata), {"": builtin_prose()}, encode, 1024)
    baseline = keep_answers(evaluation, evaluation.answers(outputs["F32"].paths, 1), tmp_path)
    whole = compare_answers(baseline, evaluation.answers(outputs["Q2_K"].paths, 1))
    judged = {**whole, "kl": share * whole["kl"]}
    right = run_right_quant(outputs["Q2_K"].paths[0], baseline, judged, 1)
    assert (right["scored_tokens"] < whole["scored_tokens"]) == is_cut_short
    assert bound_from("kl", right) <= bound_from("kl", whole)
    assert (judged["kl"] <= bound_from("kl", right)) == (judged["kl"] <= bound_from("kl", whole))


def test_files_run_side_by_side_as_far_as_threads_and_memory_allow(tmp_path):
    resources = Resources(scratch=tmp_path, memory=100, threads=16)
    assert files_at_once([10] * 9, resources) == 4
    assert files_at_once([10, 60, 35], resources) == 2
    assert files_at_once([10] * 9, replace(resources, threads=2)) == 1
