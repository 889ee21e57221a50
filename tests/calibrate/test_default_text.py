"""The default calibration text looks like use, and sampling it takes a bounded cache."""

import re

import pytest

from ggufpress.calibrate.default_text import in_batches
from ggufpress.calibrate.passages import opened_answers, written_passages
from ggufpress.formats.header import string, u32
from ggufpress.formats.mapped import MappedModel
from ggufpress.measure.evaluation import builtin_texts
from support.gate import opened_subject
from support.parts import hub_folder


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
    [(8, 8, 48, 32), (80, 8, 48, 25), (80, 64, 48, 3), (80, 8, 768, 6), (800, 64, 48, 1)],
)
def test_a_deeper_model_samples_fewer_texts_at_once(layers, kv_heads, prompt_tokens, side_by_side):
    prompts = [[number] * prompt_tokens for number in range(100)]
    batches = in_batches(llama_with(layers, kv_heads), prompts, 128)
    assert max(map(len, batches)) == side_by_side
    assert [prompt for batch in batches for prompt in batch] == prompts


def test_the_written_chats_are_in_the_models_template_and_no_passage_is_a_scored_text(tmp_path):
    with opened_subject(hub_folder("HuggingFaceTB/SmolLM3-3B", weights=False), tmp_path) as subject:
        passages = written_passages(subject.source.tokenizer)
        questions = opened_answers(subject.source.tokenizer)
        scored = builtin_texts("causal", subject.source.tokenizer)
    text = "".join(passages)
    assert "<|im_start|>assistant" in text and "find_orders" in text
    assert len(questions) == 2 and all(
        "/think" in each and each.endswith("assistant\n") for each in questions
    )
    for part in (passages[:8], passages[-8:]):
        assert 0 < sum("<|im_start|>" in passage for passage in part) < 4
    words = " ".join(text.split())
    for each in scored.values():
        theirs = re.sub(r"<\|im_start\|>system.*?<\|im_start\|>", "", each, flags=re.DOTALL).split()
        runs = [" ".join(theirs[at : at + 8]) for at in range(len(theirs) - 8)]
        assert [run for run in runs if run in words] == []
