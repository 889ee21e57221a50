"""Memory and disk for a default quant of a random mixture of experts, at ten times the layers or experts."""

import sys
import tempfile
from contextlib import suppress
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
    disk = [0]

    def watch():
        with suppress(OSError):  # A file has just been deleted.
            disk.append(sum(path.stat().st_size for path in press.out.rglob("*")) / MIB)

    cost = press("convert", source, ["Q4_0"], "--rounding", "compensated", watch_memory=True, watch=watch)
    size = sum(path.stat().st_size for path in source.glob("*.safetensors")) / MIB
    figures = size, max(disk), cost.own_memory, cost.memory
    return str(layers), str(experts), *(f"{mib:.0f} MiB" for mib in figures)


with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
    press = Press(Path(sys.executable).with_name("ggufpress"), Path(folder))
    row(press, 1, 2)  # It compiles the kernels.
    rows = [row(press, *shape) for shape in SHAPES]
print_table(("Layers", "Experts", "Source", "Disk", "Memory", "With mapped files"), rows)
