"""Wall time by the number of threads. Further options, such as --runtime and --gpu-layers, are passed on."""

import sys
import tempfile
from pathlib import Path

import click
from costs import print_table, run

from convert import LADDER
from ggufpress.convert.quantize.kernels.storage import kernel_root

GGUFPRESS = Path(sys.executable).with_name("ggufpress")
JOBS = {
    "five": ["convert", "--rounding=ggml", *(f"--quant={quant}" for quant in LADDER)],
    "calibrated": ["convert", "--quant=short"],
    "best": ["convert", "--quant=Q4_K_M", "--rounding=best"],
    "publish": ["publish", "--quant=short"],
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.option("--job", "jobs", type=click.Choice(list(JOBS)), multiple=True, default=list(JOBS))
@click.option("--threads", "counts", type=int, multiple=True, required=True)
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(model, jobs, counts, options):
    rows = []
    for job in jobs:
        for threads in counts:
            with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
                verb, *own = JOBS[job]
                command = [GGUFPRESS, verb, model, *own, *options, f"--threads={threads}"]
                command += ["--out", Path(folder, "out")]
                if verb == "publish":
                    command += ["--to", Path(folder, "published")]
                cost = run(command, GGUFPRESS_CACHE=Path(folder, "cache"), NUMBA_CACHE_DIR=kernel_root())
            rows.append((job, str(threads), f"{cost.wall:.1f} s", f"{cost.cpu:.1f} s"))
    print_table(("Job", "Threads", "Wall time", "CPU time"), rows)


if __name__ == "__main__":
    main()
