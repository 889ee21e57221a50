"""Running files in libllama."""

import numpy as np
import pytest

from ggufpress.core.child import ChildFailed
from ggufpress.formats.header import Header, encode_header, string, u32
from ggufpress.measure.scratch_model import EXACT, write_scratch_model
from ggufpress.runtime.model import BATCH, open_model
from support.synthetic import VOCAB, encode, random_llama

PROMPT = encode("The river rose in the night. " * 10)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    write_scratch_model(random_llama(), VOCAB, EXACT, path, threads=1)
    return path


def test_generation_follows_the_logits_across_batches_and_ends_with_the_context(path):
    assert len(PROMPT) > BATCH
    with open_model(path, threads=1, exact=True, context=len(PROMPT) + 5) as model:
        made = model.generate(PROMPT, budget=4)
        logits = np.concatenate(list(model.logit_batches([*PROMPT, *made.ids])))
        assert len(model.generate(PROMPT, budget=100).ids) == 6
    assert (len(made.ids), made.stopped) == (4, False)
    np.testing.assert_array_equal(logits.argmax(axis=1)[len(PROMPT) - 1 : -1], made.ids)


def test_generation_stops_at_an_end_token(path, tmp_path):
    with open_model(path, threads=1, exact=True, context=512) as model:
        [first] = model.generate(PROMPT, budget=1).ids
    write_scratch_model(
        random_llama(), VOCAB | {"tokenizer.ggml.eos_token_id": u32(first)}, EXACT, tmp_path / "a.gguf", 1
    )
    with open_model(tmp_path / "a.gguf", threads=1, exact=True, context=512) as model:
        made = model.generate(PROMPT, budget=9)
    assert (made.ids, made.text, made.stopped) == ((first,), "", True)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"general.architecture": string("unheard")}, "could not load bad.gguf.*unknown model architecture"),
        (random_llama().metadata | {"llama.block_count": u32(0)}, "crashed.*GGML_ASSERT"),
    ],
)
def test_a_failure_quotes_llama_cpp_without_a_local_path(keys, reason, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(encode_header(Header(keys)))
    with pytest.raises(ChildFailed, match=reason) as failure:
        open_model(tmp_path / "bad.gguf", threads=1, exact=False, context=8).__enter__()
    assert " /" not in failure.value.cause
