"""When a quant's figures block it."""

import pytest

from ggufpress.formats.report import Check
from ggufpress.recipes.quant_tables import QualityTable
from ggufpress.validate.checks.quality import judge
from ggufpress.validate.quants.right_quant import bound_from

USUAL = {
    "right_quant": 3,
    "bound": 4.5,
    "vocabulary": 50_000,
    "baseline_perplexity": 10,
    "tokens": 256,
    "inputs": "prose",
    "baseline": "BF16",
    "trained": True,
    "with_imatrix": False,
}


def figures(quant, size, kl, **unusual):
    values = {"quant": quant, "size": size, "kl": kl, **USUAL, **unusual}
    return Check(name="quality", status="passed", summary="", files=(quant,), figures=values)


def failed(fresh, known=(), **table):
    return [
        check.files[0] for check in judge(fresh, known, QualityTable(**table)) if check.status == "failed"
    ]


def test_a_quant_fails_past_three_times_a_smaller_files_kl_and_a_little():
    small = figures("IQ4_XS", 90, 0.1)
    assert failed([figures("Q4_0", 100, 0.309), small]) == []
    assert failed([figures("Q4_0", 100, 0.311), small]) == ["Q4_0"]
    assert failed([figures("Q2_K", 80, 4), small]) == []


def test_the_rule_holds_whichever_file_was_gated_first():
    large, small = figures("Q4_0", 100, 1), figures("IQ4_XS", 90, 0.1)
    assert failed([large], known=[small]) == failed([small], known=[large]) == ["Q4_0"]
    assert failed([figures("Q4_0", 100, 0.1), small], known=[large]) == []


@pytest.mark.parametrize("unlike", [{"with_imatrix": True}, {"inputs": "code"}, {"baseline": "Q8_0"}])
def test_only_files_measured_alike_are_compared(unlike):
    assert failed([figures("Q4_0", 100, 1), figures("IQ4_XS", 90, 0.1, **unlike)]) == []


@pytest.mark.parametrize("both", [{"trained": False}, {"tokens": 255}])
def test_the_rule_needs_a_trained_model_and_enough_tokens(both):
    assert failed([figures("Q4_0", 100, 1, **both), figures("IQ4_XS", 90, 0.1, **both)]) == []


def test_a_recipe_caps_all_quants_or_each_by_name():
    checks = [figures("Q8_0", 200, 0.01), figures("Q4_K_M", 100, 0.1)]
    assert failed(checks) == []
    assert failed(checks, max_kl=0.05) == ["Q4_K_M"]
    assert failed(checks, max_kl={"q8_0": 0.005, "Q4_K": 0.2}) == ["Q8_0"]


def test_a_quant_fails_past_the_bound_from_a_right_one_whatever_the_recipe_allows():
    bound = bound_from("kl", {"kl": 0.04, "kl_standard_error": 0.003})
    assert failed([figures("Q5_0", 100, 0.065, bound=bound)]) == []
    assert failed([figures("Q5_0", 100, 0.075, bound=bound)], max_kl=7) == ["Q5_0"]


def test_a_right_quant_that_ruins_the_model_fails_unless_the_recipe_has_its_own_bound():
    only = [figures("IQ1_S", 100, 6, bound=9)]
    assert (failed(only), failed(only, max_kl=7)) == (["IQ1_S"], [])


@pytest.mark.parametrize(
    ("source_trained", "status"), [(True, "failed"), (False, "not_run"), (None, "not_run")]
)
def test_only_the_source_tells_a_ruined_model_from_a_random_one(source_trained, status):
    [check] = judge([figures("Q8_0", 100, 0.001, trained=False)], [], QualityTable(), source_trained)
    assert check.status == status
