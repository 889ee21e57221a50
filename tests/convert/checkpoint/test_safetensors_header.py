"""Our reader of safetensors headers agrees with the safetensors library, on sound and on damaged files."""

import json

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save

from ggufpress.convert.checkpoint.safetensors_header import read_safetensors_header
from ggufpress.core.errors import SourceError

NAME = "model.safetensors"
TENSORS = st.dictionaries(
    st.text("abc.é", min_size=1, max_size=6),
    arrays.arrays(st.sampled_from(["<f4", "<f2", "<i4", "u1"]), arrays.array_shapes(min_dims=0, max_side=4)),
    max_size=4,
)
SOUND = save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16)})


class InMemory:
    def __init__(self, data):
        self.data, self.sizes = data, {NAME: len(data)}

    def read(self, name, offset, length):
        return self.data[offset : offset + length]


def ours(data):
    tensors = read_safetensors_header(InMemory(data), NAME)
    return {t.name: (t.dtype, list(t.shape), data[t.offset : t.offset + t.size]) for t in tensors}


def theirs(data):
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(data)}


@given(TENSORS)
def test_reads_what_the_library_writes(tensors):
    data = save(tensors, metadata={"format": "pt"})
    assert ours(data) == theirs(data)


@settings(max_examples=400)
@given(st.integers(0, len(SOUND) - 1), st.sampled_from(b'0123456789-.,"[]{} e\xff\0'), st.integers(0, 2))
def test_damage_is_refused_or_read_as_the_library_reads_it(place, byte, cut):
    data = (SOUND[:place] + bytes([byte]) + SOUND[place + 1 :])[: len(SOUND) - cut // 2]
    try:
        expected = theirs(data)
    except safetensors.SafetensorError:
        with pytest.raises(SourceError, match=NAME):
            ours(data)
    else:
        assert ours(data) == expected


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2**62, 2**62], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1] * 1000, "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": []},
        {"dtype": ["F32"], "shape": [1], "data_offsets": [0, 4]},
        None,
    ],
)
def test_no_number_in_a_header_is_trusted(entry):
    header = json.dumps({"tensor": entry}).encode()
    with pytest.raises(SourceError, match="tensor"):
        ours(len(header).to_bytes(8, "little") + header + bytes(4))
