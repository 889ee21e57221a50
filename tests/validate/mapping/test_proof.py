"""`source_outputs` passes right mappings of real models, and catches every fault that is planted in one."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from ggufpress.convert.mapping.attention import paired_order
from ggufpress.formats.header import f32, u32
from ggufpress.validate.mapping import plan
from support.parts import MINILM, SMOLLM2, hub_folder
from support.proofs import mapped, prove
from support.synthetic import in_memory, values_of, with_tensor
from support.tiny_models import edit_weights, tiny_checkpoint

FLAN_T5 = "google/flan-t5-small"


def tensor(model, name):
    return next(each for each in model.tensors if each.name == name)


def with_key(model, key, value):
    return replace(model, metadata=model.metadata | {f"{model.architecture}.{key}": value})


def not_permuted(model, layer=1):
    size = model.setting("attention.key_length")
    for name in (f"blk.{layer}.attn_q.weight", f"blk.{layer}.attn_k.weight"):
        values = values_of(tensor(model, name))
        model = with_tensor(
            model, in_memory(name, values[np.argsort(paired_order(len(values) // size, size))])
        )
    return model


def swapped(model, first="blk.1.ffn_gate.weight", second="blk.1.ffn_up.weight"):
    one, other = tensor(model, first), tensor(model, second)
    return with_tensor(with_tensor(model, replace(one, name=second)), replace(other, name=first))


def without_head(model):
    return replace(model, tensors=tuple(each for each in model.tensors if each.name != "output.weight"))


FAULTS = {
    "Q and K not permuted in one layer": not_permuted,
    "a wrong RoPE base": lambda model: with_key(model, "rope.freq_base", f32(10000.0)),
    "two tensors swapped": swapped,
}


@pytest.fixture
def short_text(monkeypatch):
    """A fault that shows in 128 tokens shows in 512, at a quarter of the cost."""
    monkeypatch.setattr(plan, "TOKENS", 128)


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_smollm2(fault, tmp_path, short_text):
    folder = hub_folder(SMOLLM2)
    check = prove(folder, tmp_path, FAULTS.get(fault, replace)(mapped(folder)))
    assert check.figures["whole_model"]
    if fault:
        assert (check.status, check.effect, check.figures["kl"] > 1e-3) == ("failed", "weights", True)
    else:
        assert (check.status, check.figures["kl"] < 1e-9) == ("passed", True)


def test_a_dropped_head_in_flan_t5(tmp_path, short_text):
    folder = hub_folder(FLAN_T5)
    assert prove(folder, tmp_path, without_head(mapped(folder))).figures["kl"] > 1


def test_minilm_with_the_reference_in_its_own_process(tmp_path, short_text):
    check = prove(hub_folder(MINILM), tmp_path, own_child=True)
    assert (check.status, check.figures["cosine"] > 0.99999) == ("passed", True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "fault",
    [
        lambda model: with_key(model, "pooling_type", u32(2)),
        lambda model: swapped(model, "blk.4.attn_q.bias", "blk.4.attn_k.bias"),
    ],
)
def test_faults_in_minilm(fault, tmp_path, short_text):
    folder = hub_folder(MINILM)
    assert prove(folder, tmp_path, fault(mapped(folder))).status == "failed"


def test_a_wrong_window_shows_because_the_text_passes_it(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "gemma2", sliding_window=700)
    assert prove(folder, tmp_path).figures["tokens"] == 828
    assert (
        prove(folder, tmp_path, with_key(mapped(folder), "attention.sliding_window", u32(900))).status
        == "failed"
    )


def test_a_limit_excuses_no_fault(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "mistral", sliding_window=16)
    check = prove(folder, tmp_path, not_permuted(mapped(folder)))
    assert (check.status, check.limits) == ("failed", ())


def test_a_file_that_does_not_load_fails_with_the_reason(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source")
    check = prove(folder, tmp_path, with_key(mapped(folder), "block_count", u32(3)))
    assert (check.status, "blk.2.attn_norm.weight" in check.summary) == ("failed", True)
    assert str(tmp_path) not in check.summary


def test_without_torch_it_does_not_run(tmp_path, bare_machine):
    check = prove(hub_folder(MINILM), tmp_path)
    assert (check.status, check.needs) == ("not_run", "torch")


@pytest.mark.parametrize("window", [1200, 8192])
@pytest.mark.long
def test_the_lengths_come_from_the_source_and_far_positions_are_reached(window, tmp_path):
    folder = tiny_checkpoint(
        tmp_path / "source", "gemma2", sliding_window=window, max_position_embeddings=32768
    )
    right = prove(folder, tmp_path)
    assert (right.status, "positions up to 32,767" in right.summary) == ("passed", True)
    endless = with_key(mapped(folder), "attention.sliding_window", u32(32768))
    assert prove(folder, tmp_path, endless).status == "failed"


def with_row(model, name, row, other):
    values = values_of(tensor(model, name))
    values[row] = values[other]
    return with_tensor(model, in_memory(name, values))


def test_a_wrong_row_of_an_added_token_fails_though_no_prose_has_it(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source")
    assert prove(folder, tmp_path, with_row(mapped(folder), "token_embd.weight", 1, 2)).status == "failed"


@pytest.mark.parametrize("name", ["token_embd.weight", "output.weight"])
def test_every_row_is_held_to_the_source_even_without_torch(name, tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "source")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert prove(folder, tmp_path, name="source_rows").status == "passed"
    check = prove(folder, tmp_path, with_row(mapped(folder), name, 200, 201), name="source_rows")
    assert (check.status, f"Row 200 of {name}" in check.summary) == ("failed", True)


def test_an_expert_that_the_router_never_picks_is_reached(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "gpt_oss")
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.router.bias"][5:6].fill_(-100))
    model, name = mapped(folder), "blk.1.ffn_down_exps.weight"
    assert prove(folder, tmp_path, model).status != "failed"
    assert prove(folder, tmp_path, with_row(model, name, 5, 4)).status == "failed"
