"""The newest families in the packed forms that their makers publish, through whole builds."""

import re

import numpy as np
import pytest
import torch

from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.formats.header_reader import read_header
from ggufpress.reference.checkpoint import read_checkpoint, reference_child
from ggufpress.reference.model import class_and_config, load_model
from ggufpress.reference.weights import load_state
from support.packed_models import pack_fp8
from support.press import run_json, statuses
from support.proofs import files_of, in_this_process, mapped, prove
from support.synthetic import values_of
from support.tiny_models import edit_config, edit_weights, tiny_checkpoint, write_json

TABLE = "per_layer_token_embd.weight"
RANDOM = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}


def with_fp4_experts(tensors):
    """DeepSeek's form: two values to a signed byte, an exponent for every 32, and scales called `scale`."""
    for name in filter(re.compile(r".*\.experts\.\d+\.w\d\.weight").fullmatch, list(tensors)):
        height, width = tensors[name].shape
        tensors[name] = torch.randint(256, (height, width // 2), **RANDOM).view(torch.int8)
        exponents = torch.randint(121, 123, (height, width // 32), **RANDOM)
        tensors[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
    for name in filter(re.compile(r".*\.attn\.w(q_a|kv)\.weight").fullmatch, list(tensors)):
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        blocks = [-(-size // 128) for size in tensors[name].shape]
        tensors[name.replace(".weight", ".scale")] = torch.full(blocks, 1 / 64).to(torch.float8_e8m0fnu)


@pytest.mark.parametrize(
    "family", ["qwen4_text", "qwen4_moe_text", "inkling2_loop_text", "lfm3", "deepseek_v4"]
)
def test_a_calibrated_build_passes_the_gate(family, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", family, width=256)
    if family == "deepseek_v4":
        edit_weights(folder, with_fp4_experts)
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    (text := tmp_path / "text.txt").write_text("The river rose in the night, and fell by noon. " * 100)
    with in_this_process():
        report = run_json(
            "build", folder, "--quant", "Q4_K_M", "--calibration", text, "--out", tmp_path / "out"
        )
    assert [statuses(report)[name] for name in ("source_outputs", "read_back")] == ["passed"] * 2
    if family == "deepseek_v4":
        types = {info.name: info.type for info in read_header(tmp_path / "out/source-Q4_K_M.gguf").tensors}
        assert (types["blk.0.ffn_gate_tid2eid.weight"], types["blk.0.ffn_up_exps.weight"]) == ("I32", "MXFP4")


def test_inklings_packed_experts_mean_what_transformers_makes_of_them(tmp_path):
    import transformers

    folder = tiny_checkpoint(tmp_path / "source", "inkling2_loop_text")

    def pack(tensors):
        for name in [name for name in tensors if re.search(r"\.w(13|2)_weight$", name)]:
            experts, height, width = tensors[name].shape
            tensors[name] = torch.randint(256, (experts, height, width // 2), **RANDOM)
            scales = torch.randint(1, 9, (experts, height, width // 16), **RANDOM)
            tensors[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
            tensors[f"{name}_amax"] = torch.linspace(1, 2, experts)
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor([150.0])

    edit_weights(folder, pack)
    write_json(
        folder / "hf_quant_config.json",
        {"model": {"parameter_groups": [{"weight_transform": "nvfp4_nearest"}]}},
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stack = next(
        tensor for tensor in mapped(folder).tensors if tensor.name == "blk.1.ffn_gate_up_exps.weight"
    )
    wanted = expected.model.layers[1].mlp.experts.gate_up_proj.detach()
    np.testing.assert_allclose(values_of(stack).reshape(wanted.shape), wanted, rtol=2**-8)
    assert prove(folder, tmp_path).figures["kl"] < 1e-9


def test_a_table_of_ngrams_in_fp8_has_one_scale_for_its_shards(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "qwen4_exp_text")
    table = values_of(next(tensor for tensor in mapped(folder).tensors if tensor.name == TABLE))
    pack_fp8(folder, "block")

    def pack(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            tensors[re.sub(r"shard_.*", "weight_scale", name)] = torch.tensor(0.01)

    edit_weights(folder, pack)
    found = values_of(next(tensor for tensor in mapped(folder).tensors if tensor.name == TABLE))
    np.testing.assert_allclose(found, table, rtol=0.07, atol=1e-4)
    assert prove(folder, tmp_path).figures["kl"] < 1e-9


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen4_exp_text", "model.layers.1.ple.ple_embedding.ngram_embedding.weight"),
        ("inkling2_text", "model.layers.1.mlp.experts.gate_up_proj"),
    ],
)
def test_the_reference_reads_the_largest_tensors_by_rows(family, name, tmp_path):
    files = files_of(tiny_checkpoint(tmp_path, family))
    source = read_checkpoint("causal", files)
    with in_this_process(), reference_child(files):
        origin = (
            load_model(source, *class_and_config(source, {}), load_state(source)).get_parameter(name).origin
        )
        middle = len(origin.whole()) // 2
        assert torch.equal(origin.rows(middle - 1, middle + 2), origin.whole()[middle - 1 : middle + 2])


def test_the_table_of_ngrams_shrinks_with_the_mix(tmp_path):
    """Its rows are 160 wide, as published, which no K-quant fits."""
    model = mapped(tiny_checkpoint(tmp_path, "qwen4_exp_text", width=256, ple_embed_dim=640))
    plans = plan_types(
        model, [Mix(name, name) for name in ("Q8_0", "Q6_K", "Q4_K_M", "IQ4_XS", "IQ2_XS")], True
    )
    types = [next(info.type for info in plan if info.name == TABLE) for plan in plans.values()]
    assert types == ["Q8_0", "Q8_0", "Q5_0", "IQ4_NL", "Q4_0"]
