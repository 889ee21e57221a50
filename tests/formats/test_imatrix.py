"""Importance matrix files, whole and damaged."""

import struct

import numpy as np
import pytest

from ggufpress.core.errors import SourceError, UsageError
from ggufpress.formats.header import Header, encode_header
from ggufpress.formats.imatrix import (
    Activations,
    ImportanceMatrix,
    imatrix_metadata,
    read_imatrix,
    write_imatrix,
)

LEGACY = struct.pack("<ii1sii2f", 1, 1, b"w", 4, 2, 8, 2)


def test_a_matrix_survives_writing_and_an_unused_expert_counts_all_columns_alike(tmp_path):
    entry = Activations(np.array([[2, 4, 6], [0, 0, 0]], np.float32), np.array([2, 0], np.float32))
    write_imatrix(tmp_path / "m.gguf", ImportanceMatrix({"w": entry}, "text.txt", 5, 64))
    matrix = read_imatrix(tmp_path / "m.gguf")
    assert matrix.entries["w"].importance().tolist() == [[1, 2, 3], [1, 1, 1]]
    assert {
        key.rpartition(".")[2]: value.data for key, value in imatrix_metadata(matrix, "m.gguf").items()
    } == {
        "file": "m.gguf",
        "dataset": "text.txt",
        "entries_count": 1,
        "chunks_count": 5,
    }

    (tmp_path / "m.gguf").write_bytes((tmp_path / "m.gguf").read_bytes()[:-30])
    with pytest.raises(SourceError, match=r"ends inside w\.counts"):
        read_imatrix(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("path", "name"), [(b"", ""), (b"/home/me/a.txt", "a.txt"), (rb"C:\me\a.txt", "a.txt")]
)
def test_the_older_format_is_read_without_its_authors_folders(tmp_path, path, name):
    (tmp_path / "m.dat").write_bytes(LEGACY + (path and struct.pack("<ii", 9, len(path)) + path))
    matrix = read_imatrix(tmp_path / "m.dat")
    assert matrix.entries["w"].importance().tolist() == [[2, 0.5]]
    assert matrix.dataset == name


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (LEGACY[:-1], "cut short"),
        (b"A calibration text, given by mistake.", "neither of llama.cpp's formats"),
        (struct.pack("<ii", 1, -5), "cut short"),
        (bytes(64), "no entries"),
        (encode_header(Header({})), "no tensor whose name ends with"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(SourceError, match=message):
        read_imatrix(tmp_path / "m")


def test_a_missing_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="not a file"):
        read_imatrix(tmp_path / "none")
