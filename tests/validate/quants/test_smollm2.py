"""A real model's quants: equal to llama.cpp's, passed when right, and refused with each planted fault."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from tokenizers import Tokenizer

from ggufpress.convert.mapping.families import map_model
from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import Header, lay_out, string
from ggufpress.formats.imatrix import ImportanceMatrix
from ggufpress.measure.scratch_model import tensors_in
from ggufpress.runtime import ggml
from ggufpress.text.samples import natural_texts
from ggufpress.validate.checks.quality import is_trained
from ggufpress.validate.gate import run_checks
from ggufpress.validate.quants.right_quant import own_importance
from support.gate import read_back, run_check, subject_of, tokenizer_of
from support.parts import SMOLLM2, hub_folder
from support.synthetic import llama_quantize, overwrite, stored_tensors, write_quants


@pytest.fixture(scope="module")
def model():
    return map_model(FolderFiles(hub_folder(SMOLLM2)))


@pytest.fixture(scope="module")
def vocab():
    bpe = json.loads((hub_folder(SMOLLM2) / "tokenizer.json").read_bytes())["model"]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": sorted(bpe["vocab"], key=bpe["vocab"].get)}
    return {
        f"tokenizer.ggml.{key}": string(value) for key, value in (keys | {"merges": bpe["merges"]}).items()
    }


@pytest.fixture(scope="module")
def outputs(model, vocab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    return write_quants(model, folder, ["BF16", "Q4_K_M"], vocab=vocab, kernels="numba")


@pytest.mark.skipif(ggml.fuses_multiply_add(), reason="this ggml's bytes differ from other builds'")
def test_every_tensor_of_q4_k_m_equals_llama_quantizes(outputs, tmp_path):
    theirs = stored_tensors(llama_quantize(outputs["BF16"].paths[0], tmp_path / "theirs.gguf", "Q4_K_M"))
    ours = stored_tensors(*outputs["Q4_K_M"].paths)
    assert len(ours) == len(theirs) == 272
    assert [name for name in ours if ours[name] != theirs[name]] == []


def test_right_files_pass_and_the_recipes_cap_blocks_a_trained_model(model, vocab, outputs, tmp_path):
    tokenizer = Tokenizer.from_file(str(hub_folder(SMOLLM2) / "tokenizer.json"))
    given = {"recipe": {"quality": {"max_kl": 0.01}}, "model": model, "metadata": vocab}
    ids_alone = tokenizer_of(lambda text: tokenizer.encode(text).ids)
    checks = run_checks(subject_of(ids_alone, tmp_path, outputs=list(outputs.values()), **given), ["weights"])
    [failed] = [check for check in checks if check.status != "passed"]
    assert (failed.name, failed.files) == ("quality", outputs["Q4_K_M"].names)
    assert 0.03 < failed.figures["kl"] < 0.1 and 0.75 < failed.figures["top1"] < 0.95
    assert is_trained(checks)


def test_planted_faults_are_found_in_exactly_their_tensors(model, outputs, tmp_path):
    right = outputs["Q4_K_M"]
    damaged, stored = replace(right, paths=(tmp_path / "damaged.gguf",)), stored_tensors(*right.paths)
    shutil.copyfile(*right.paths, *damaged.paths)
    swapped = [
        "blk.3.ffn_gate.weight",
        "blk.3.ffn_up.weight",
        "blk.4.attn_norm.weight",
        "blk.5.attn_norm.weight",
    ]
    for index, name in enumerate(swapped):
        overwrite(damaged, name, stored[swapped[index ^ 1]][1])
    overwrite(damaged, "blk.11.ffn_down.weight", bytes(64 << 10), offset=100_001)
    overwrite(damaged, "token_embd.weight", bytes(1024), offset=20_000_000)
    with safe_open(hub_folder(SMOLLM2) / "model.safetensors", "np") as source:
        for letter in "qk":
            name = f"blk.7.attn_{letter}.weight"
            rows = source.get_tensor(f"model.layers.7.self_attn.{letter}_proj.weight")
            overwrite(damaged, name, ggml.quantize(stored[name][0], rows).tobytes())
    [check] = read_back(model, damaged)
    assert (check.status, check.effect) == ("failed", "weights")
    unpermuted = ["blk.7.attn_q.weight", "blk.7.attn_k.weight"]
    assert set(check.figures["faults"]) == {
        *swapped,
        *unpermuted,
        "blk.11.ffn_down.weight",
        "token_embd.weight",
    }


def test_a_q5_0_with_mxfp4_in_its_feed_forward_is_no_q5_0(model, vocab, tmp_path):
    types = [
        replace(info, type="MXFP4") if "ffn" in info.name and info.type == "Q5_0" else info
        for info in tensors_in(model, "Q5_0")
    ]
    headers = {("model-Q5_0.gguf",): [Header(model.metadata, lay_out(types))]}
    [check] = run_check("file_type", subject_of(tokenizer_of(list), tmp_path, model=model, headers=headers))
    assert (check.status, "mostly MXFP4" in check.summary) == ("failed", True)


@pytest.mark.long
def test_a_matrix_of_another_model_fails_and_the_models_own_passes(model, vocab, outputs, tmp_path):
    """Another model's columns would have other meanings, as these do once they are shuffled."""
    tokenizer = Tokenizer.from_file(str(hub_folder(SMOLLM2) / "tokenizer.json"))
    ids = tokenizer.encode(natural_texts()["prose"]).ids[:512]
    own = own_importance(outputs["BF16"].paths[0], model, ids, 1)
    random = np.random.default_rng(0)
    foreign = {name: replace(entry, sums=random.permuted(entry.sums, axis=1)) for name, entry in own.items()}
    ids_alone = tokenizer_of(lambda text: tokenizer.encode(text).ids)
    for entries, failures in ((own, set()), (foreign, {"read_back"})):
        made = write_quants(
            model,
            tmp_path,
            ["Q4_K_M"],
            vocab=vocab,
            imatrix=ImportanceMatrix(entries, "text", 1, 512),
            kernels="numba",
        )
        subject = subject_of(ids_alone, tmp_path, outputs=list(made.values()), model=model, metadata=vocab)
        checks = run_checks(subject, ["weights"])
        assert {check.name for check in checks if check.status == "failed"} - {"quality"} == failures
        assert failures or all(check.status == "passed" for check in checks)
