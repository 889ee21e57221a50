"""ggufpress beside llama.cpp's own tools, on one random Llama.

Run it with a Python that has torch, which llama.cpp's script needs.
"""

import argparse
import ctypes
import hashlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
from llvmlite import binding
from random_llama import weight_count, write_checkpoint

from ggufpress.convert.quantize.kernels import catalogue
from ggufpress.formats.output import Output
from ggufpress.formats.quants import FILE_TYPES
from ggufpress.runtime import ggml
from ggufpress.runtime.library import llama, runtime_version

LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")
THREADS = 2
MIB = 1 << 20


@dataclass(frozen=True)
class Cost:
    """Seconds of a command with all its children, and the largest sum of their resident memory, in MiB."""

    cpu: float
    wall: float
    memory: float


def run(command, *, watch_memory=False, **environment):
    print(" ".join(Path(part).name for part in map(str, command)), file=sys.stderr)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
        name: str(value) for name, value in environment.items()
    }
    before, start, memory = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while watch_memory and process.poll() is None:  # Watching takes CPU, so timed runs go without.
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                family = [parent, *parent.children(recursive=True)]
                memory = max(memory, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        if process.wait():
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-3000:]}")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall, memory / MIB)


def cpu_seconds(function, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def tensor_hashes(path):
    tensors = Output("", (path,)).tensors
    return {
        name: (t.info.type, t.info.shape, hashlib.sha256(t.read(0, int(np.prod(t.info.shape[:-1])))).digest())
        for name, t in tensors.items()
    }


def run_peer(tree, source, work):
    """The CPU seconds of llama.cpp's script and of each quant, and the quants' tensors."""
    wide, narrow = work / "peer-BF16.gguf", work / "peer.gguf"
    script = [sys.executable, tree / "convert_hf_to_gguf.py", source, "--outtype", "bf16", "--outfile", wide]
    seconds, tensors = {"script": run(script).cpu}, {}

    def quantize(quant):
        params = llama().llama_model_quantize_default_params()
        params.ftype, params.nthread = FILE_TYPES[quant], THREADS
        if llama().llama_model_quantize(bytes(wide), bytes(narrow), ctypes.byref(params)):
            sys.exit(f"llama.cpp could not make {quant}")

    for quant in LADDER:
        print(f"llama_model_quantize {quant}", file=sys.stderr)
        seconds[quant] = cpu_seconds(partial(quantize, quant))
        tensors[quant] = tensor_hashes(narrow)
        narrow.unlink()
    wide.unlink()
    return seconds, tensors


def copy_floor(source, sizes, work):
    """Only read the source, and write and hash as many bytes as the outputs have."""
    piece = bytearray(MIB)
    for path in source.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(piece):
                pass
    for index, size in enumerate(sizes):
        digest = hashlib.sha256()
        with (work / f"floor-{index}").open("wb", buffering=0) as file:
            for _ in range(size // MIB):
                file.write(piece)
                digest.update(piece)


class Press:
    """Runs the command under test. Each run starts with no output and no remembered hashes."""

    def __init__(self, command, work):
        self.command, self.work, self.out = command, work, work / "out"

    def __call__(self, verb, source, quants, *, threads=THREADS, fresh=True, watch_memory=False):
        if fresh:
            self.clear()
        options = [f"--quant={quant}" for quant in quants] + [f"--threads={threads}", "--out", self.out]
        caches = {"GGUFPRESS_CACHE": self.work / "cache", "NUMBA_CACHE_DIR": self.work / "kernels"}
        return run([self.command, verb, source, *options], watch_memory=watch_memory, **caches)

    def clear(self):
        for folder in (self.out, self.work / "cache"):
            shutil.rmtree(folder, ignore_errors=True)

    def file(self, quant):
        return next(self.out.glob(f"*-{quant}.gguf"))


def kernel_speeds():
    """Millions of weights a second on one core, ggml's and ours, by type and use of importance values."""
    random = np.random.default_rng(0)
    rows = random.normal(0, 0.02, (512, 2048)).astype(ml_dtypes.bfloat16)
    wide, speeds = rows.astype(np.float32), {}
    for tensor_type in catalogue.KERNELS:
        for importance in (None, random.lognormal(0, 1, 2048).astype(np.float32)):
            sides = (
                partial(ggml.quantize, tensor_type, wide, importance),
                partial(catalogue.quantize, tensor_type, rows, importance),
            )
            if not ggml.fuses_multiply_add() and not np.array_equal(sides[0](), sides[1]()):
                sys.exit(f"The {tensor_type} kernel differs from ggml")
            speeds[tensor_type, importance is not None] = [rows.size / cpu_seconds(f, 5) / 1e6 for f in sides]
    return speeds


def job_rows(press, tree, work, layers, speeds):
    source = write_checkpoint(work / "small" / "Llama", layers)
    peer, expected = run_peer(tree, source, work)
    cold = press("convert", source, LADDER, watch_memory=True)
    # Taken in turns, so that a slow spell of the machine does not fall on one side alone.
    turns = [[press("convert", source, LADDER, threads=n) for n in (1, THREADS)] for _ in range(3)]
    serial, five = (sorted(runs, key=lambda cost: cost.wall)[1] for runs in zip(*turns, strict=True))
    if differing := [quant for quant in LADDER if tensor_hashes(press.file(quant)) != expected[quant]]:
        print(f"Tensors differ from llama.cpp's in {', '.join(differing)}.")
        if not ggml.fuses_multiply_add():
            sys.exit(1)
    sizes = [press.file(quant).stat().st_size for quant in LADDER]
    one = press("convert", source, ["Q4_K_M"], watch_memory=True)
    build = press("build", source, LADDER)
    idle = min(press("build", source, LADDER, fresh=False).wall for _ in range(3))
    usage = min(run([press.command, "--help"]).wall for _ in range(3))
    press.clear()
    with tempfile.TemporaryDirectory(dir=work) as folder:
        floor = cpu_seconds(partial(copy_floor, source, sizes, Path(folder)))
    shutil.rmtree(source)
    large = write_checkpoint(work / "large" / "Llama", 10 * layers)
    deep = press("convert", large, ["Q4_K_M"], watch_memory=True)

    def against(job, theirs, ours):
        return job, f"{theirs:.0f} s", f"{ours.cpu:.1f} s", f"{theirs / ours.cpu:.1f}× less"

    def kernel(name):
        theirs, ours = speeds[name, False]
        return (
            f"{name} kernel, one core",
            f"{theirs:.1f} M/s",
            f"{ours:.0f} M/s",
            f"{ours / theirs:.1f}×",
        )

    def alone(job, ours, ratio=""):
        return job, "", ours, ratio

    return [
        against(f"`convert` to {', '.join(LADDER)}", sum(peer.values()), five),
        against("`convert` to Q4_K_M", peer["script"] + peer["Q4_K_M"], one),
        against("`build` of the five; llama.cpp checks nothing", sum(peer.values()), build),
        alone("The first `convert` to the five, which compiles kernels", f"{cold.cpu:.1f} s"),
        alone("Floor for the five: read, write, SHA-256", f"{floor:.1f} s"),
        kernel("Q4_K"),
        kernel("Q5_K"),
        alone("Peak memory, the five, first run", f"{cold.memory:.0f} MiB"),
        alone("Peak memory, Q4_K_M", f"{one.memory:.0f} MiB"),
        alone(
            "The same at ten times the layers",
            f"{deep.memory:.0f} MiB",
            f"{deep.memory / one.memory:.2f}×",
        ),
        alone("Q4_K_M at ten times the layers", f"{deep.cpu:.1f} s", f"{deep.cpu / one.cpu:.1f}×"),
        alone(
            "The five on one thread and on two, wall time",
            f"{serial.wall:.1f} s, {five.wall:.1f} s",
            f"{serial.wall / five.wall:.2f}×",
        ),
        alone("`--help`, wall time", f"{usage:.2f} s"),
        alone("`build` with nothing to do, wall time", f"{idle:.2f} s"),
    ], not differing


def kernel_rows(speeds):
    for tensor_type in catalogue.KERNELS:
        pairs = [speeds[tensor_type, weighted] for weighted in (False, True)]
        yield tensor_type, *(cell for t, o in pairs for cell in (f"{t:.1f}", f"{o:.0f} ({o / t:.1f}×)"))


def print_table(heading, rows):
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree")
    parser.add_argument("ggufpress", type=Path, help="the command, in an environment without torch")
    parser.add_argument("--layers", type=int, default=10, help="fewer make a quicker run (default: 10)")
    parser.add_argument("--work", type=Path, help="where the files go (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-", dir=arguments.work) as folder:
        work, needed = Path(folder), 3 * weight_count(10 * arguments.layers)
        if shutil.disk_usage(work).free < needed:
            sys.exit(f"This needs {needed / 1e9:.0f} GB. Name another folder with --work, or pass --layers.")
        speeds, press = kernel_speeds(), Press(arguments.ggufpress.absolute(), work)
        rows, equal = job_rows(press, arguments.llama_cpp, work, arguments.layers, speeds)
    print(
        f"{weight_count(arguments.layers) / 1e6:.0f}M weights, {THREADS} threads",
        f"of {binding.get_host_cpu_name()}, {runtime_version()}.",
        "Every tensor of the five quants equals llama.cpp's." if equal else "",
    )
    print_table(("Job, in CPU seconds unless named", "llama.cpp", "ggufpress", "Ratio"), rows)
    print_table(("M weights/s", "ggml", "Ours", "ggml, with importance", "Ours"), kernel_rows(speeds))


if __name__ == "__main__":
    main()
