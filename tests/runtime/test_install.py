"""Finding the parts of a llama.cpp in each layout, and binding it from its headers."""

import ctypes
import shutil

import pytest

from ggufpress.core.errors import OldRuntimeError, UsageError
from ggufpress.runtime.choice import using
from ggufpress.runtime.declarations import Declarations
from ggufpress.runtime.install import added_folder, find_runtime
from ggufpress.runtime.library import gpu_name
from support.parts import copy_of_the_pin


@pytest.fixture(scope="module")
def declared():
    headers = find_runtime("pin").llama_headers
    return Declarations(headers / name for name in ("ggml.h", "ggml-backend.h", "llama.h"))


@pytest.mark.parametrize(
    "name", ["llama_batch", "llama_model_params", "llama_context_params", "llama_model_quantize_params"]
)
def test_structs_are_laid_out_as_in_llama_cpp_pythons_own_bindings(declared, name):
    from llama_cpp import llama_cpp

    def offsets(struct):
        return [getattr(struct, field).offset for field, _ in struct._fields_], ctypes.sizeof(struct)

    assert offsets(declared.type(name)) == offsets(getattr(llama_cpp, name))


def test_constants_follow_from_each_other(declared):
    names = (
        "LLAMA_POOLING_TYPE_UNSPECIFIED",
        "LLAMA_TOKEN_ATTR_CONTROL",
        "LLAMA_ROPE_TYPE_NEOX",
        "GGML_OP_DUP",
    )
    assert list(map(declared.constant, names)) == [-1, 8, 2, 1]


def test_a_field_that_a_build_lacks_cannot_be_set(declared):
    with pytest.raises(
        OldRuntimeError, match=r"no llama_model_quantize_params\.wet_run, so it cannot choose"
    ):
        declared.type("llama_model_quantize_params")().wet_run = True


def prefix(folder):
    copy_of_the_pin(folder / "lib", folder / "include")
    return folder


def build_tree(folder):
    copy_of_the_pin(folder / "out" / "bin", folder / "tree" / "ggml" / "include")
    (folder / "tree" / "include").mkdir()
    (folder / "tree/ggml/include/llama.h").rename(folder / "tree/include/llama.h")
    (folder / "out" / "CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={folder / 'tree'}\n")
    return folder / "out"


def homebrew(folder):
    ggml, llama = prefix(folder / "Cellar/ggml/1.0"), prefix(folder / "Cellar/llama.cpp/9000")
    for path in llama.glob("include/ggml*"):
        path.unlink()
    (llama / "lib" / find_runtime("pin").ggml_library.name).unlink()
    (folder / "opt").mkdir()
    (folder / "opt/ggml").symlink_to(ggml)
    (folder / "opt/llama.cpp").symlink_to(llama)
    return folder / "opt/llama.cpp"


@pytest.mark.parametrize("lay_out", [prefix, build_tree, homebrew])
def test_each_layout_loads(lay_out, tmp_path):
    runtime = find_runtime(str(lay_out(tmp_path)))
    assert runtime.name.startswith("libllama sha256:")
    with using(runtime, gpu_layers=-1), pytest.raises(UsageError, match="finds no GPU"):
        gpu_name()


def test_an_unpacked_release_takes_the_headers_that_were_added_for_its_build(tmp_path):
    release, headers = tmp_path / "llama-b7001", tmp_path / "include"
    copy_of_the_pin(release, headers)
    (release / "llama-server").write_text("#!/bin/sh\necho 'version: 1.0.0 (build 7001, commit abc)' >&2\n")
    (release / "llama-server").chmod(0o755)
    with pytest.raises(UsageError, match="ggufpress runtime add b7001"):
        find_runtime(str(release))
    shutil.copytree(headers, added_folder("b7001") / "source" / "include")
    assert find_runtime(str(release)).name.startswith("llama.cpp b7001 (")


@pytest.mark.parametrize(("place", "cause"), [("nowhere", "holds no libllama"), ("b12", "runtime add b12")])
def test_a_place_without_a_runtime_is_named(place, cause):
    with pytest.raises(UsageError, match=cause):
        find_runtime(place)
