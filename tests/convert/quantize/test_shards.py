"""Splits: their sizes, and that llama.cpp takes them."""

import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufpress.convert.quantize.plan import Mix
from ggufpress.convert.quantize.shards import plan_files
from ggufpress.core.errors import UsageError
from ggufpress.formats.header import TensorInfo, encode_header, string
from ggufpress.runtime.model import open_model
from support.parts import program
from support.synthetic import encode, random_llama, stored_tensors, write_quants

MIX = Mix("OWN", "Q8_0")


def size(header):
    return len(encode_header(header)) + header.data_size


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(800, 4000), st.booleans())
def test_no_shard_exceeds_the_size_and_every_tensor_is_in_one(widths, limit, bare):
    tensors = [TensorInfo(f"tensor.{index}", (width,), "F32") for index, width in enumerate(widths)]
    files = plan_files(
        "m", MIX, {"note": string("x" * 500)}, tensors, split_size=limit, bare_first_shard=bare
    )
    first, *others = files.values()
    assert max(map(size, files.values())) <= limit
    assert [t.name for header in files.values() for t in header.tensors] == [t.name for t in tensors]
    assert first.get("general.file_type") == 7 and not (bare and first.tensors)
    assert all(header.tensors and "note" not in header.metadata for header in others)


def test_a_file_that_fits_exactly_is_not_split():
    tensors = [TensorInfo(name, (100,), "F32") for name in "ab"]
    [whole] = plan_files("m", MIX, {}, tensors, split_size=None).values()
    assert list(plan_files("m", MIX, {}, tensors, split_size=size(whole))) == ["m-OWN.gguf"]
    names = list(plan_files("m", MIX, {}, tensors, split_size=size(whole) - 1))
    assert names == ["m-OWN-00001-of-00002.gguf", "m-OWN-00002-of-00002.gguf"]


@pytest.mark.parametrize(("gigabytes", "files"), [(199, 1), (201, 2)])
def test_by_default_only_files_past_200_gb_are_split(gigabytes, files):
    tensors = [TensorInfo(str(index), (250_000_000,), "F32") for index in range(gigabytes)]
    assert len(plan_files("m", MIX, {}, tensors, split_size=None)) == files


def test_what_cannot_fit_is_named_with_the_size_that_would_do():
    tensors = [TensorInfo("small", (10,), "F32"), TensorInfo("token_embd.weight", (1_000_000,), "F32")]
    with pytest.raises(UsageError, match=r"(?s)token_embd\.weight alone.*5M or more"):
        plan_files("m", MIX, {}, tensors, split_size=4_000_000)
    with pytest.raises(UsageError, match="the metadata alone"):
        plan_files("m", MIX, {"note": string("x" * 5000)}, tensors[:1], split_size=1000)


@pytest.mark.parametrize("bare", [False, True])
def test_shards_load_from_the_first_and_merge_to_the_same_tensors(tmp_path, bare):
    model = random_llama()
    [whole] = write_quants(model, tmp_path, ["Q8_0"])["Q8_0"].paths
    shards = write_quants(model, tmp_path, ["Q8_0"], split_size=200_000, bare_first_shard=bare)["Q8_0"].paths
    assert len(shards) > 3 and max(path.stat().st_size for path in shards) <= 200_000
    logits = []
    for path in (whole, shards[0]):
        with open_model(path, threads=1, exact=False, context=16) as loaded:
            logits.append(next(loaded.logit_batches(encode("text"))))
    assert np.array_equal(*logits)
    merged = tmp_path / "merged.gguf"
    subprocess.run(
        [program("llama-gguf-split"), "--merge", shards[0], merged], check=True, capture_output=True
    )
    assert stored_tensors(merged) == stored_tensors(whole)
