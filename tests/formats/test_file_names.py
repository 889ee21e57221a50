import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufpress.formats.file_names import file_stem, group_shards, resolve_tag
from ggufpress.formats.quants import FILE_TYPES

PIECES = st.sampled_from(
    ["-", ".", " ", "_", "/", "x", "é", "f16", "BF16", "Q8_0", "Q4_K_M", "mtp", "imatrix", "mmproj"]
)


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("Qwen2.5-7B-Instruct", "Qwen2.5-7B-Instruct"),
        ("odd path mödèle 模型", "odd-path-mödèle-模型"),
        ("mode\u0300le", "modèle"),
        ("हिन्दी मॉडल ❤️", "हिन्दी-मॉडल"),
        ("gpt-oss-20b-BF16", "gpt-oss-20b_BF16"),
        ("model-mtp", "model-MTP"),
        ("$(rm x); --y", "rm-x-y"),
        ("..", "model"),
    ],
)
def test_stems(name, stem):
    assert file_stem(name) == stem


@given(st.lists(PIECES, max_size=6).map("".join))
def test_whatever_the_model_is_called_each_tag_gets_its_own_file(name):
    stem = file_stem(name)
    files = {quant: f"{stem}-{quant}.gguf" for quant in FILE_TYPES}
    listing = [*files.values(), f"{stem}-imatrix.gguf", f"mmproj-{stem}-F16.gguf"]
    assert {quant: resolve_tag(listing, quant.lower()) for quant in files} == files


def test_a_split_set_is_one_model_and_resolves_to_its_first_shard():
    shards = ("m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf")
    assert group_shards([*reversed(shards), "m-F16.gguf"]) == [("m-F16.gguf",), shards]
    assert resolve_tag(reversed(shards), "Q8_0") == shards[0]
