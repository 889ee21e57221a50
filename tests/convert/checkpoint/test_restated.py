"""What llama.cpp's converter is given for a family that only it maps, against the makers' libraries."""

import torch
import transformers
from safetensors.torch import load_file

from ggufpress.convert.script.restated import needs_restating
from ggufpress.convert.script.staging import stage
from ggufpress.core.source import FolderFiles
from ggufpress.pipeline.fine_tune import as_trained
from support.adapters import save_adapter
from support.tiny_models import add_tokenizer

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_an_adapter_on_experts_that_transformers_renames_is_merged(tmp_path):
    config = transformers.GraniteMoeConfig(**SIZES, intermediate_size=48, num_local_experts=4)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path / "base")
    add_tokenizer(tmp_path / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    tuned = save_adapter(tmp_path / "base", tmp_path / "tuned", target_modules=[], target_parameters=stacks)
    files = as_trained(FolderFiles(tmp_path / "tuned"), tmp_path / "tuned", None).files
    stage(files, tmp_path / "staged", header_only=False)
    staged = load_file(tmp_path / "staged/model.safetensors")
    experts = tuned.merge_and_unload().model.layers[0].block_sparse_moe.experts
    for name, expected in (("input_linear", experts.gate_up_proj), ("output_linear", experts.down_proj)):
        torch.testing.assert_close(staged[f"model.layers.0.block_sparse_moe.{name}.weight"], expected.data)


def test_gpt_bigcode_is_not_taken_for_a_gpt2_of_mlx(tmp_path):
    transformers.GPTBigCodeForCausalLM(transformers.GPTBigCodeConfig(**SIZES)).save_pretrained(tmp_path)
    assert not needs_restating(FolderFiles(tmp_path))
