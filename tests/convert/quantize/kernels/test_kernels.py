"""The kernels' bytes against ggml's, at every width."""

import os
import platform
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors import safe_open

from ggufpress.convert.quantize.encode import LARGEST_QUANTIZED
from ggufpress.convert.quantize.kernels.catalogue import KERNELS
from ggufpress.convert.quantize.kernels.codebooks import GRIDS
from ggufpress.convert.quantize.sampled import SampledKernels
from ggufpress.runtime import ggml
from support.blocks import IMPORTANCE, SHAPES, assert_same_blocks, hard_rows
from support.parts import ROOT, SMOLLM2, hub_folder

pytestmark = pytest.mark.skipif(
    ggml.fuses_multiply_add() and not os.environ.get("CI"),
    reason="this ggml's bytes differ from other builds'",
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an x86-64 processor")

EVEN_GRIDS = [tensor_type for tensor_type in KERNELS if tensor_type not in GRIDS]
# From float32's denormals, past ggml's threshold for zero and F16's range, to where squares overflow.
EXPONENTS = [0, -2, -45, -42, -39, -38, -37, -22, -19, -15, -14, -7, -5, 2, 4, 5, 7, 12, 19, 37]


@pytest.mark.parametrize("tensor_type", KERNELS)
def test_real_weights(tensor_type):
    with safe_open(hub_folder(SMOLLM2) / "model.safetensors", "np") as file:
        rows = file.get_tensor("model.layers.11.mlp.down_proj.weight")[:101]
    assert_same_blocks(tensor_type, rows)
    assert_same_blocks(tensor_type, rows, np.random.default_rng(0).lognormal(0, 2, 1536).astype(np.float32))


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    height=st.integers(1, 19),
    kinds=st.lists(st.sampled_from(list(SHAPES)), min_size=1, max_size=3),
    exponents=st.lists(st.sampled_from(EXPONENTS), min_size=1, max_size=2),
    run=st.sampled_from([16, 32, 256]),
    dtype=st.sampled_from([np.float32, ml_dtypes.bfloat16, np.float16]),
    importance=st.sampled_from(list(IMPORTANCE)),
)
def test_hard_weights(seed, height, kinds, exponents, run, dtype, importance):
    random, largest = np.random.default_rng(seed), float(ml_dtypes.finfo(dtype).max)
    rows = hard_rows(random, (height, 512), kinds, exponents, run).clip(-largest, largest).astype(dtype)
    weights = IMPORTANCE[importance](random, 512).astype(np.float32)
    for tensor_type in EVEN_GRIDS:
        assert_same_blocks(tensor_type, rows)
        assert_same_blocks(tensor_type, rows, weights)


@settings(max_examples=100)
@given(
    rows=arrays(np.float32, (1, 256), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    importance=arrays(np.float32, 256, elements=st.floats(0, 2.0**66, width=32)),
)
def test_any_finite_floats(rows, importance):
    for tensor_type in EVEN_GRIDS:
        assert_same_blocks(tensor_type, rows)
        assert_same_blocks(tensor_type, rows, importance)


@pytest.mark.parametrize("tensor_type", GRIDS)
def test_hard_weights_on_grids(tensor_type):
    """Up to the size at which a build refuses weights. Beyond it, ggml aborts on these types."""
    for seed in range(60):
        random = np.random.default_rng(seed)
        kinds = random.choice(list(SHAPES), 1 + seed % 2)
        exponents = random.choice([0, -2, *EXPONENTS[:-3]], random.integers(1, 3))
        rows = hard_rows(random, (16, 256), kinds, exponents, random.choice([16, 32, 256]))
        rows = rows.clip(-LARGEST_QUANTIZED, LARGEST_QUANTIZED).astype(
            ml_dtypes.bfloat16 if seed % 3 else np.float32
        )
        assert_same_blocks(tensor_type, rows)
        assert_same_blocks(
            tensor_type, rows, IMPORTANCE[random.choice(list(IMPORTANCE))](random, 256).astype(np.float32)
        )


def test_iq3_s_keeps_the_weights_after_32_zeros_which_ggml_loses():
    rows = np.random.default_rng(0).normal(size=(16, 256)).astype(np.float32)
    rows[:, 32:64] = 0
    ours, theirs = (
        np.square(ggml.dequantize("IQ3_S", quantizer("IQ3_S", rows, None)) - rows.reshape(-1)).mean()
        for quantizer in (SampledKernels(), ggml.quantize)
    )
    assert ours < 0.05 < 1 < theirs


def test_block_scales_round_to_f16_as_ggmls_do():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    borders = (halves + np.append(halves[1:], np.float32(65536))) / 2
    scales = np.concatenate([halves, borders, *(np.nextafter(borders, np.float32(end)) for end in (0, 1e9))])
    assert_same_blocks("Q4_0", np.outer(scales, np.full(32, -8, np.float32)))


def compare_in_child(*kernels, **environment):
    command = [sys.executable, "-m", "support.blocks", *kernels]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@on_x86
def test_the_avx2_build():
    compare_in_child("Q4_K", "Q6_K+", "IQ4_NL", "IQ3_XXS+", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="")


def test_the_cache_lies_outside_the_package_and_goes_stale_with_any_kernel_file(tmp_path):
    package = tmp_path / "site" / "ggufpress"
    for name in ("core", "formats", "runtime", "convert"):
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {
        "PYTHONPATH": str(package.parent),
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_CACHE_DIR": "",
        "GGUFPRESS_CACHE": str(tmp_path / "cache"),
        "NUMBA_DEBUG_CACHE": "1",
    }
    (package / "__init__.py").touch()
    installed = sorted(package.rglob("*"))
    assert "data saved" in compare_in_child("Q8_0", **environment)
    again = compare_in_child("Q8_0", **environment)
    assert "data loaded" in again and "data saved" not in again
    assert len(list(tmp_path.glob("cache/kernels/**/*.nbc"))) == 2  # The driver, and the one kernel.
    # Permissions would not stop root.
    read_only = "import os\nos.access = lambda path, mode: mode != os.W_OK"
    (package.parent / "sitecustomize.py").write_text(read_only)
    again = compare_in_child("Q8_0", **environment)
    assert "data loaded" in again and "data saved" not in again
    (package.parent / "sitecustomize.py").unlink()

    with (package / "convert/quantize/kernels/arithmetic.py").open("a") as file:
        file.write("# changed\n")
    assert "data loaded" not in compare_in_child("Q8_0", **environment)

    for index in tmp_path.glob("cache/kernels/**/*.nbi"):
        index.write_bytes(index.read_bytes()[:50])
    compare_in_child("Q8_0", **environment)
    assert "data saved" not in compare_in_child("Q8_0", **environment | {"GGUFPRESS_CACHE": os.devnull})
    assert sorted(package.rglob("*")) == installed
