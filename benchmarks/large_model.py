"""The memory of `convert` for GLM-4.5-Air, a mixture of experts with 107B weights, and for its first layers.

The checkpoint has the model's real config, names and shapes. Its files are sparse, so all weights are zeros.
"""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from costs import Press, print_table
from huggingface_hub import hf_hub_download
from random_llama import TOKENIZER
from transformers import AutoModelForCausalLM, Glm4MoeConfig

# transformers' defaults for this family are GLM-4.5-Air's, apart from these.
SETTINGS = {"head_dim": 128, "attention_bias": True, "use_qk_norm": False, "num_nextn_predict_layers": 0}
LAYERS = (4, 46)
# With its experts at one bit, the file takes 18 GB of disk.
RECIPE = """source = "{source}"
[mixes.SMALL]
base = "Q4_0"
types = {{ _exps = "Q1_0" }}
"""


def shapes_by_file(config):
    """Each layer gets a file, with each expert apart as in the published checkpoint."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    files = {}
    for name, tensor in model.state_dict().items():
        shapes = files.setdefault(name.split(".")[2] if ".layers." in name else "ends", {})
        parent, _, last = name.rpartition(".")
        if not parent.endswith(".experts"):
            shapes[name] = list(tensor.shape)
            continue
        experts, rows, columns = tensor.shape
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert in range(experts):
            shapes |= {f"{parent}.{expert}.{part}.weight": [rows // len(parts), columns] for part in parts}
    return list(files.values())


def write_sparse(path, shapes):
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
        size += 2 * math.prod(shape)
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)
    return size // 2


def write_checkpoint(folder, layers):
    """Returns the number of weights."""
    config = Glm4MoeConfig(num_hidden_layers=layers, architectures=["Glm4MoeForCausalLM"], **SETTINGS)
    config.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    files, index, weights = shapes_by_file(config), {}, 0
    for number, shapes in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        weights += write_sparse(folder / name, shapes)
        index |= dict.fromkeys(shapes, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return weights


def main():
    rows = []
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
        press = Press(Path(sys.executable).with_name("ggufpress"), Path(folder))
        for layers in LAYERS:
            source = press.work / f"GLM-{layers}"
            weights = write_checkpoint(source, layers)
            recipe = source.with_suffix(".toml")
            recipe.write_text(RECIPE.format(source=source.name))
            cost = press("convert", recipe, ["SMALL"], watch_memory=True)
            figures = (
                f"{weights / 1e9:.0f}B",
                f"{cost.memory:.0f} MiB",
                f"{cost.cpu:.0f} s",
                f"{cost.wall:.0f} s",
            )
            rows.append((str(layers), *figures))
    print_table(("Layers", "Weights", "Memory", "CPU", "Wall"), rows)


if __name__ == "__main__":
    main()
