"""Reading back passes every right file and names the tensor in every damaged one."""

from dataclasses import replace

import numpy as np
import pytest

from ggufpress.convert.quantize.plan import TENSOR_TYPES
from ggufpress.formats.header import string
from ggufpress.formats.output import Output
from ggufpress.runtime import ggml
from ggufpress.validate.quants.bounds import TYPICAL_ERROR, SourceRows
from support.gate import read_back
from support.press import rewritten
from support.synthetic import (
    in_memory,
    overwrite,
    own_imatrix,
    random_llama,
    values_of,
    with_tensor,
    write_quants,
)

MODEL = random_llama(layers=1)
TENSORS = {tensor.name: tensor for tensor in MODEL.tensors}
LOSSY_TYPES = [tensor_type for tensor_type in TENSOR_TYPES if tensor_type != "F32"]
SHAPE = (32, 512)


def round_trip(tensor_type, rows, importance=None):
    if importance is None and ggml.aborts_without_importance(tensor_type):
        importance = np.ones_like(rows[0])
    return ggml.dequantize(tensor_type, ggml.quantize(tensor_type, rows, importance))


def hard_weights(random):
    spiked = random.uniform(0.9, 1, SHAPE)
    spiked[:, ::32] = np.resize([16, 32, 64, 254, -8], 16)
    cases = [random.standard_t(2, SHAPE), spiked, np.zeros(SHAPE), np.full(SHAPE, 0.3)]
    cases += [random.normal(size=SHAPE) * 10.0 ** random.integers(-12, 2, (SHAPE[0], 1))]
    return [case.astype(np.float32) for case in cases]


@pytest.mark.parametrize("tensor_type", LOSSY_TYPES)
def test_each_types_bound_admits_ggmls_bytes_and_refuses_others(tensor_type):
    random = np.random.default_rng(0)
    normal = random.normal(size=SHAPE).astype(np.float32)
    right = round_trip(tensor_type, normal)
    found = SourceRows(normal).compare(tensor_type, right.copy(), with_imatrix=False)
    assert found.error / found.energy == pytest.approx(TYPICAL_ERROR[tensor_type], rel=0.15)

    for rows in (normal, *hard_weights(random)):
        importance = random.lognormal(0, 3, SHAPE[1]).astype(np.float32)
        assert (
            not SourceRows(rows).compare(tensor_type, round_trip(tensor_type, rows), with_imatrix=False).fault
        )
        assert (
            not SourceRows(rows).compare(tensor_type, round_trip(tensor_type, rows, importance), True).fault
        )

    zeroed = right.copy()
    zeroed[512:768] = 0
    for with_imatrix in (False, True):
        assert "zeros" in SourceRows(normal).compare(tensor_type, zeroed.copy(), with_imatrix).fault.text
        assert SourceRows(normal).compare(tensor_type, np.roll(right, SHAPE[1]), with_imatrix).fault.certain


def damaged_copies(right, random):
    """Each kind of fault that a verdict tells apart, in weights of `SHAPE`."""
    rows = right.reshape(SHAPE)
    yield from (rows, rows * 1.05, rows + 0.1 * rows.std(), np.roll(rows, 1, axis=0))
    for value in (0, np.nan, np.inf, 9):
        copy = rows.copy()
        copy[7, 256:] = value
        yield copy
    # Neighbours at the ends of a group and of a row, across two groups, and anywhere.
    for column in (0, 14, 15, SHAPE[1] - 2, *random.integers(SHAPE[1] - 1, size=4)):
        copy = rows.copy()
        copy[:, [column, column + 1]] = copy[:, [column + 1, column]]
        yield copy


@pytest.mark.parametrize("tensor_type", ["Q8_0", "Q6_K", "Q4_K", "Q4_0", "IQ4_XS", "Q2_K"])
def test_the_compiled_pass_gives_numpys_verdicts(tensor_type):
    random, verdicts = np.random.default_rng(0), set()
    for rows in (random.normal(size=SHAPE).astype(np.float32), *hard_weights(random)):
        for stored in damaged_copies(round_trip(tensor_type, rows), random):
            plain, compiled = (
                SourceRows(rows, compiled=each).compare(tensor_type, stored.flatten(), with_imatrix=False)
                for each in (False, True)
            )
            assert (compiled.fault, compiled.unrounded) == (plain.fault, plain.unrounded)
            assert list(compiled.worst.values()) == pytest.approx(list(plain.worst.values()), rel=1e-4)
            verdicts.add((bool(plain.fault), bool(plain.unrounded)))
    assert len(verdicts) >= 3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_factor_is_found_among_rows_that_round_to_zeros(compiled):
    for seed in range(20):
        rows = np.random.default_rng(seed).normal(size=SHAPE).astype(np.float32)
        rows[12:] *= 1e-10
        stored = 1.05 * round_trip("Q4_K", rows)
        found = SourceRows(rows, compiled=compiled).compare("Q4_K", stored, with_imatrix=False)
        assert found.fault.text == "are scaled against the source's"


@pytest.mark.parametrize(("claimed", "actual"), [("Q8_0", "Q6_K"), ("Q6_K", "Q5_K"), ("Q5_K", "Q4_K")])
def test_weights_that_passed_through_a_smaller_type_are_refused(claimed, actual):
    rows = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    assert (
        "too far"
        in SourceRows(rows).compare(claimed, round_trip(actual, rows), with_imatrix=False).fault.text
    )


def faults(source, written, folder, quant="Q4_K_M"):
    [check] = read_back(source, write_quants(written, folder, [quant])[quant])
    assert (check.status == "failed") == ("faults" in check.figures)
    return check.figures.get("faults", {})


def without(name):
    return replace(MODEL, tensors=tuple(tensor for tensor in MODEL.tensors if tensor.name != name))


def test_missing_surplus_and_misshapen_tensors_are_named(tmp_path):
    name = "blk.0.attn_k.weight"
    assert faults(MODEL, without(name), tmp_path) == {name: "it is missing"}
    assert faults(without(name), MODEL, tmp_path) == {name: "the source has no such tensor"}
    turned = with_tensor(MODEL, in_memory(name, values_of(TENSORS[name]).T.copy()))
    assert faults(MODEL, turned, tmp_path) == {name: "its shape is (256, 64), not (64, 256)"}


def test_a_head_may_be_absent_or_extra_only_if_it_is_tied(tmp_path):
    tied = with_tensor(MODEL, replace(TENSORS["token_embd.weight"], name="output.weight"))
    headless = without("output.weight")
    assert faults(tied, headless, tmp_path) == faults(headless, tied, tmp_path) == {}
    assert list(faults(headless, MODEL, tmp_path)) == ["output.weight"]
    assert list(faults(MODEL, headless, tmp_path)) == [
        "output.weight (missing, so token_embd.weight stands in)"
    ]


def test_small_damage_fails_only_the_file_that_has_it(tmp_path):
    outputs = write_quants(MODEL, tmp_path, ["Q4_K_M", "Q4_K_S", "Q4_0", "Q8_0"])
    overwrite(outputs["Q4_K_S"], "blk.0.ffn_up.weight", b"\xff" * 16, offset=144 * 9 + 40)
    overwrite(outputs["Q4_0"], "output_norm.weight", np.float32(1.5).tobytes())
    overwrite(outputs["Q8_0"], "blk.0.attn_q.weight", np.float16("inf").tobytes())
    checks = read_back(MODEL, *outputs.values())
    assert [check.figures.get("faults") for check in checks] == [
        None,
        {"blk.0.ffn_up.weight": "rows 0 to 255 hold a block that lies too far from the source for Q4_K"},
        {"output_norm.weight": "rows 0 to 0 hold other values than the source"},
        {"blk.0.attn_q.weight": "rows 0 to 255 hold NaN or infinite values"},
    ]


@pytest.mark.parametrize("with_imatrix", [False, True])
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M", "Q2_K", "IQ3_S"])
def test_two_swapped_rows_and_a_fine_tunes_base_are_refused(quant, with_imatrix, tmp_path):
    output = write_quants(MODEL, tmp_path, [quant], imatrix=with_imatrix and own_imatrix(MODEL, tmp_path))[
        quant
    ]
    assert read_back(MODEL, output)[0].status == "passed"

    name, random = "blk.0.ffn_up.weight", np.random.default_rng(0)
    weights = values_of(TENSORS[name]).astype(np.float32)
    adapter = random.normal(size=(256, 8)) @ random.normal(size=(8, 256))
    tuned = weights + 0.05 * weights.std() / adapter.std() * adapter
    [check] = read_back(with_tensor(MODEL, in_memory(name, tuned.astype(np.float32))), output)
    assert list(check.figures["faults"]) == [name]

    table = output.tensors["token_embd.weight"]
    first, second = table.read(5, 6), table.read(6, 7)
    overwrite(output, "token_embd.weight", second + first, offset=5 * len(first))
    assert "row 5" in read_back(MODEL, output)[0].figures["faults"]["token_embd.weight"]


def test_a_key_that_names_a_matrix_earns_no_margin(tmp_path):
    """These rows have passed through a smaller type, which only the margin for a matrix would allow."""
    name = "blk.0.ffn_up.weight"
    coarse = round_trip("Q6_K", values_of(TENSORS[name]).astype(np.float32)).reshape(256, 256)
    output = write_quants(with_tensor(MODEL, in_memory(name, coarse)), tmp_path, ["Q8_0"])["Q8_0"]
    output.paths[0].write_bytes(rewritten(output.paths[0], {"quantize.imatrix.file": string("any")}))
    [check] = read_back(MODEL, Output("Q8_0", output.paths))
    assert "too far" in check.figures["faults"][name]
