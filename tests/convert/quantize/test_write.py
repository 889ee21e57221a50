"""Written files against llama.cpp's own quantizer."""

import hashlib
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, quants

from ggufpress.convert.quantize import write
from ggufpress.convert.quantize.plan import Mix
from ggufpress.core.errors import AccessError, SourceError
from ggufpress.core.events import listening
from ggufpress.formats import mapped
from ggufpress.formats.header import Header, TensorInfo, lay_out
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.quants import FILE_TYPES
from ggufpress.runtime import ggml
from support.synthetic import (
    in_memory,
    llama_quantize,
    random_imatrix,
    random_llama,
    stored_tensors,
    values_of,
    with_tensor,
    write_quants,
)

NEED_IMATRIX = ["Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
STATIC = [quant for quant in FILE_TYPES if quant not in NEED_IMATRIX]


def assert_equal_to_llama_quantize(model, folder, names, imatrix=None):
    outputs = write_quants(model, folder, dict.fromkeys(["BF16", *names]), imatrix=imatrix)
    for quant in names:
        theirs = llama_quantize(outputs["BF16"].paths[0], folder / "theirs.gguf", quant, imatrix)
        ours, expected = stored_tensors(*outputs[quant].paths), stored_tensors(theirs)
        assert ours.keys() == expected.keys()
        assert [name for name in ours if ours[name] != expected[name]] == [], quant
        assert read_header(outputs[quant].paths[0]).metadata == read_header(theirs).metadata


def test_every_mix_without_a_matrix_equals_llama_quantize(tmp_path):
    assert_equal_to_llama_quantize(random_llama(layers=1), tmp_path, STATIC)


def test_every_mix_with_a_matrix_equals_llama_quantize(tmp_path):
    model = random_llama(layers=1)
    assert_equal_to_llama_quantize(model, tmp_path, FILE_TYPES, random_imatrix(model))


def test_narrow_experts_in_many_chunks_equal_llama_quantize(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "CHUNK_WEIGHTS", 5000)
    model = random_llama(hidden=96, layers=1, experts=3)
    names = ["Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS", "MXFP4_MOE"]
    assert_equal_to_llama_quantize(model, tmp_path, names, random_imatrix(model))


def single_tensor(values, *types):
    model = replace(random_llama(layers=0), tensors=(in_memory("lone.weight", values),))
    return model, [Header({}, lay_out([TensorInfo("lone.weight", values.shape, kind)])) for kind in types]


def test_the_gguf_package_reads_the_file_and_the_hash_is_the_files(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float16)
    model, [header] = single_tensor(values, "Q8_0")
    events = []
    with listening(events.append):
        written = write.write_files(model, {tmp_path / "a.gguf": header}, threads=2, kernels="ggml")
    assert written.sha256 == {
        tmp_path / "a.gguf": hashlib.sha256((tmp_path / "a.gguf").read_bytes()).hexdigest()
    }
    [tensor] = GGUFReader(tmp_path / "a.gguf").tensors
    assert np.array_equal(tensor.data, quants.quantize(values.astype(np.float32), GGMLQuantizationType.Q8_0))
    assert events[0].amount == sum(event.amount for event in events if event.kind == "advance") == 102


def test_each_chunk_is_read_once_and_quantized_once_for_each_type(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "CHUNK_WEIGHTS", 512)
    model, headers = single_tensor(np.ones((4, 256), np.float32), "Q4_K", "Q4_K", "Q6_K")
    [tensor], reads, calls, quantize = model.tensors, [], [], ggml.quantize
    counted = replace(tensor, read=lambda *span: reads.append(span) or tensor.read(*span))
    monkeypatch.setattr(ggml, "quantize", lambda kind, *rest: calls.append(kind) or quantize(kind, *rest))
    files = {tmp_path / f"{index}.gguf": header for index, header in enumerate(headers)}
    write.write_files(with_tensor(model, counted), files, threads=2, kernels="ggml")
    assert sorted(reads) == [(0, 2), (2, 4)]
    assert sorted(calls) == ["Q4_K", "Q4_K", "Q6_K", "Q6_K"]


def test_reused_tensors_mix_with_fresh_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "COPY_BYTES", 1000)
    model = random_llama()
    [old] = write_quants(model, tmp_path, ["Q4_K_M"])["Q4_K_M"].paths
    new, stored = tmp_path / "new.gguf", stored_tensors(old)
    reuse = {}
    for tensor in model.tensors[::2]:
        model = with_tensor(model, replace(tensor, read=None))
        reuse[new, tensor.name] = lambda at, length, data=stored[tensor.name][1]: data[at : at + length]
    write.write_files(model, {new: read_header(old)}, threads=2, kernels="ggml", reuse=reuse)
    assert new.read_bytes() == old.read_bytes()


def test_reusing_everything_needs_neither_the_source_nor_numba(tmp_path):
    script = """
import sys
from pathlib import Path
from ggufpress.convert.quantize.write import write_files
from ggufpress.formats.header import Header, TensorInfo
from ggufpress.formats.mapped import MappedModel, MappedTensor
model = MappedModel("causal", {}, (MappedTensor("w", (1, 256), "", None),), 0, ())
path, header = Path("a.gguf"), Header({}, (TensorInfo("w", (1, 256), "Q4_K"),))
write_files(model, {path: header}, threads=1, reuse={(path, "w"): lambda offset, length: b"x" * length})
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert stored_tensors(tmp_path / "a.gguf") == {"w": ("Q4_K", b"x" * 144)}


def test_a_packed_source_is_copied_and_only_f32_decodes_it(tmp_path):
    model = random_llama(layers=1, experts=3)
    name = "blk.0.ffn_up_exps.weight"
    [values] = [values_of(tensor) for tensor in model.tensors if tensor.name == name]
    packed = quants.quantize(values.astype(np.float32).reshape(-1, 256), GGMLQuantizationType.MXFP4)
    decoded = quants.dequantize(packed, GGMLQuantizationType.MXFP4).reshape(values.shape)
    tensor = replace(in_memory(name, decoded), fixed_type="MXFP4", read_packed=lambda a, b: packed[a:b])
    mixes = ["F32", "BF16", Mix("OWN", "Q4_K_M", {"ffn_": "Q8_0"})]
    outputs = write_quants(with_tensor(model, tensor), tmp_path, mixes)
    stored = [stored_tensors(*output.paths)[name] for output in outputs.values()]
    assert stored == [("F32", decoded.tobytes()), ("MXFP4", packed.tobytes()), ("MXFP4", packed.tobytes())]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("value", "tensor_type", "message"),
    [
        (np.nan, "F32", "NaN or infinite"),
        (-np.nan, "BF16", "NaN or infinite"),
        (np.inf, "Q4_K", "NaN or infinite"),
        (-np.inf, "Q8_0", "NaN or infinite"),
        (1e5, "F16", "overflow F16"),
        (-1e5, "F16", "overflow F16"),
        (1e8, "Q8_0", "block scales of Q8_0"),
        (-1e7, "Q4_K", "block scales of Q4_K"),
        (1e30, "IQ3_S", "block scales of IQ3_S"),
    ],
)
def test_values_that_a_file_cannot_hold_are_refused_by_name(tmp_path, dtype, value, tensor_type, message):
    values = np.random.default_rng(0).normal(size=(4, 256)).astype(dtype)
    values[2, 7] = value
    model, [header] = single_tensor(values, tensor_type)
    with pytest.raises(SourceError, match=rf"lone.weight \(source.lone.weight\).*{message}"):
        write.write_files(model, {tmp_path / "a.gguf": header}, threads=2, kernels="ggml")


def test_bf16_keeps_what_overflows_f16(tmp_path):
    values = np.full((2, 32), 1e30, ml_dtypes.bfloat16)
    model, [header] = single_tensor(values, "BF16")
    write.write_files(model, {tmp_path / "a.gguf": header}, threads=1)
    assert stored_tensors(tmp_path / "a.gguf") == {"lone.weight": ("BF16", values.tobytes())}


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    model, [header] = single_tensor(np.ones((1, 32), np.float32), "F32")
    with pytest.raises(AccessError, match=r"a\.gguf cannot be written: No such file"):
        write.write_files(model, {tmp_path / "gone" / "a.gguf": header}, threads=1)
