"""Quantized sources decode to exactly what other decoders give, and every other packing is refused."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch

from ggufpress.convert.checkpoint.select import weight_files
from ggufpress.convert.checkpoint.weights import Weights, plain_name
from ggufpress.convert.quantize.encode import encode_chunk
from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.core.errors import SourceError
from ggufpress.core.source import FolderFiles
from ggufpress.runtime import ggml
from support.packed_models import (
    INT4,
    MXFP4,
    NVFP4,
    compressed_tensors_config,
    pack_awq,
    pack_bitsandbytes,
    pack_fp8,
    pack_gptq,
    pack_int4,
    pack_mlx,
    pack_modelopt,
    pack_mxfp4,
    pack_with_compressed_tensors,
    tiny_kimi_k25,
)
from support.press import run, run_json
from support.proofs import mapped, prove
from support.synthetic import stored_tensors
from support.tiny_models import edit_config, edit_weights, tiny_checkpoint, write_json

FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
PACKERS = {
    "FP8 in blocks": ("deepseek_v3", lambda folder: pack_fp8(folder, "block")),
    "FP8 by channel": ("qwen3", lambda folder: pack_fp8(folder, "channel")),
    "FP8 by tensor": ("llama", lambda folder: pack_fp8(folder, "tensor")),
    "FP8 as E5M2": ("llama", lambda folder: pack_fp8(folder, "tensor", dtype="float8_e5m2")),
    "FP8 of fbgemm": ("llama", lambda folder: pack_fp8(folder, "channel", settings=FBGEMM)),
    "packed integers": ("qwen3_moe", pack_int4),
    "MXFP4": ("gpt_oss", pack_mxfp4),
}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
# With the GGUF type that has the same levels, and how near the packer's own decoding is to exact.
OTHERS = {
    "GPTQ": (pack_gptq, "Q4_0", 0),
    "GPTQ with act-order": (partial(pack_gptq, desc_act=True, sym=False), None, 0),
    "GPTQ v2": (partial(pack_gptq, sym=False, checkpoint_format="gptq_v2"), "Q4_1", 0),
    **{f"GPTQ of {bits} bits": (partial(pack_gptq, bits=bits, sym=False), None, 0) for bits in (2, 3, 8)},
    "AWQ": (pack_awq, "Q4_1", 0),
    "NF4": (partial(pack_bitsandbytes, **NF4), None, 1e-6),
    "NF4 doubly": (partial(pack_bitsandbytes, **NF4, bnb_4bit_use_double_quant=True), None, 1e-6),
    "NF4 for FSDP": (partial(pack_bitsandbytes, **NF4, bnb_4bit_quant_storage="bfloat16"), None, 1e-6),
    "FP4": (partial(pack_bitsandbytes, load_in_4bit=True), None, 1e-6),
    "int8": (partial(pack_bitsandbytes, load_in_8bit=True), None, 1e-6),
    "MLX": (partial(pack_mlx, bits=4), "Q4_1", 1e-6),
    "MLX mixed": (partial(pack_mlx, bits=3, down_proj=6, v_proj=5, k_proj=2, q_proj=8), None, 1e-6),
    "symmetric": (partial(pack_with_compressed_tensors, layout="pack-quantized", **INT4), "Q4_0", 0),
    "asymmetric": (
        partial(pack_with_compressed_tensors, layout="pack-quantized", **INT4, symmetric=False),
        "Q4_1",
        0,
    ),
    "8 bits": (
        partial(pack_with_compressed_tensors, layout="pack-quantized", **INT4 | {"num_bits": 8}),
        None,
        0,
    ),
    "MXFP4": (partial(pack_with_compressed_tensors, layout="mxfp4-pack-quantized", **MXFP4), "MXFP4", 0),
    "NVFP4": (partial(pack_with_compressed_tensors, layout="nvfp4-pack-quantized", **NVFP4), None, 2**-8),
    "ModelOpt": (pack_modelopt, None, 2**-8),
}


@pytest.mark.parametrize("case", OTHERS)
def test_a_packing_decodes_as_its_maker_does_and_is_repacked_where_a_type_fits(case, tmp_path):
    pack, same_as, tolerance = OTHERS[case]
    folder = tiny_checkpoint(tmp_path / "source")
    meanings, files = pack(folder), FolderFiles(folder)
    weights = Weights(files, weight_files(files))
    assert len(meanings) >= 14
    for name, meaning in meanings.items():
        tensor, rows = weights.take(plain_name(name)), len(meaning)
        chunks = [tensor.read(start, min(start + 27, rows)) for start in range(0, rows, 27)]
        np.testing.assert_allclose(np.concatenate(chunks), meaning, rtol=tolerance, atol=tolerance / 100)
    model = mapped(folder)
    assert prove(folder, tmp_path, model).figures["kl"] < 1e-9
    query = next(tensor for tensor in model.tensors if tensor.name == "blk.1.attn_q.weight")
    assert query.grid_type == same_as
    if same_as:
        data = encode_chunk(query, (0, query.rows), [same_as], None, ggml.quantize)[same_as]
        # Q4_1 keeps a group's lowest value in F16, and a scale times a zero point has more digits.
        rounding = 3e-4 if same_as == "Q4_1" and case != "MLX" else 0
        np.testing.assert_allclose(
            ggml.dequantize(same_as, data), query.read(0, query.rows).ravel(), rtol=0, atol=rounding
        )


def test_a_gptq_checkpoint_that_names_the_other_format_is_not_shifted_in_silence(tmp_path):
    pack_gptq(folder := tiny_checkpoint(tmp_path / "source"), checkpoint_format="gptq_v2")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "sym": True})
    assert "checkpoint_format" in run("convert", folder, "--out", tmp_path / "out", expect=3).stderr


def test_packed_experts_reach_a_file_that_passes_the_gate_unchanged(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source", "qwen3_moe")
    pack_gptq(folder)
    report = run_json("build", folder, "--quant", "Q4_0", "--out", tmp_path / "out")
    assert "Q4_0 has the same levels" in " ".join(report["notes"])
    experts = next(tensor for tensor in mapped(folder).tensors if tensor.name == "blk.1.ffn_up_exps.weight")
    _, data = stored_tensors(tmp_path / "out/source-Q4_0.gguf")[experts.name]
    np.testing.assert_array_equal(
        ggml.dequantize("Q4_0", np.frombuffer(data, np.uint8)), experts.read(0, experts.rows).ravel()
    )


@pytest.mark.parametrize("case", PACKERS)
def test_decodes_exactly_in_any_chunks_and_passes_the_proof(case, tmp_path):
    family, pack = PACKERS[case]
    folder = tiny_checkpoint(tmp_path / "source", family)
    meanings, files = pack(folder), FolderFiles(folder)
    weights = Weights(files, weight_files(files))
    assert meanings
    for name, meaning in meanings.items():
        tensor = weights.take(plain_name(name))
        expected = (meaning.mT if case == "MXFP4" else meaning).flatten(0, -2).numpy()
        chunks = [tensor.read(start, min(start + 27, len(expected))) for start in range(0, len(expected), 27)]
        np.testing.assert_array_equal(np.concatenate(chunks), expected)
    model = mapped(folder)
    assert len(model.packings) == 1 and case.startswith(model.packings)
    assert any("already quantized" in note for note in model.notes)
    assert prove(folder, tmp_path, model).figures["kl"] < 1e-9


def test_mxfp4_is_repacked_without_loss(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt_oss", width=256)
    meanings, model = pack_mxfp4(folder), mapped(folder)
    up = next(tensor for tensor in model.tensors if tensor.name == "blk.1.ffn_up_exps.weight")
    decoded = gguf.quants.dequantize(up.read_packed(0, up.rows), gguf.GGMLQuantizationType.MXFP4)
    expected = meanings["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT
    np.testing.assert_array_equal(decoded.reshape(up.shape), expected.numpy())
    types = {info.name: info.type for info in plan_types(model, [Mix("Q8_0", "Q8_0")])["Q8_0"]}
    assert (types[up.name], types["blk.1.ffn_up_exps.bias"]) == ("MXFP4", "F32")


def test_a_checkpoint_shaped_like_kimi_k25(tmp_path):
    folder = tiny_kimi_k25(tmp_path / "source")
    model = mapped(folder)
    assert (model.architecture, model.packings) == ("deepseek2", ("packed integers",))
    assert any("vision" in note and "2 tensors" in note for note in model.notes)
    check = prove(folder, tmp_path, model)
    assert (check.status, check.figures["kl"] < 1e-9) == ("passed", True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "(?s)marlin.*16 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "hqq"}, "hqq"),
        ("int4", "does not name"),
        (compressed_tensors_config("marlin-24", type="int", num_bits=4), "marlin-24"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "block size"),
    ],
)
def test_other_packings_are_refused_from_the_config(settings, message, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "llama", "quantization_config": settings})
    for judge in (mapped, lambda folder: weight_files(FolderFiles(folder))):
        with pytest.raises(SourceError, match=message):
            judge(tmp_path)


def test_packings_that_are_declared_elsewhere(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "llama", "quantization": {"mode": "nf4"}})
    with pytest.raises(SourceError, match=r"(?s)MLX in the mode nf4.*--dequantize"):
        mapped(tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    write_json(tmp_path / "quantize_config.json", {"bits": 7})
    with pytest.raises(SourceError, match=r"quantize_config\.json.*gptq"):
        mapped(tmp_path)


def test_fp8_is_never_cast_without_fitting_scales(tmp_path):
    folder, scales = tiny_checkpoint(tmp_path), "model.layers.1.mlp.up_proj.weight_scale_inv"
    pack_fp8(folder, "block")
    edit_weights(folder, lambda tensors: tensors | {scales: torch.ones(5, 5)})
    with pytest.raises(SourceError, match=r"up_proj\.weight_scale_inv have the shape"):
        mapped(folder)
    edit_weights(folder, lambda tensors: tensors.pop(scales))
    with pytest.raises(SourceError, match=r"layers\.1\.mlp\.up_proj\.weight_scale.*missing"):
        mapped(folder)
    edit_config(folder, remove=["quantization_config"])
    with pytest.raises(SourceError, match=r"FP8, which config\.json does not declare"):
        mapped(folder)
