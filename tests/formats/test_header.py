import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufpress.core.errors import SourceError
from ggufpress.formats import header as h
from ggufpress.formats.header_changes import key_changes
from ggufpress.formats.header_reader import READ_AHEAD, parse_header, read_header

SAMPLE = h.Header(
    {
        "general.architecture": h.string("llama"),
        "a.list": h.string(["x", "é"]),
        "a.eps": h.f32(1e-5),
        "a.on": h.flag(True),
    },
    h.lay_out([h.TensorInfo("one", (3,), "F32"), h.TensorInfo("two", (2, 32), "Q8_0")]),
)
VALUES = st.one_of(
    st.integers(0, 2**32 - 1).map(h.u32),
    st.lists(st.integers(-(2**31), 2**31 - 1)).map(h.i32),
    st.floats(width=32, allow_nan=False).map(h.f32),
    st.booleans().map(h.flag),
    st.binary().map(h.blob),
    st.lists(st.text()).map(h.string),
    st.binary().map(lambda data: h.string(data.decode(errors="surrogateescape"))),
)


def parse(data):
    return parse_header(lambda offset, length: data[offset : offset + length], "x.gguf")


def test_the_gguf_package_reads_what_we_write(tmp_path):
    path = tmp_path / "x.gguf"
    path.write_bytes(h.encode_header(SAMPLE) + np.float32([1, 2, 3]).tobytes().ljust(SAMPLE.data_size, b"\0"))
    reader = gguf.GGUFReader(path)
    assert {key: reader.fields[key].contents() for key in ("a.list", "a.on")} == {
        "a.list": ["x", "é"],
        "a.on": True,
    }
    assert reader.tensors[0].data.tolist() == [1, 2, 3]
    assert (reader.tensors[1].shape.tolist(), reader.tensors[1].n_bytes) == ([32, 2], 68)


def test_we_read_what_the_gguf_package_writes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("t", np.full((2, 3), 7, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header, data = read_header(tmp_path / "x.gguf"), (tmp_path / "x.gguf").read_bytes()
    assert header.tensors == (h.TensorInfo("t", (2, 3), "F16"),)
    assert data[header.data_start :][:12] == np.full(6, 7, np.float16).tobytes()
    assert h.encode_header(header) == data[: header.data_start]


@given(st.dictionaries(st.text(), VALUES))
def test_any_header_survives_its_bytes(metadata):
    header = h.Header(metadata, SAMPLE.tensors)
    assert parse(h.encode_header(header)) == header


@given(st.integers(0, 250), st.binary(min_size=1, max_size=8), st.integers(0, 300))
def test_damage_gives_a_header_that_can_be_rewritten_or_a_source_error(place, junk, end):
    data = bytearray(h.encode_header(SAMPLE))
    data[place : place + len(junk)] = junk
    with suppress(SourceError):
        header = parse(bytes(data[:end]))
        assert parse(h.encode_header(header)).tensors == header.tensors


@pytest.mark.parametrize(
    "claim",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 0, 2**60),
        struct.pack("<QQQ", 0, 1, 2**60),
        struct.pack("<QQQ1sIIQ", 0, 1, 1, b"k", 9, 8, 2**40),
    ],
)
def test_a_huge_claim_is_refused_before_anything_is_allocated(claim):
    with pytest.raises(SourceError, match="the limit is"):
        parse(b"GGUF" + struct.pack("<I", 3) + claim + bytes(64))


def test_no_more_is_read_than_the_header_and_one_read_ahead():
    head = h.encode_header(h.Header({"tokens": h.string(f"token {n}" for n in range(200_000))}))
    data, asked = head + bytes(5 * READ_AHEAD), []
    parse_header(lambda offset, length: asked.append(length) or data[offset : offset + length], "x")
    assert len(head) <= sum(asked) <= len(head) + READ_AHEAD


def test_changes_show_where_values_part():
    old = {"types": h.i32([1, 1, 1]), "template": h.string("x" * 500 + "old"), "same": h.u32(1)}
    new = {
        "types": h.i32([1, 3, 1]),
        "template": h.string("x" * 500 + "new"),
        "same": h.u32(1),
        "on": h.flag(True),
    }
    assert [(c.key, c.old, c.new) for c in key_changes(old, new)] == [
        ("types", "3 items, [1] = 1", "3 items, [1] = 3"),
        ("template", "…" + "x" * 20 + "old", "…" + "x" * 20 + "new"),
        ("on", None, "true"),
    ]
