"""The memory of a default quant, for a random mixture of experts with ten times the layers or the experts."""

import sys
import tempfile
from pathlib import Path

from costs import MIB, Press, print_table

from support.tiny_models import tiny_checkpoint

SHAPES = ((2, 8), (20, 8), (2, 80))
WIDTH = 512


def row(press, layers, experts):
    settings = {"num_hidden_layers": layers, "num_experts": experts, "moe_intermediate_size": WIDTH}
    source = tiny_checkpoint(
        press.work / f"{layers}x{experts}", "qwen3_moe", width=WIDTH, dtype="bfloat16", **settings
    )
    cost = press("convert", source, ["Q4_0"], "--rounding", "compensated", watch_memory=True)
    size = sum(path.stat().st_size for path in source.glob("*.safetensors")) / MIB
    return str(layers), str(experts), *(f"{mib:.0f} MiB" for mib in (size, cost.own_memory, cost.memory))


with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
    press = Press(Path(sys.executable).with_name("ggufpress"), Path(folder))
    row(press, 1, 2)  # It compiles the kernels.
    rows = [row(press, *shape) for shape in SHAPES]
print_table(("Layers", "Experts", "Source", "Memory", "With mapped files"), rows)
