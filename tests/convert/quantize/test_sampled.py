"""Each build's own comparison of our kernels with ggml."""

import numpy as np
import pytest

from ggufpress.convert.quantize import sampled
from ggufpress.convert.quantize.kernels import catalogue
from ggufpress.convert.quantize.sampled import SampledKernels
from ggufpress.core.errors import AccessError
from ggufpress.core.events import listening
from ggufpress.runtime import ggml

ROWS = np.random.default_rng(0).normal(size=(20, 1024)).astype(np.float32)
IMPORTANCE = np.random.default_rng(1).random(1024, np.float32)


def plant(monkeypatch, *, factor, fused):
    """Our kernel sees weights that are off by `factor`."""
    monkeypatch.setattr(catalogue, "quantize", lambda kind, rows, _: ggml.quantize(kind, rows * factor))
    monkeypatch.setattr(ggml, "fuses_multiply_add", lambda: fused)


@pytest.mark.skipif(ggml.fuses_multiply_add(), reason="this ggml's bytes differ from other builds'")
def test_equal_samples_need_no_word_and_other_types_go_to_ggml():
    kernels, events = SampledKernels(), []
    for tensor_type in ("Q4_K", "Q5_0", "TQ2_0", "F16"):
        assert np.array_equal(
            kernels(tensor_type, ROWS, IMPORTANCE), ggml.quantize(tensor_type, ROWS, IMPORTANCE)
        )
    with listening(events.append):
        assert kernels.finish() == ()
    assert events == []


def test_other_bytes_stop_the_build(monkeypatch):
    plant(monkeypatch, factor=1.001, fused=False)
    with pytest.raises(AccessError, match=r"(?s)Q4_K.*--kernels ggml"):
        SampledKernels()("Q4_K", ROWS, None)


def test_beside_a_ggml_that_fuses_the_error_is_compared_and_disclosed(monkeypatch):
    plant(monkeypatch, factor=1.001, fused=True)
    kernels = SampledKernels()
    kernels("Q4_K", ROWS, None)
    [note] = kernels.finish()
    assert "fused multiply-add" in note and "Q4_K" in note

    plant(monkeypatch, factor=1.2, fused=True)
    kernels("Q4_K", ROWS, None)
    with pytest.raises(AccessError, match="loses more"):
        kernels.finish()


@pytest.mark.skipif(ggml.fuses_multiply_add(), reason="this ggml's bytes differ from other builds'")
def test_a_type_whose_tables_are_slow_is_held_to_what_ggml_once_gave(monkeypatch, tmp_path):
    monkeypatch.setattr(sampled, "kernel_root", lambda: tmp_path)
    SampledKernels()("IQ2_XXS", ROWS, IMPORTANCE)
    with monkeypatch.context() as without_ggml:
        without_ggml.setattr(ggml, "quantize", None)
        SampledKernels()("IQ2_XXS", ROWS, IMPORTANCE)

    right = catalogue.quantize
    monkeypatch.setattr(catalogue, "quantize", lambda kind, rows, weights: right(kind, rows * 1.01, weights))
    with pytest.raises(AccessError, match="IQ2_XXS"):
        SampledKernels()("IQ2_XXS", ROWS, IMPORTANCE)

    # In a large model the weights themselves are sampled too.
    monkeypatch.setattr(SampledKernels, "_probe", lambda *_: None)
    monkeypatch.setattr(sampled, "SAMPLED_FROM_WEIGHTS", ROWS.size)
    kernels = SampledKernels()
    kernels("IQ2_XXS", ROWS, IMPORTANCE)
    with pytest.raises(AccessError, match="IQ2_XXS"):
        kernels("IQ2_XXS", ROWS, IMPORTANCE)
