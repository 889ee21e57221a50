"""Files as another publisher makes them, with llama.cpp's own tools."""

import shutil
import subprocess
import sys

from .parts import llama_cpp_tree, program
from .press import run


def converted(source, path, *options, outtype="bf16"):
    path.parent.mkdir(parents=True, exist_ok=True)
    script = llama_cpp_tree() / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, script, source, "--outtype", outtype, "--outfile", path, *options],
        check=True,
        capture_output=True,
    )
    return path


def quantized(whole, quant, *options, name=None):
    path = whole.with_name(whole.name.replace("BF16", name or quant))
    subprocess.run([program("llama-quantize"), *options, whole, path, quant], check=True, capture_output=True)
    return path


def unquantized(source, folder, name="small", *options):
    """By ggufpress, since llama.cpp's converter knows only the vocabularies of real models."""
    run("convert", source, "--quant", "BF16", "--name", name, "--out", folder / "made", *options)
    for path in (folder / "made").glob("*.gguf"):
        path.rename(folder / path.name)
    shutil.rmtree(folder / "made")
    return min(folder.glob(f"{name}-BF16*.gguf"))
