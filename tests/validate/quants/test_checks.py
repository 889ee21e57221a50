"""The checks of each output, on random models."""

from dataclasses import replace

import numpy as np
import pytest

from ggufpress.formats.header import Header, encode_header, u32
from ggufpress.formats.output import Output
from ggufpress.measure.evaluation import make_evaluation
from ggufpress.measure.scratch_model import estimated_size
from ggufpress.validate.checks.quality import is_trained
from ggufpress.validate.gate import run_checks
from ggufpress.validate.quants.baseline import scratch_bytes
from support.gate import subject_of, tokenizer_of
from support.synthetic import VOCAB, encode, overwrite, random_llama, write_quants

CHECK_NAMES = ("loads", "read_back", "quality")
MODEL = random_llama()
LOGITS = 4 * 4 * 256 * MODEL.embedding_rows


def gate(model, outputs, folder, memory=1 << 30, **quality):
    """The checks by name and quant."""
    given = {"recipe": {"quality": quality}, "model": model, "metadata": VOCAB, "memory": memory}
    given["quality_tokens"] = quality.get("tokens", 256)
    subject = subject_of(tokenizer_of(encode), folder / "scratch", outputs=list(outputs.values()), **given)
    checks = run_checks(subject, ["weights"])
    quants = {output.names: quant for quant, output in outputs.items()}
    assert [(c.name, quants[c.files]) for c in checks] == [(n, q) for n in CHECK_NAMES for q in outputs]
    assert not list(folder.glob("scratch/*"))
    assert str(folder) not in repr(checks)
    return {(check.name, quants[check.files]): check for check in checks}


def statuses(checks, quant):
    return tuple(checks[name, quant].status for name in CHECK_NAMES)


def test_a_random_model_in_shards_builds_and_its_figures_prove_nothing(tmp_path):
    outputs = write_quants(MODEL, tmp_path, ["Q8_0", "Q3_K_M"], split_size=200_000, bare_first_shard=True)
    checks = gate(MODEL, outputs, tmp_path)
    assert statuses(checks, "Q8_0") == statuses(checks, "Q3_K_M") == ("passed", "passed", "not_run")
    assert gate(MODEL, outputs, tmp_path, max_kl=0)["quality", "Q8_0"].status == "failed"
    large, small = (checks["quality", quant].figures for quant in outputs)
    assert 0 < 20 * large["kl"] < small["kl"]
    assert large["top1"] > small["top1"]
    assert (small["baseline"], small["tokens"], small["size"]) == ("BF16", 256, outputs["Q3_K_M"].size)
    assert is_trained([*checks.values()]) is False


def test_the_baseline_steps_down_as_memory_shrinks(tmp_path):
    outputs = write_quants(MODEL, tmp_path, ["BF16", "Q8_0", "Q4_0"])
    checks = gate(MODEL, outputs, tmp_path, memory=outputs["Q8_0"].size + LOGITS)
    assert statuses(checks, "BF16") == ("not_run", "passed", "not_run")
    assert checks["quality", "Q4_0"].figures["baseline"] == "Q8_0"
    assert "does not fit" in checks["quality", "Q4_0"].summary

    checks = gate(MODEL, outputs, tmp_path, memory=outputs["Q4_0"].size + LOGITS)
    assert statuses(checks, "Q4_0") == ("passed", "passed", "not_run")
    assert "not even Q8_0" in checks["quality", "Q4_0"].summary
    assert is_trained([*checks.values()]) is None


def test_scratch_space_covers_the_baseline_unless_it_is_an_output():
    answers = 2 * (256 + 512) * MODEL.embedding_rows
    assert scratch_bytes(MODEL, {"Q8_0": 1000}, 1 << 30, 256) == answers + sum(
        4 * np.prod(t.shape) for t in MODEL.tensors
    )
    assert scratch_bytes(MODEL, {"Q8_0": 1000}, estimated_size(MODEL, "Q8_0") + LOGITS, 256) == answers
    assert scratch_bytes(MODEL, {"Q8_0": 1000}, 1000, 256) == 0


def test_damaged_files_fail_and_never_serve_as_the_baseline(tmp_path):
    outputs = write_quants(MODEL, tmp_path, ["BF16", "Q8_0", "Q5_0", "Q4_0"])
    overwrite(outputs["BF16"], "output_norm.weight", np.float32("nan").tobytes())
    short, garbled = outputs["Q5_0"].paths[0], outputs["Q4_0"].paths[0]
    short.write_bytes(short.read_bytes()[:-100])
    garbled.write_bytes(b"no model")
    checks = gate(MODEL, outputs, tmp_path)
    assert statuses(checks, "Q8_0") == ("passed", "passed", "not_run")
    assert checks["quality", "Q8_0"].figures["kl"] < 0.001
    for quant, cause in (("BF16", "NaN"), ("Q5_0", "cut short"), ("Q4_0", "not a readable GGUF")):
        assert statuses(checks, quant) == ("failed", "failed", "not_run")
        assert cause in checks["loads", quant].summary


def test_without_a_mapped_model_only_loading_is_checked(tmp_path):
    lacking = replace(MODEL, tensors=MODEL.tensors[:-1])
    outputs = write_quants(MODEL, tmp_path, ["Q8_0"]) | write_quants(lacking, tmp_path, ["Q4_0"])
    (tmp_path / "vocab.gguf").write_bytes(encode_header(Header(VOCAB)))
    checks = gate(None, outputs | {"none": Output("none", (tmp_path / "vocab.gguf",))}, tmp_path)
    assert statuses(checks, "Q8_0") == ("passed", "not_run", "not_run")
    assert statuses(checks, "Q4_0") == ("failed", "not_run", "not_run")
    assert MODEL.tensors[-1].name in checks["loads", "Q4_0"].summary
    assert statuses(checks, "none") == ("failed", "failed", "not_run")


def test_an_embedding_model_gets_a_cosine(tmp_path):
    model = replace(MODEL, kind="embedding", metadata={**MODEL.metadata, "llama.pooling_type": u32(1)})
    figures = gate(model, write_quants(model, tmp_path, ["Q4_0"]), tmp_path)["quality", "Q4_0"].figures
    assert 0.9 < figures["cosine"] < 0.9999
    assert "kl" not in figures


def test_the_recipes_text_is_used_in_inputs_that_fit_the_context(tmp_path):
    (tmp_path / "own.txt").write_bytes(b"\xef\xbb\xbf" + b"abcd\r\n" * 200)
    outputs = write_quants(MODEL, tmp_path, ["Q8_0"])
    checks = gate(MODEL, outputs, tmp_path, text=tmp_path / "own.txt", tokens=5000)
    figures = checks["quality", "Q8_0"].figures
    assert (figures["tokens"], figures["scored_tokens"]) == (
        512,
        255,
    )  # One whole window, and its second half.


@pytest.mark.parametrize(("head", "tail"), [([], []), ([1], []), ([], [2]), ([1], [2])])
def test_every_input_has_the_tokenizers_special_tokens(head, tail):
    header = Header({**MODEL.metadata, "llama.context_length": u32(4 + len(head + tail))})
    evaluation = make_evaluation(
        "embedding", header, {"letters": "abcdef"}, lambda text: [*head, *text.encode(), *tail], 100
    )
    assert [w.ids for w in evaluation.windows] == [(*head, *b"abcd", *tail), (*head, *b"ef", *tail)]
