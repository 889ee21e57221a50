"""Our own parsers of untrusted files, each with valid files to start a fuzzer from."""

import io
import struct
from contextlib import suppress

import numpy as np
import safetensors.numpy

from ggufpress.convert.checkpoint.pickle_header import locate_tensors
from ggufpress.convert.checkpoint.safetensors_header import read_safetensors_header
from ggufpress.core.errors import SourceError
from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import Header, TensorInfo, encode_header, f32, flag, lay_out, string, u32
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import Activations, ImportanceMatrix, read_imatrix, write_imatrix


def _gguf(_):
    keys = {"general.alignment": u32(32), "a": string(["b", "c"]), "d": f32([1, 2]), "e": flag(True)}
    return [
        encode_header(Header(keys, lay_out([TensorInfo("t", (2, 32), "Q8_0"), TensorInfo("u", (3,), "F32")])))
    ]


def _safetensors(_):
    return [safetensors.numpy.save({"a": np.ones((2, 3), np.float16), "b": np.ones(2, np.int8)}, {"c": "d"})]


def _pickle(_):
    import torch

    saves = [io.BytesIO(), io.BytesIO()]
    for zipped, file in enumerate(saves):
        torch.save({"a": torch.ones(2, 3).T}, file, _use_new_zipfile_serialization=bool(zipped))
    return [file.getvalue() for file in saves]


def _imatrix(path):
    write_imatrix(
        path, ImportanceMatrix({"a": Activations(np.ones((2, 4), "f"), np.ones(2, "f"))}, "t", 1, 2)
    )
    return [path.read_bytes(), struct.pack("<ii1sii2fii1s", 1, 1, b"a", 1, 2, 1, 1, 1, 1, b"t")]


PARSERS = {
    "gguf": (_gguf, lambda path: read_header(path).data_size),
    "safetensors": (_safetensors, lambda path: read_safetensors_header(FolderFiles(path.parent), path.name)),
    "pickle": (_pickle, lambda path: locate_tensors(str(path), path.name)),
    "imatrix": (_imatrix, lambda path: [each.importance() for each in read_imatrix(path).entries.values()]),
}


def parses(name, data, path):
    """A refusal must be a `SourceError`. Anything else escapes."""
    path.write_bytes(data)
    with suppress(SourceError):
        PARSERS[name][1](path)
        return True
    return False
