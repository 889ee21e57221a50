"""The reference and the converter each decode what the makers' own code has packed.

The file holds random matrices under `meaning`, beside what `QuantLinear.pack` of AutoGPTQ 0.7.1 and
`WQLinear_GEMM.from_linear` of AutoAWQ 0.2.9 made of them, in groups of 32.
"""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ggufpress.convert.checkpoint.weights import Weights
from ggufpress.core.source import FolderFiles
from ggufpress.reference.checkpoint import read_checkpoint, reference_child
from ggufpress.reference.weights import load_state
from support.proofs import in_this_process
from support.tiny_models import write_json

PACKED = load_file(Path(__file__).with_name("packed_by_their_makers.safetensors"))


@pytest.mark.parametrize(("method", "bits"), [("gptq", 2), ("gptq", 3), ("gptq", 4), ("gptq", 8), ("awq", 4)])
def test_both_decoders_give_the_weights_that_were_packed(method, bits, tmp_path):
    module = f"{method}{bits}"
    tensors = {name: values for name, values in PACKED.items() if name.startswith(module)}
    meaning = tensors.pop(f"{module}.meaning")
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": method, "bits": bits, "group_size": 32, "sym": False}}
    write_json(tmp_path / "config.json", config)
    files = FolderFiles(tmp_path)
    with in_this_process(), reference_child(files):
        of_reference = load_state(read_checkpoint("causal", files))[f"{module}.weight"].read()
    of_converter = Weights(files, ["model.safetensors"]).take(f"{module}.weight")
    np.testing.assert_array_equal(of_reference, meaning)
    np.testing.assert_array_equal(of_converter.whole(), meaning)
