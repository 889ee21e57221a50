"""Projectors for audio give transformers' features on speech, with Whisper's real encoder as their tower."""

import re
from dataclasses import replace

import pytest
import transformers

from ggufpress.formats.header import string
from ggufpress.validate.speech import SAMPLES_A_SECOND, WORDS, speech
from support.hearing_models import FAMILIES, WHISPER, hearing_checkpoint
from support.press import run, run_json, statuses
from support.projectors import judged
from support.proofs import in_this_process
from support.synthetic import in_memory, values_of


def test_whisper_hears_the_words_of_the_shipped_speech():
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    inputs = processor(speech(), sampling_rate=SAMPLES_A_SECOND, return_tensors="pt")
    [heard] = processor.batch_decode(model.generate(**inputs, language="en"), skip_special_tokens=True)
    assert heard.replace(",", "").lower().split() == WORDS.replace(",", "").lower().split()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_features_agree_and_the_padding_is_measured(family, tmp_path):
    check = judged(hearing_checkpoint(tmp_path / "source", family), tmp_path)
    assert check.figures.get("cosine", 0) > 0.9999, check.summary
    [limit] = check.limits
    assert (check.status, limit.name, "mean KL" in limit.description) == (
        "limited",
        "audio_preparation",
        True,
    )


def test_a_small_fault_fails(tmp_path):
    def scaled(model):
        name = "a.blk.2.attn_v.bias"
        tensors = (in_memory(name, 0.5 * values_of(t)) if t.name == name else t for t in model.tensors)
        return replace(model, tensors=tuple(tensors))

    assert judged(hearing_checkpoint(tmp_path / "source", "qwen2_audio"), tmp_path, scaled).status == "failed"


def test_libmtmds_own_type_for_voxtral_would_fail(tmp_path):
    def as_the_converter_has_it(model):
        tensors = (replace(t, name=t.name.replace("mm.a.norm_pre", "a.post_ln")) for t in model.tensors)
        kept = tuple(tensor for tensor in tensors if not re.match(r"v\.|mm\.a\.mlp.*bias", tensor.name))
        return replace(
            model, tensors=kept, metadata=model.metadata | {"clip.projector_type": string("voxtral")}
        )

    check = judged(hearing_checkpoint(tmp_path / "source", "voxtral"), tmp_path, as_the_converter_has_it)
    assert (check.status, "output tokens" in check.summary) == ("failed", True), check.summary


def test_a_build_has_the_projector_unless_audio_is_left_out(tmp_path):
    source = hearing_checkpoint(tmp_path / "source", "qwen2_audio")
    with in_this_process():
        report = run_json("build", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    assert (statuses(report)["audio_outputs"], statuses(report)["projector_loads"]) == ("limited", "passed")
    assert "For audio" in (tmp_path / "out/README.md").read_text()
    run("convert", source, "--quant", "Q8_0", "--out", tmp_path / "deaf", "--leave-out", "audio")
    assert not list((tmp_path / "deaf").glob("mmproj*"))
