"""Whole checkpoints as compressed-tensors and mlx-lm write them compute what the maker's own model does."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch

from ggufpress.measure.scratch_model import EXACT, write_scratch_model
from ggufpress.runtime.model import open_model
from support.packed_models import INT4, NVFP4, pack_mxfp4, save_with_compressed_tensors
from support.proofs import mapped, prove
from support.tiny_models import edit_config, rope, tiny_checkpoint

IDS = [5, 1, 77, 2, 299, 200, 13, 14]
ATTENTION, MLP = r"re:.*self_attn\..*_proj", r"re:.*mlp\..*_proj"
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
GROUPS = {
    "FP8 and NVFP4": {ATTENTION: FP8, MLP: NVFP4},
    "W8A8": {"Linear": INT8},
    "W8A8 with zero points": {"Linear": INT8 | {"symmetric": False}},
    "4 and 8 bits": {ATTENTION: INT4 | {"num_bits": 8}, MLP: INT4},
}
# The family, and the arguments of mlx_lm.convert.
MLX = {
    **{family: (family, {}) for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "gpt2")},
    **{
        f"{family}, packed": (family, {"quantize": True, "q_group_size": 32})
        for family in ("qwen3_5_text", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "nemotron_h")
    },
    **{mode: ("llama", {"quantize": True, "q_mode": mode}) for mode in ("mxfp4", "mxfp8", "nvfp4")},
}
AS_PUBLISHED = {"qwen3_5_moe_text": {"fused": True}, "gpt2": {"head": "", "n_inner": None}}
# mlx-lm reads a scaled RoPE only from the older key.
AS_PUBLISHED |= {"deepseek_v3": rope() | {"rms_norm_eps": 1e-6}, "gpt_oss": rope()}


def logits_of(folder, scratch):
    write_scratch_model(mapped(folder), {}, EXACT, scratch / "model.gguf", 1)
    with open_model(scratch / "model.gguf", threads=1, exact=True, context=256) as running:
        return next(running.logit_batches(IDS))


@pytest.mark.parametrize("case", GROUPS)
def test_compressed_tensors(case, tmp_path):
    folder = tiny_checkpoint(tmp_path / "source")
    rounded = save_with_compressed_tensors(folder, GROUPS[case], with_inputs="W8A8" in case)
    np.testing.assert_allclose(
        logits_of(folder, tmp_path), rounded(torch.tensor([IDS])).logits[0], atol=0.002
    )
    assert prove(folder, tmp_path).figures["kl"] < 1e-9


@pytest.mark.parametrize("case", MLX)
def test_mlx(case, tmp_path):
    family, options = MLX[case]
    source = tiny_checkpoint(tmp_path / "source", family, **AS_PUBLISHED.get(family, {}))
    edit_config(source, **older_keys(json.loads((source / "config.json").read_text())))
    if family == "gpt_oss":
        pack_mxfp4(source)
    mlx_lm.convert(str(source), str(folder := tmp_path / "mlx"), **options)
    model, _ = mlx_lm.load(folder)
    model.set_dtype(mx.float32)
    np.testing.assert_allclose(logits_of(folder, tmp_path), np.array(model(mx.array([IDS]))[0]), atol=0.02)
    check = prove(folder, tmp_path)
    assert (check.status, check.figures.get("kl", 1) < 1e-6) == ("passed", True), check.summary


def older_keys(config):
    """mlx-lm reads configs as their makers published them."""
    rope = config.get("rope_parameters") or {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if config["model_type"].startswith("qwen3_5"):
        keys["model_type"] = config["model_type"].removesuffix("_text")
    if config["model_type"] == "qwen3_moe":
        keys["num_experts"] = 8
    if config["model_type"] == "gpt2":
        keys["n_ctx"] = config["n_positions"]
    if config["model_type"] == "lfm2":
        keys |= {"block_dim": config["hidden_size"], "block_ff_dim": config["intermediate_size"]}
    return keys
