"""Per-tensor types, and importance matrices held against the model."""

from dataclasses import replace

import numpy as np
import pytest

from ggufpress.convert.quantize.coverage import coverage_notes, usable_importance
from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.core.errors import SourceError, UsageError
from ggufpress.core.events import listening
from ggufpress.formats.header import string
from ggufpress.formats.imatrix import Activations
from support.synthetic import random_imatrix, random_llama, with_tensor

MODEL = random_llama(hidden=288)
MATRIX = random_imatrix(MODEL)
UP = "blk.1.ffn_up.weight"


def types(model, *mixes, imatrix=False):
    plans = plan_types(model, mixes, imatrix)
    return [{tensor.name: tensor.type for tensor in plans[mix.name]} for mix in mixes]


def with_entry(name, sums, count=1):
    entry = Activations(np.array([sums], np.float32), np.array([count], np.float32))
    return replace(MATRIX, entries={**MATRIX.entries, name: entry})


def test_patterns_change_only_what_they_match_and_narrow_rows_fall_back():
    own = {"token_embd": "Q8_0", r"blk\.0\.attn_v": "F16", r"blk\.0\.(attn_v|ffn_(down|norm))": "Q5_K"}
    mixes = Mix("Q4_K_M", "Q4_K_M"), Mix("OWN", "Q4_K_M", own), Mix("BF16", "BF16"), Mix("MIXED", "BF16", own)
    events = []
    with listening(events.append):
        plain, changed, wide, mixed = types(MODEL, *mixes)
    expected = {"token_embd.weight": "Q8_0", "blk.0.attn_v.weight": "F16", "blk.0.ffn_down.weight": "Q5_1"}
    assert (changed, mixed) == (plain | expected, wide | expected)
    assert plain["blk.0.ffn_norm.weight"] == wide["blk.0.ffn_norm.weight"] == "F32"
    assert "blk.0.ffn_down.weight (Q5_1)" in events[0].text


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"ffn_dwon": "Q8_0"}, r"(?s)'ffn_dwon' of the mix OWN matches no tensor.*blk\.N\.ffn_down"),
        ({"attn_norm": "Q8_0"}, "no tensor that can be quantized"),
        ({"ffn": "Q8_0", "ffn_up": "Q6_K"}, "earlier patterns took"),
        ({"ffn": "Q4_K_M"}, "Did you mean Q4_K"),
        ({"token_embd": "IQ2_XXS"}, "needs an importance matrix"),
    ],
)
def test_a_mix_that_cannot_do_what_it_says_is_refused(patterns, message):
    with pytest.raises(UsageError, match=message):
        types(MODEL, Mix("OWN", "Q4_K_M", patterns))


@pytest.mark.parametrize("quant", ["Q2_K_S", "IQ3_XXS"])
def test_low_bit_mixes_need_a_matrix_or_the_promise_of_one(quant):
    with pytest.raises(UsageError, match=r"(?s)--imatrix.*--calibration"):
        types(MODEL, Mix(quant, quant))
    assert types(MODEL, Mix(quant, quant), imatrix=True) == types(MODEL, Mix(quant, quant), imatrix=MATRIX)


def test_a_fixed_type_holds_in_every_mix():
    [up] = [tensor for tensor in MODEL.tensors if tensor.name == UP]
    model = with_tensor(MODEL, replace(up, fixed_type="F32"))
    assert [plan[UP] for plan in types(model, Mix("A", "F16"), Mix("B", "Q2_K"))] == ["F32", "F32"]


def test_a_model_that_llama_cpp_does_not_know_is_refused():
    with pytest.raises(SourceError, match="unknown model architecture"):
        types(replace(MODEL, metadata={"general.architecture": string("new")}), Mix("Q8_0", "Q8_0"))


@pytest.mark.parametrize(
    "matrix",
    [
        replace(MATRIX, entries={name: entry for name, entry in MATRIX.entries.items() if name != UP}),
        with_entry(UP, [1] * 128 + [0] * 128),
        with_entry(UP, [0] * 256, count=0),
    ],
)
def test_an_uncovered_tensor_is_raised_and_disclosed(matrix):
    mix = Mix("IQ2_XXS", "IQ2_XXS")
    [whole] = types(MODEL, mix, imatrix=MATRIX)
    assert whole[UP] == "IQ2_XXS"
    assert types(MODEL, mix, imatrix=matrix) == [whole | {UP: "Q4_K"}]
    [note] = coverage_notes(matrix, usable_importance(MODEL, matrix), [UP, "output.weight"])
    assert f"for {UP}. " in note


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (with_entry(UP, [1] * 255), f"255 values for {UP}, which needs 256"),
        (with_entry(UP, [1] * 255 + [np.nan]), f"NaN.*{UP}"),
        (with_entry(UP, [1] * 255 + [np.inf]), f"NaN.*{UP}"),
        (with_entry(UP, [1] * 255 + [-1]), f"negative.*{UP}"),
        (with_entry(UP, [1] * 256, count=np.nan), f"NaN.*{UP}"),
        (replace(MATRIX, entries={"other.weight": MATRIX.entries[UP]}), "names none"),
    ],
)
def test_a_wrong_matrix_is_refused_before_any_work(matrix, message):
    with pytest.raises(SourceError, match=message):
        types(MODEL, Mix("Q4_K_M", "Q4_K_M"), imatrix=matrix)


def test_a_type_is_given_to_some_tensors_although_others_could_not_take_it():
    [chosen] = types(MODEL, Mix("OWN", "Q4_0", {"ffn_up": "Q1_0"}))
    assert (chosen[UP], chosen["blk.1.ffn_down.weight"]) == ("Q1_0", "Q4_0")
