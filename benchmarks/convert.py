"""ggufpress beside llama.cpp's own tools, on one random Llama.

Run it with a Python that has torch, which llama.cpp's script needs.
"""

import argparse
import ctypes
import hashlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from costs import MIB, THREADS, Press, against, cpu_seconds, print_table, run, tensor_hashes
from huggingface_hub import snapshot_download
from llvmlite import binding
from random_llama import weight_count, write_checkpoint

from ggufpress.formats.quants import FILE_TYPES
from ggufpress.runtime import ggml
from ggufpress.runtime.library import llama, runtime_version

LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")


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


def job_rows(press, tree, source, work, repeats):
    peer, expected = run_peer(tree, source, work)
    cold = press("convert", source, LADDER, watch_memory=True)
    five = sorted((press("convert", source, LADDER) for _ in range(repeats)), key=lambda cost: cost.cpu)[
        repeats // 2
    ]
    if differing := [quant for quant in LADDER if tensor_hashes(press.file(quant)) != expected[quant]]:
        print(f"Tensors differ from llama.cpp's in {', '.join(differing)}.")
        if not ggml.fuses_multiply_add():
            sys.exit(1)
    sizes = [press.file(quant).stat().st_size for quant in LADDER]
    one = press("convert", source, ["Q4_K_M"], watch_memory=True)
    build = press("build", source, LADDER)
    idle = min(press("build", source, LADDER, fresh=False).wall for _ in range(3))
    press.clear()
    with tempfile.TemporaryDirectory(dir=work) as folder:
        floor = cpu_seconds(partial(copy_floor, source, sizes, Path(folder)))
    return [
        against(f"`convert` to {', '.join(LADDER)}", sum(peer.values()), five.cpu),
        against("`convert` to Q4_K_M", peer["script"] + peer["Q4_K_M"], one.cpu),
        against("`build` of the five; llama.cpp checks nothing", sum(peer.values()), build.cpu),
        alone("The first `convert` to the five, which compiles kernels", f"{cold.cpu:.1f} s"),
        alone(
            "The serial share of `convert`, and of `build`",
            f"{five.serial_share:.0%}, {build.serial_share:.0%}",
        ),
        alone("Floor for the five: read, write, SHA-256", f"{floor:.1f} s"),
        alone("Peak memory, the five, first run", f"{cold.memory:.0f} MiB"),
        alone("Peak memory, Q4_K_M", f"{one.memory:.0f} MiB"),
        alone("`build` with nothing to do, wall time", f"{idle:.2f} s"),
    ]


def deep_rows(press, work, layers):
    deep = press("convert", write_checkpoint(work / "deep" / "Llama", layers), ["Q4_K_M"], watch_memory=True)
    return [
        alone(
            f"Q4_K_M of {weight_count(layers) / 1e9:.1f}B weights", f"{deep.cpu:.1f} s, {deep.memory:.0f} MiB"
        )
    ]


def alone(job, ours):
    return job, "", ours, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree")
    parser.add_argument("ggufpress", type=Path, help="the command, in an environment without torch")
    parser.add_argument("--layers", type=int, default=10, help="fewer make a quicker run (default: 10)")
    parser.add_argument("--model", help="a BF16 model on the Hub, in place of the random ones")
    parser.add_argument("--work", type=Path, help="where the files go (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-", dir=arguments.work) as folder:
        work, needed = Path(folder), 3 * weight_count(10 * arguments.layers)
        if shutil.disk_usage(work).free < needed:
            sys.exit(f"This needs {needed / 1e9:.0f} GB. Name another folder with --work, or pass --layers.")
        press = Press(arguments.ggufpress.absolute(), work)
        if name := arguments.model:
            source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
            rows = job_rows(press, arguments.llama_cpp, source, work, repeats=1)
        else:
            name = f"A random Llama of {weight_count(arguments.layers) / 1e6:.0f}M weights"
            source = write_checkpoint(work / "Llama", arguments.layers)
            rows = job_rows(press, arguments.llama_cpp, source, work, repeats=3)
            shutil.rmtree(source)
            rows += deep_rows(press, work, 10 * arguments.layers)
    print(f"{name}, {THREADS} threads of {binding.get_host_cpu_name()}, {runtime_version()}.")
    print_table(("Job, in CPU seconds unless named", "llama.cpp", "ggufpress", "Ratio"), rows)


if __name__ == "__main__":
    main()
