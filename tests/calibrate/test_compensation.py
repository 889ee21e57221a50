"""The pass that rounds a model while it reads its text, held to plain runs of the same model."""

from dataclasses import replace

import numpy as np
import pytest

from ggufpress.calibrate.compensation import Compensation
from ggufpress.calibrate.importance import CalibrationInputs, compute_imatrix, loaded_model
from ggufpress.convert.quantize.rounding import Rounder, compensated_tensors
from ggufpress.formats.header import Header, lay_out
from ggufpress.formats.moments import Drift, Moments
from ggufpress.formats.output import Output
from ggufpress.measure.evaluation import make_evaluation
from ggufpress.measure.figures import compare_answers, keep_answers
from ggufpress.measure.scratch_model import tensors_in, write_scratch_model
from ggufpress.measure.texts import builtin_prose, builtin_text
from ggufpress.recipes.quant_tables import ImatrixTable
from ggufpress.runtime import ggml, importance, moments
from ggufpress.validate.quants.compensation import at_unit_length
from support.proofs import mapped
from support.synthetic import VOCAB, encode, overwrite, random_llama, values_of
from support.tiny_models import FULL, SLIDING, tiny_checkpoint

TEXT = builtin_text("essays.txt")
PLENTY = 1 << 34


def inputs_for(model, folder, chunks=8, chunk_tokens=128, threads=2):
    table = ImatrixTable(chunks=chunks, chunk_tokens=chunk_tokens)
    return CalibrationInputs(model, VOCAB, TEXT, table, folder, threads)


def compensation_for(model, folder, **settings):
    (folder / "rounded").mkdir(parents=True)
    return Compensation(inputs_for(model, folder, **settings), folder / "rounded", "ggml", PLENTY)


def in_q5_0(model):
    return compensated_tensors(model, None, tensors_in(model, "Q5_0"))


def divergence(model, folder, rounded, imatrix):
    """Of the model in Q5_0 with these tensors, on other text."""
    texts = {"": builtin_prose().replace(" ", "▁")}  # As libllama spells a space in this vocabulary.
    evaluation = make_evaluation(model.kind, Header(model.metadata), texts, encode, 512)
    files = {info.name: path for info, path in rounded.items()}
    write_scratch_model(model, VOCAB, "F32", folder / "float.gguf", 1)
    write_scratch_model(model, VOCAB, "Q5_0", folder / "quant.gguf", 1, imatrix=imatrix, rounded=files)
    baseline = keep_answers(evaluation, evaluation.answers([folder / "float.gguf"], 1), folder)
    return compare_answers(baseline, evaluation.answers([folder / "quant.gguf"], 1))["kl"]


# Late layers that read an early one's cache, recurrent states, a matrix for each head, and two graphs.
FAMILIES = {
    "gemma4_text": {"num_hidden_layers": 8, "layer_types": [SLIDING, FULL] * 4, "num_kv_shared_layers": 6},
    "nemotron_h": {},
    "qwen3_5_text": {},
    "deepseek_v3": {},
    "t5": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pass_sees_what_a_plain_run_sees_and_each_rounding_beats_the_last(family, tmp_path):
    model = mapped(tiny_checkpoint(tmp_path / "source", family, vocab_size=260, **FAMILIES[family]))
    compensation = compensation_for(model, tmp_path, chunks=16)
    ours, plain = compensation.round_with_matrix(in_q5_0(model)), compute_imatrix(compensation.inputs)
    assert ours.entries.keys() == plain.entries.keys()
    for name, entry in plain.entries.items():
        np.testing.assert_allclose(ours.entries[name].sums, entry.sums, rtol=0.01, atol=1e-5, err_msg=name)

    wanted = compensated_tensors(model, plain, tensors_in(model, "Q5_0"))
    nearest, compensated, best = (
        divergence(model, tmp_path, rounded, plain)
        for rounded in ({}, compensation.round(wanted), compensation.round_best(wanted))
    )
    assert max(best, compensated) < nearest
    # With random weights, Q5_0 takes this one to a KL of 1.5, where no correction reaches the float model.
    assert best < compensated or family == "qwen3_5_text"


def test_the_moments_are_those_of_the_inputs_and_a_rare_expert_gets_its_layers(tmp_path):
    model = random_llama(width=64, hidden=512, experts=4, dtype=np.float32)
    up, output = "blk.1.ffn_up_exps.weight", "blk.1.attn_output.weight"
    write_scratch_model(model, VOCAB, "F32", tmp_path / "model.gguf", 1)
    with loaded_model(inputs_for(model, tmp_path, chunks=2), "F32", gpu="nothing") as (child, chunks):
        seen, held_out = (
            child.call(importance.inputs_of, tmp_path / "model.gguf", [up, output], ids, 1)
            for ids in chunks.tolist()
        )
        stops = child.call(moments.start, chunks.tolist(), [up, output], 2, None)
        assert [(stop.name, bool(stop.residual)) for stop in stops] == [(output, True), (up, False)]
        child.call(moments.advance)
        dense = child.call(moments.moments, 0)
        child.call(moments.advance)
        experts = [child.call(moments.moments, expert) for expert in range(4)]

    def at_unit_length(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    rows = at_unit_length(seen[output, 0])
    first = (moments.FIRST_TOKEN_WEIGHT - 1) * np.outer(rows[0], rows[0])
    np.testing.assert_allclose(dense.products, rows.T @ rows + first, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(dense.held_out[1:], at_unit_length(held_out[output, 0][1:]), atol=1e-4)
    assert not dense.held_out[0].any()
    routed = [at_unit_length(seen.get((up, expert), np.zeros((0, 64)))) for expert in range(4)]
    of_layer = sum(rows.T @ rows for rows in routed) / 2  # Each token goes to two experts.
    for rows, found in zip(routed, experts, strict=True):
        np.testing.assert_allclose(found.products, rows.T @ rows + of_layer * 64 / 128, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("family", ["llama", "granite", "olmo2", "gemma3_text"])
def test_the_drift_is_what_would_put_the_stream_right_after_rounded_embeddings(family, tmp_path):
    """Held to plain runs, in which the inputs of the next matrix show the stream."""
    source = tiny_checkpoint(tmp_path / "source", family, vocab_size=260, tie_word_embeddings=False)
    model = mapped(source)
    output, up = "blk.0.attn_output.weight", "blk.0.ffn_up.weight"
    exact = tensors_in(model, "F32")
    rounded = lay_out(replace(t, type="Q4_0") if t.name == "token_embd.weight" else t for t in exact)
    [weight] = (values_of(tensor) for tensor in model.tensors if tensor.name == output)
    with loaded_model(inputs_for(model, tmp_path, chunks=2), "F32", gpu="nothing") as (child, chunks):
        child.call(moments.start, chunks.tolist(), [output, up], 2, moments.Twins("Q4_0"))
        child.call(moments.advance)
        found = child.call(moments.moments, 0)

        def inputs_of_up(tensors, change):
            write_scratch_model(model, VOCAB, tensors, tmp_path / "plain.gguf", 1)
            overwrite(Output("", (tmp_path / "plain.gguf",)), output, (weight + change).tobytes())
            return child.call(importance.inputs_of, tmp_path / "plain.gguf", [up], chunks[1].tolist(), 1)[
                up, 0
            ]

        change = np.linalg.lstsq(found.held_out, found.drift.held_out, rcond=1e-3)[0].T
        wanted = inputs_of_up(exact, 0)[1:]
        before, after = (np.square(inputs_of_up(rounded, c)[1:] - wanted).sum() for c in (0, change))
    assert 0 < after < 0.3 * before


def test_ggmls_rounding_stays_where_ours_loses_on_held_out_text():
    random = np.random.default_rng(0)
    rows = random.normal(size=(64, 256)).astype(np.float32)
    mixing = random.normal(size=(16, 256))
    seen, alike = (random.normal(size=(2, 2048, 16)) @ mixing).astype(np.float32)
    unlike = random.normal(size=(2048, 256)).astype(np.float32)
    on_alike, on_unlike, on_nothing = (
        Rounder(Moments(seen.T @ seen, len(seen), held_out), ggml.quantize, 0.95).round("Q4_0", rows, 0, None)
        for held_out in (alike, unlike, alike[:0])
    )
    theirs = ggml.quantize("Q4_0", rows)
    assert on_alike.is_compensated and not np.array_equal(on_alike.data, theirs)
    assert np.array_equal(on_unlike.data, theirs) and np.array_equal(on_nothing.data, theirs)


def test_a_correction_leaves_the_errors_cancelling_on_text_where_it_weighs_twice_as_much():
    random = np.random.default_rng(0)
    rows = random.normal(size=(64, 256)).astype(np.float32)
    spreads = np.where(np.arange(256) < 8, 8, 1)[:, None]
    mixing = spreads * np.linalg.qr(random.normal(size=(256, 256)))[0]
    seen, held_out = (random.normal(size=(2, 4096, 256)) @ mixing).astype(np.float32)
    # Earlier errors that the strong directions predict, and that are far larger than the rounding's own.
    lacking = (0.01 * mixing[:8].T @ random.normal(size=(8, 64))).astype(np.float32)
    drift = Drift((seen @ lacking).T @ seen, held_out @ lacking, is_of_results=True)

    def changes(drift):
        rounder = Rounder(Moments(seen.T @ seen, len(seen), held_out, drift), ggml.quantize, 0.95)
        return ggml.dequantize("Q4_0", rounder.round("Q4_0", rows, 0, None).data).reshape(rows.shape) - rows

    def uncancelled(changes):
        return np.square(held_out @ changes.T).sum() / (np.square(changes) @ np.square(held_out).T).sum()

    plain, corrected = changes(None), changes(drift)
    missed = [np.square(held_out @ (each.T - lacking)).sum() for each in (plain, corrected)]
    assert missed[1] < 0.9 * missed[0]
    assert uncancelled(plain) + 2 * (uncancelled(corrected) - uncancelled(plain)) < 1.02


def test_a_correction_leaves_the_errors_cancelling_on_short_inputs_too():
    random = np.random.default_rng(0)
    rows = random.normal(size=(64, 256)).astype(np.float32)
    basis = np.linalg.qr(random.normal(size=(256, 256)))[0]
    mixing = np.where(np.arange(256) < 8, 8, 1)[:, None] * basis
    seen, held_out = (random.normal(size=(2, 4096, 256)) @ mixing).astype(np.float32)
    seen, held_out = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (seen, held_out))
    # A quarter of the tokens lie along the one direction that predicts the earlier errors, and are short.
    held_out[::4] = 0.05 * basis[0]
    lacking = (0.3 * np.outer(basis[0], random.normal(size=64))).astype(np.float32)
    drift = Drift((seen @ lacking).T @ seen, held_out @ lacking, is_of_results=True)
    rounded = Rounder(Moments(seen.T @ seen, len(seen), held_out, drift), ggml.quantize, 0.95).round(
        "Q4_0", rows, 0, None
    )
    changes = ggml.dequantize("Q4_0", rounded.data).reshape(rows.shape) - rows
    [as_read_back] = at_unit_length({("weight", 0): held_out}).values()
    independent = np.square(changes) @ np.square(as_read_back).sum(axis=0)
    assert rounded.is_compensated
    assert np.mean(np.square(changes @ as_read_back.T).sum(axis=1) / independent) < 1


def test_a_text_that_the_memory_cannot_hold_gives_no_matrix_of_its_part(tmp_path):
    model = random_llama(width=64, hidden=64)
    compensation = replace(compensation_for(model, tmp_path), memory=1 << 20)
    assert compensation.round_with_matrix(in_q5_0(model)) is None
    assert len(list(compensation.folder.iterdir())) == len(in_q5_0(model))


@pytest.mark.parametrize("experts", [0, 4])
def test_a_ggml_backend_calibrates_as_numpy_does(experts, tmp_path, monkeypatch):
    """The CPU backend takes the calls that a GPU's would get."""
    model = random_llama(width=64, hidden=512, experts=experts, dtype=np.float32)
    found = []
    for use_device in (lambda _: None, lambda child: child.call(moments.use_gpu, "CPU") or pytest.fail("")):
        monkeypatch.setattr("ggufpress.calibrate.compensation._use_any_gpu", use_device)
        folder = tmp_path / str(len(found))
        compensation = compensation_for(model, folder, chunks=20)
        matrix = compensation.round_with_matrix(in_q5_0(model))
        found.append((matrix, divergence(model, folder, compensation.round_best(in_q5_0(model)), matrix)))
    (expected, expected_kl), (matrix, kl) = found
    for name, entry in expected.entries.items():
        np.testing.assert_allclose(matrix.entries[name].sums, entry.sums, rtol=0.02, err_msg=name)
    assert kl == pytest.approx(expected_kl, rel=0.2)
