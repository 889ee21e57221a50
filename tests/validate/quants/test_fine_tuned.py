"""A base's file does not pass for its fine-tune's, at any type, and peft's own merge does."""

import pytest

from ggufpress import pipeline
from ggufpress.core.source import FolderFiles
from support.adapters import save_adapter
from support.gate import run_check, subject_of, tokenizer_of
from support.press import PLAIN, contents, run, run_json, statuses
from support.proofs import in_this_process, mapped
from support.synthetic import encode, random_imatrix, with_tensor, write_quants
from support.tiny_models import add_tokenizer, tiny_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    base = tiny_checkpoint(folder / "base", width=256, dtype="bfloat16")
    save_adapter(base, folder / "adapter", lora_alpha=2).merge_and_unload().save_pretrained(folder / "merged")
    add_tokenizer(folder / "merged")
    return folder


@pytest.mark.parametrize("quant", ["Q8_0", "Q2_K", "IQ1_S"])
def test_the_base_fails_in_all_tensors_or_in_one(quant, folder, tmp_path):
    tuned, base = mapped(folder / "adapter"), mapped(folder / "base")
    [untrained] = [tensor for tensor in base.tensors if tensor.name == "blk.1.ffn_up.weight"]
    subject = subject_of(tokenizer_of(encode), tmp_path, model=tuned, base=FolderFiles(folder / "base"))
    found = []
    for written in (tuned, base, with_tensor(tuned, untrained)):
        outputs = write_quants(written, tmp_path, [quant], imatrix=random_imatrix(tuned))
        found += run_check("fine_tuned", subject.with_outputs(list(outputs.values())))
    assert [check.status for check in found] == ["passed", "failed", "failed"]
    assert untrained.name in found[2].summary


@pytest.mark.parametrize("quant", ["F16", "Q8_0"])
def test_pefts_merge_in_bf16_passes_against_its_adapter(quant, folder, tmp_path):
    run("convert", folder / "merged", "--quant", quant, "--out", tmp_path)
    with in_this_process():
        report = pipeline.validate(tmp_path / f"merged-{quant}.gguf", folder / "adapter")
    assert [check.summary for check in report.failures] == []


def test_validate_takes_the_base_from_the_sources_card(folder, hub, tmp_path, bare_machine):
    hub.put("lab/base", contents(folder / "base"))
    hub.put("lab/tuned", contents(folder / "merged") | {"README.md": b"---\nbase_model: lab/base\n---\n"})
    run("convert", folder / "base", "--quant", "Q2_K", "--out", tmp_path / "out", PLAIN)
    report = run_json("validate", tmp_path / "out/base-Q2_K.gguf", "--source", "lab/tuned", expect=1)
    assert statuses(report)["fine_tuned"] == "failed"


def test_a_named_base_that_cannot_be_read_fails_somebody_elses_file(folder, tmp_path):
    tuned = mapped(folder / "merged")
    outputs = list(write_quants(tuned, tmp_path, ["Q8_0"]).values())
    subject = subject_of(
        tokenizer_of(encode), tmp_path, model=tuned, base=FolderFiles(tmp_path), outputs=outputs
    )
    assert [check.status for check in run_check("fine_tuned", subject)] == ["failed"]
