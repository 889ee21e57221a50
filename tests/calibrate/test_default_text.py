"""The cache for sampling a calibration text stays bounded, however deep the model is."""

import pytest

from ggufpress.calibrate.default_text import in_batches
from ggufpress.formats.header import string, u32
from ggufpress.formats.mapped import MappedModel


def llama_with(layers, kv_heads):
    settings = {
        "block_count": layers,
        "embedding_length": 8192,
        "attention.head_count": 64,
        "attention.head_count_kv": kv_heads,
    }
    metadata = {f"llama.{key}": u32(value) for key, value in settings.items()}
    return MappedModel("causal", {"general.architecture": string("llama"), **metadata}, (), 0, ())


@pytest.mark.parametrize(
    ("layers", "kv_heads", "prompt_tokens", "side_by_side"),
    [(8, 8, 48, 64), (80, 8, 48, 25), (80, 64, 48, 3), (80, 8, 768, 6), (800, 64, 48, 1)],
)
def test_a_deeper_model_samples_fewer_texts_at_once(layers, kv_heads, prompt_tokens, side_by_side):
    prompts = [[number] * prompt_tokens for number in range(100)]
    batches = in_batches(llama_with(layers, kv_heads), prompts, 128)
    assert max(map(len, batches)) == side_by_side
    assert [prompt for batch in batches for prompt in batch] == prompts
