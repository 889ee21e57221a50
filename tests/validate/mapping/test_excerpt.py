"""A model that is too large for memory is proved on a part with every kind of layer."""

from dataclasses import replace

import pytest

from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import f32
from ggufpress.validate.mapping import plan
from ggufpress.validate.mapping.lengths import source_lengths
from ggufpress.validate.mapping.plan import plan_proof
from support.gate import PLENTY
from support.packed_models import pack_fp8, pack_mxfp4, tiny_kimi_k25
from support.parts import SMOLLM2, hub_folder
from support.proofs import mapped, prove
from support.synthetic import in_memory, values_of, with_tensor
from support.tiny_models import tiny_checkpoint

DEEP_GEMMA = {"num_hidden_layers": 62, "width": 32}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}


def plans(folder):
    """Every plan that some cap leads to, from the whole model down."""
    model, lengths = mapped(folder), source_lengths(FolderFiles(folder))
    found = [plan_proof(model, lengths, PLENTY)]
    while (smaller := plan_proof(model, lengths, found[-1].memory - 1)).fits:
        found.append(smaller)
    return found


@pytest.fixture(autouse=True)
def tiny_steps(monkeypatch):
    monkeypatch.setattr(plan, "VOCABULARY_STEPS", (200,))


@pytest.mark.parametrize(
    ("family", "settings", "pack", "layers", "experts"),
    [
        ("llama", {}, None, [0], 0),
        ("gpt2", {}, None, [0], 0),
        ("smollm3", {}, None, [0, 1, 2, 3], 0),
        ("gemma3_text", DEEP_GEMMA, None, [0, 5], 0),
        ("gemma4_text", GEMMA4_EXPERTS, None, [0, 2, 3, 5], 3),
        ("mixtral", {}, None, [0], 3),
        ("qwen3_5_moe_text", {"fused": True}, None, [0, 3], 3),
        ("gpt_oss", {}, pack_mxfp4, [0, 1], 3),
        ("deepseek_v3", {"first_k_dense_replace": 2}, lambda folder: pack_fp8(folder, "block"), [0, 2], 8),
        ("roberta", {}, None, [0], 0),
        ("modernbert", {}, None, [0, 1, 3], 0),
        ("t5", {}, None, [0, 1, 2], 0),
    ],
)
def test_the_smallest_part(family, settings, pack, layers, experts, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", family, **settings)
    if pack:
        pack(folder)
    check = prove(folder, tmp_path, memory=plans(folder)[-1].memory)
    assert check.status == "passed", check.summary
    assert (check.figures["layers"], check.figures["experts"]) == (layers, experts)
    assert "a part of the model" in check.summary
    assert "200 of 300 embedding rows" in check.summary


def test_a_multimodal_source_with_packed_experts(tmp_path):
    folder = tiny_kimi_k25(tmp_path / "source")
    check = prove(folder, tmp_path, memory=plans(folder)[-1].memory)
    assert (check.status, "the first 4 of 16 experts" in check.summary) == ("passed", True)


def test_the_part_is_cut_from_the_mapping_that_will_be_written(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "gemma3_text")
    model = mapped(folder)
    memory = plans(folder)[-1].memory
    values = next(values_of(tensor) for tensor in model.tensors if tensor.name == "blk.5.attn_v.weight")
    wrong_tensor = with_tensor(model, in_memory("blk.5.attn_v.weight", -values))
    wrong_key = replace(model, metadata=model.metadata | {"gemma3.rope.freq_base_swa": f32(10000.0)})
    for wrong in (wrong_tensor, wrong_key):
        assert prove(folder, tmp_path, wrong, memory).status == "failed"


def test_real_weights_under_a_cap(tmp_path):
    folder, cap = hub_folder(SMOLLM2), 1100 << 20
    assert plans(folder)[-1].memory <= cap < plans(folder)[0].memory
    check = prove(folder, tmp_path, memory=cap)
    assert (check.status, check.figures["layers"], check.figures["kl"] < 1e-9) == (
        "passed",
        [0, 1, 2, 3],
        True,
    )


def test_under_too_small_a_cap_it_does_not_run(tmp_path):
    check = prove(hub_folder(SMOLLM2), tmp_path, memory=1 << 20)
    assert (check.status, "--memory" in check.summary) == ("not_run", True)
