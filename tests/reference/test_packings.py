"""The reference and the converter each decode what the makers' own code has packed.

The file holds random matrices under `meaning`, beside what `QuantLinear.pack` of AutoGPTQ 0.7.1 and
`WQLinear_GEMM.from_linear` of AutoAWQ 0.2.9 made of them, in groups of 32. GPTQModel 6.0.3 and 7.7.0 packed
others with `pack_original`, in the first format: at 3 bits, and at 4 with a short last group.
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


CASES = {
    **{f"gptq{bits}": {"quant_method": "gptq", "bits": bits} for bits in (2, 3, 4, 8)},
    "awq4": {"quant_method": "awq", "bits": 4},
    **{
        f"gptqmodel{version[0]}_{bits}": {"quant_method": "gptq", "bits": bits, "group_size": size}
        | {"desc_act": False, "meta": {"quantizer": [f"gptqmodel:{version}"]}}
        for version in ("6.0.3", "7.7.0")
        for bits, size in ((3, 32), (4, 128))
    },
}


@pytest.mark.parametrize("module", CASES)
def test_both_decoders_give_the_weights_that_were_packed(module, tmp_path):
    tensors = {name: values for name, values in PACKED.items() if name.startswith(module)}
    meaning = tensors.pop(f"{module}.meaning")
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"quantization_config": {"group_size": 32, "sym": False} | CASES[module]}
    write_json(tmp_path / "config.json", config)
    files = FolderFiles(tmp_path)
    with in_this_process(), reference_child(files):
        of_reference = load_state(read_checkpoint("causal", files))[f"{module}.weight"].read()
    of_converter = Weights(files, ["model.safetensors"]).take(f"{module}.weight")
    np.testing.assert_array_equal(of_reference, meaning)
    np.testing.assert_array_equal(of_converter.whole(), meaning)
