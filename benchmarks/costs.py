"""What the benchmarks share: running a command, and what that cost."""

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
from pathlib import Path

import numpy as np
import psutil

from ggufpress.formats.output import Output

THREADS = 2
MIB = 1 << 20


@dataclass(frozen=True)
class Cost:
    """Seconds of a command with all its children, and the largest sum of their resident memory, in MiB.

    `own_memory` leaves out the pages of mapped files, which the system can drop.
    """

    cpu: float
    wall: float
    memory: float
    own_memory: float

    @property
    def serial_share(self):
        """The share of the work that ran on one core alone. A thread that spins counts as working."""
        return max(0, (THREADS * self.wall / self.cpu - 1) / (THREADS - 1))


def run(command, *, watch_memory=False, watch=lambda: None, **environment):
    """While it watches the memory, it also calls `watch` again and again."""
    print(" ".join(Path(part).name for part in map(str, command) if "\n" not in part), file=sys.stderr)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | {
        name: str(value) for name, value in environment.items()
    }
    before, start, memory = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    own_memory = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while watch_memory and process.poll() is None:  # Watching takes CPU, so timed runs go without.
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                family = [parent, *parent.children(recursive=True)]
                held = [member.memory_info() for member in family]
                memory = max(memory, sum(each.rss for each in held))
                own_memory = max(own_memory, sum(each.rss - each.shared for each in held))
            watch()
            time.sleep(0.05)
        if process.wait():
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-3000:]}")
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(
        after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        wall,
        memory / MIB,
        own_memory / MIB,
    )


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


class Press:
    """Runs the command under test. Each run starts with no output and no remembered hashes."""

    def __init__(self, command, work):
        self.command, self.work, self.out = command, work, work / "out"

    def __call__(self, verb, source, quants, *more, threads=THREADS, fresh=True, **watching):
        if fresh:
            self.clear()
        options = [f"--quant={quant}" for quant in quants] + [f"--threads={threads}", "--out", self.out]
        options += ["--rounding", "ggml"]  # A later option overrides it.
        caches = {"GGUFPRESS_CACHE": self.work / "cache", "NUMBA_CACHE_DIR": self.work / "kernels"}
        return run([self.command, verb, source, *options, *more], **watching, **caches)

    def clear(self):
        for folder in (self.out, self.work / "cache"):
            shutil.rmtree(folder, ignore_errors=True)

    def file(self, quant):
        return next(self.out.glob(f"*-{quant}.gguf"))


def print_table(heading, rows):
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")


def against(job, theirs, ours):
    """A row of a table, from two costs in CPU seconds."""
    ratio = f"{theirs / ours:.1f}× less" if ours < theirs else f"{ours / theirs:.1f}× more"
    return job, f"{theirs:.0f} s", f"{ours:.1f} s", ratio
