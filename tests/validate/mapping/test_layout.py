"""`hyperparameters` passes what llama.cpp reads as the same model, whoever wrote it, and nothing else."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ggufpress.formats.header import Header, TensorInfo, f32, flag, i32, string, u32
from ggufpress.formats.header_reader import read_header
from ggufpress.measure.scratch_model import EXACT, tensors_in
from ggufpress.validate.checks.hyperparameters import compare_layout, repaired_hyperparameters
from ggufpress.validate.mapping.fused import fused_like
from support.parts import MINILM, SMOLLM2, hub_folder, llama_cpp_tree
from support.proofs import mapped
from support.synthetic import values_of
from support.tiny_models import rope, tiny_checkpoint

REAL = {"smollm2": SMOLLM2, "minilm": MINILM, "flan-t5": "google/flan-t5-small"}
LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=256
)
# The script writes no RoPE base for Gemma 2, and reads some settings only in their old spellings.
TINY = {name: {} for name in ("mixtral", "granite", "smollm3", "qwen2", "qwen3_moe", "gpt_oss")} | {
    "llama": LLAMA3,
    "gemma2": rope(rope_theta=10000.0),
    "gemma3_text": {},
    "gemma4_text": {},
    "gpt2": {"n_inner": None, "n_ctx": 320},
    "phi3": {"sliding_window": 4096},
    "modernbert": {"layer_norm_eps": 1e-4},
    "qwen3_5_text": rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
    "deepseek_v3": {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0},
}
# One process converts them all. The vocabulary is left out, since the script knows none of the tiny ones.
CONVERT = """
import runpy, sys
tree, *jobs = sys.argv[1:]
sys.path[:0] = [tree, tree + "/gguf-py"]
import conversion
find = conversion.get_model_class
def without_vocabulary(*arguments, **options):
    found = find(*arguments, **options)
    if "models--" not in sys.argv[1]:
        found.set_vocab = lambda self: self._set_vocab_none()
    return found
conversion.get_model_class = without_vocabulary
for folder, out in zip(jobs[::2], jobs[1::2]):
    sys.argv = ["convert", folder, "--outfile", out, "--outtype", "bf16", *["--no-mtp"] * ("qwen3_5" in out)]
    runpy.run_path(tree + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def by_the_script(tmp_path_factory):
    """Each source's mapping, and the header that llama.cpp's own script writes for it."""
    work = tmp_path_factory.mktemp("script")
    folders = {name: hub_folder(repo) for name, repo in REAL.items()}
    folders |= {name: tiny_checkpoint(work / name, name, **settings) for name, settings in TINY.items()}
    jobs = [path for name, folder in folders.items() for path in (folder, work / f"{name}.gguf")]
    done = subprocess.run(
        [sys.executable, "-c", CONVERT, llama_cpp_tree(), *jobs], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-1500:]
    return {name: (mapped(folder), read_header(work / f"{name}.gguf")) for name, folder in folders.items()}


def header_of(model):
    return Header(model.metadata, tuple(TensorInfo(t.name, t.shape, "F32") for t in model.tensors))


def with_keys(header, changes):
    merged = header.metadata | changes
    return replace(header, metadata={key: value for key, value in merged.items() if value is not None})


@pytest.mark.parametrize("name", [*REAL, *TINY])
def test_our_header_and_the_scripts_both_pass(name, by_the_script):
    model, theirs = by_the_script[name]
    for header in (header_of(model), theirs):
        check = compare_layout(model, [header], ["file.gguf"])
        assert (check.status, check.files) == ("passed", ("file.gguf",)), check.summary
        assert repaired_hyperparameters(model, header) == header.metadata


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm2", {"llama.rope.freq_base": f32(10000.0)}),
        ("smollm2", {"llama.rope.freq_base": None}),
        ("smollm2", {"llama.rope.scale_linear": f32(2.0)}),
        ("smollm2", {"llama.rope.scaling.type": string("yarn"), "llama.rope.scaling.factor": f32(4.0)}),
        ("smollm2", {"llama.attention.head_count_kv": None}),
        ("smollm2", {"llama.attention.causal": flag(False)}),
        ("smollm2", {"llama.block_count": i32(30)}),
        ("smollm2", {"llama.block_count": string("thirty"), "llama.attention.head_count": u32(0)}),
        ("minilm", {"bert.pooling_type": None}),
        ("minilm", {"tokenizer.ggml.token_type_count": None}),
        ("gemma3_text", {"gemma3.attention.sliding_window_pattern": u32(2)}),
        ("gemma4_text", {"gemma4.final_logit_softcapping": None}),
        ("deepseek_v3", {"deepseek2.expert_gating_func": None}),
        ("gpt_oss", {"gpt-oss.rope.scaling.original_context_length": None}),
    ],
)
def test_a_wrong_key_fails_and_can_be_repaired(name, changes, by_the_script):
    model, header = by_the_script[name]
    wrong = with_keys(header, changes)
    check = compare_layout(model, [wrong], [])
    assert (check.status, check.effect, check.repairable) == ("failed", "weights", True)
    assert next(iter(changes))[:15] in check.summary
    repaired = replace(wrong, metadata=repaired_hyperparameters(model, wrong))
    assert compare_layout(model, [repaired], []).status == "passed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: [t for t in tensors if t.name != "output.weight"], "output.weight is missing"),
        (lambda tensors: [*tensors, TensorInfo("stray.weight", (4,), "F32")], "stray.weight does not belong"),
        (lambda tensors: [replace(t, shape=t.shape[::-1]) for t in tensors], "has the shape"),
    ],
)
def test_wrong_tensors_cannot_be_repaired(change, message, by_the_script):
    model, header = by_the_script["flan-t5"]
    check = compare_layout(model, [replace(header, tensors=tuple(change(header.tensors)))], [])
    assert (check.status, check.repairable, message in check.summary) == ("failed", False, True)


def test_shards_count_together(by_the_script):
    model, header = by_the_script["smollm2"]
    shards = [replace(header, tensors=header.tensors[:9]), Header({}, header.tensors[9:])]
    assert [compare_layout(model, some, []).status for some in (shards, shards[:1])] == ["passed", "failed"]


def test_joined_tensors_hold_their_parts_in_order(by_the_script):
    model, _ = by_the_script["qwen3_moe"]
    name = "blk.1.ffn_gate_up_exps.weight"
    tensors = {tensor.name: tensor for tensor in (*model.tensors, *fused_like(model, [name]).tensors)}
    parts = [values_of(tensors[name.replace("gate_up", part)]) for part in ("gate", "up")]
    np.testing.assert_array_equal(values_of(tensors[name]), np.concatenate(parts, axis=1))


def test_a_rerankers_label_names_are_the_sources(tmp_path):
    labels = {"id2label": {0: "no", 1: "yes"}}
    model = mapped(tiny_checkpoint(tmp_path, "bert", head="ForSequenceClassification", **labels))
    for names, status in ((["no", "yes"], "passed"), (["yes", "no"], "failed")):
        header = with_keys(header_of(model), {"bert.classifier.output_labels": string(names)})
        assert compare_layout(model, [header], []).status == status


@pytest.mark.parametrize(("sections", "status"), [([24, 20, 20, 0], "passed"), ([32, 16, 16, 0], "failed")])
def test_sections_of_rope_may_differ_where_nothing_turns(sections, status, tmp_path):
    published = rope(rope_theta=5e6, mrope_section=[24, 20, 20]) | {"max_position_embeddings": 262144}
    model = mapped(tiny_checkpoint(tmp_path, "qwen3_vl_text", head_dim=128, **published))
    theirs = Header(
        model.metadata | {"qwen3vl.rope.dimension_sections": i32(sections)}, tensors_in(model, EXACT)
    )
    assert compare_layout(model, [theirs], ["theirs.gguf"]).status == status
