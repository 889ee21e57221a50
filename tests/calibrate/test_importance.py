"""Computed importance matrices against llama-imatrix's, and both file formats against llama-quantize."""

import subprocess

import numpy as np
import pytest

from ggufpress.calibrate.importance import CalibrationInputs, compute_imatrix
from ggufpress.core.errors import UsageError
from ggufpress.formats.imatrix import read_imatrix, write_imatrix
from ggufpress.recipes.quant_tables import ImatrixTable
from support.parts import program
from support.synthetic import VOCAB, random_llama, stored_tensors, write_quants

MODEL = random_llama(experts=4, dtype=np.float32)
TEXT = "".join(f"<|turn|>What is {n} times {n}?<|turn|>It is {n * n}.</s>" for n in range(7))


def matrix_of(text, table, scratch):
    return compute_imatrix(CalibrationInputs(MODEL, VOCAB, text, table, scratch, threads=1))


def run(name, *arguments):
    subprocess.run(
        [program(name), *map(str, arguments)], check=True, capture_output=True, stdin=subprocess.DEVNULL
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    write_quants(MODEL, folder, ["F32"])
    (folder / "chats.txt").write_text(TEXT)
    table = ImatrixTable(calibration=folder / "chats.txt", chunk_tokens=64)
    write_imatrix(folder / "ours.gguf", matrix_of(TEXT, table, folder))
    for kind in ("gguf", "dat"):
        options = ["-c", 64, "-b", 64, "-t", 1, "--parse-special", "--no-ppl", "--output-format", kind]
        inputs = ["-m", folder / "model-F32.gguf", "-f", folder / "chats.txt"]
        run("llama-imatrix", *inputs, "-o", folder / f"theirs.{kind}", *options)
    return folder


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_a_computed_matrix_equals_llama_imatrixs(folder, kind):
    ours, theirs = read_imatrix(folder / "ours.gguf"), read_imatrix(folder / f"theirs.{kind}")
    assert (ours.dataset, ours.chunk_count) == (theirs.dataset, theirs.chunk_count) == ("chats.txt", 5)
    assert ours.entries.keys() == theirs.entries.keys()
    assert ours.entries["blk.1.ffn_down_exps.weight"].counts.sum() == 5 * 64 * 2
    for name, entry in ours.entries.items():
        expected = theirs.entries[name].importance().ravel()
        np.testing.assert_allclose(entry.importance().ravel(), expected, rtol=0.02, err_msg=name)
    assert bytes(folder) not in (folder / "ours.gguf").read_bytes()


@pytest.mark.parametrize("matrix", ["ours.gguf", "theirs.gguf", "theirs.dat"])
def test_tensors_equal_llama_quantizes_from_the_same_matrix_file(folder, tmp_path, matrix):
    run(
        "llama-quantize", "--imatrix", folder / matrix, folder / "model-F32.gguf", tmp_path / "q.gguf", "Q4_0"
    )
    [ours] = write_quants(MODEL, tmp_path, ["Q4_0"], imatrix=read_imatrix(folder / matrix))["Q4_0"].paths
    assert stored_tensors(ours) == stored_tensors(tmp_path / "q.gguf")


def test_the_table_limits_the_chunks_and_a_short_text_is_one_chunk(tmp_path):
    limited = ImatrixTable(chunk_tokens=32, chunks=2)
    matrix = matrix_of(TEXT, limited, tmp_path)
    assert matrix.entries["blk.0.attn_q.weight"].counts.tolist() == [64]
    assert matrix_of(TEXT, ImatrixTable(), tmp_path).chunk_count == 1


@pytest.mark.parametrize("text", [" \n", "Too short."])
def test_a_text_of_a_few_tokens_is_refused(tmp_path, text):
    with pytest.raises(UsageError, match="at least 32"):
        matrix_of(text, ImatrixTable(), tmp_path)
    assert not list(tmp_path.iterdir())
