"""Quantized sources decode to exactly what other decoders give, and every other packing is refused."""

import gguf
import numpy as np
import pytest
import torch

from ggufpress.convert.checkpoint.packing import read_packing
from ggufpress.convert.checkpoint.select import weight_files
from ggufpress.convert.checkpoint.weights import Weights, plain_name
from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.core.documents import read_json
from ggufpress.core.errors import SourceError
from ggufpress.core.source import FolderFiles
from support.packed_models import compressed_tensors_config, pack_fp8, pack_int4, pack_mxfp4, tiny_kimi_k25
from support.proofs import mapped, prove
from support.tiny_models import edit_config, edit_weights, tiny_checkpoint, write_json

FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
PACKERS = {
    "FP8 in blocks": ("deepseek_v3", lambda folder: pack_fp8(folder, "block")),
    "FP8 by channel": ("qwen3", lambda folder: pack_fp8(folder, "channel")),
    "FP8 by tensor": ("llama", lambda folder: pack_fp8(folder, "tensor")),
    "FP8 as E5M2": ("llama", lambda folder: pack_fp8(folder, "tensor", dtype="float8_e5m2")),
    "FP8 of fbgemm": ("llama", lambda folder: pack_fp8(folder, "channel", settings=FBGEMM)),
    "int4": ("qwen3_moe", pack_int4),
    "MXFP4": ("gpt_oss", pack_mxfp4),
}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize("case", PACKERS)
def test_decodes_exactly_in_any_chunks_and_passes_the_proof(case, tmp_path):
    family, pack = PACKERS[case]
    folder = tiny_checkpoint(tmp_path / "source", family)
    meanings, files = pack(folder), FolderFiles(folder)
    weights = Weights(files, weight_files(files), read_packing(files, read_json(files, "config.json")))
    assert meanings
    for name, meaning in meanings.items():
        tensor = weights.take(plain_name(name))
        expected = (meaning.mT if case == "MXFP4" else meaning).flatten(0, -2).numpy()
        chunks = [tensor.read(start, min(start + 27, len(expected))) for start in range(0, len(expected), 27)]
        np.testing.assert_array_equal(np.concatenate(chunks), expected)
    model = mapped(folder)
    assert model.packing == case.split()[0]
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
    assert (model.architecture, model.packing) == ("deepseek2", "int4")
    assert any("vision" in note and "2 tensors" in note for note in model.notes)
    check = prove(folder, tmp_path, model)
    assert (check.status, check.figures["kl"] < 1e-9) == ("passed", True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "(?s)bitsandbytes.*Merge.*16-bit base"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "(?s)GPTQ.*16-bit"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "hqq"}, "hqq"),
        ("int4", "does not name"),
        (compressed_tensors_config("nvfp4-pack-quantized", type="float", num_bits=4), "nvfp4"),
        (compressed_tensors_config("int-quantized", type="int", num_bits=8), "int8"),
        (compressed_tensors_config("pack-quantized", **INT4, symmetric=False), "zero points"),
        (compressed_tensors_config("pack-quantized", **INT4, actorder="group"), "reordered"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "block size"),
    ],
)
def test_other_packings_are_refused_from_the_config(settings, message, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "llama", "quantization_config": settings})
    for judge in (mapped, lambda folder: weight_files(FolderFiles(folder))):
        with pytest.raises(SourceError, match=message):
            judge(tmp_path)


def test_packings_that_are_declared_elsewhere(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "llama", "quantization": {"bits": 4}})
    with pytest.raises(SourceError, match="MLX"):
        mapped(tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    write_json(tmp_path / "quantize_config.json", {"bits": 4})
    with pytest.raises(SourceError, match=r"quantize_config\.json.*GPTQ"):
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
