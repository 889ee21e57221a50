"""The memory of the mapping's proof, for a random mixture of experts with ten times the layers or experts."""

import sys
import tempfile
from pathlib import Path

from costs import MIB, print_table, run

from support.tiny_models import tiny_checkpoint

SHAPES = ((2, 8), (20, 8), (2, 80))
WIDTH = 1024
PROOF = (
    "import sys, pathlib, support.proofs\n"
    "folder = pathlib.Path(sys.argv[1])\n"
    "check = support.proofs.prove(folder, folder.parent, own_child=True)\n"
    "assert check.status == 'passed', check.summary\n"
)


def row(work, layers, experts):
    settings = {"num_hidden_layers": layers, "num_experts": experts, "moe_intermediate_size": WIDTH}
    source = tiny_checkpoint(
        work / f"{layers}x{experts}", "qwen3_moe", width=WIDTH, dtype="bfloat16", **settings
    )
    cost = run([sys.executable, "-c", PROOF, source], watch_memory=True)
    size = sum(path.stat().st_size for path in source.glob("*.safetensors")) / MIB
    return str(layers), str(experts), *(f"{mib:.0f} MiB" for mib in (size, cost.own_memory, cost.memory))


with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
    rows = [row(Path(folder), *shape) for shape in SHAPES]
print_table(("Layers", "Experts", "Source", "Memory", "With mapped files"), rows)
