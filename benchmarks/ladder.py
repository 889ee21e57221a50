"""What needs an importance matrix, beside llama.cpp's tools: the matrix itself, and 24 quants.

The model is the first layers of a real one, since llama.cpp would take hours for all of them.
The peer's quants come from the pin's libllama, each in a process of its own, as llama-quantize's do.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 - safetensors needs it to read BF16
from costs import THREADS, Press, against, print_table, run, tensor_hashes
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.numpy import save_file

from ggufpress.runtime import ggml
from ggufpress.text.samples import natural_texts

QUANTS = """IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M Q3_K_L
IQ4_XS IQ4_NL Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K""".split()  # noqa: SIM905
MODEL, LAYERS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 2
QUANTIZE = """
import sys
from pathlib import Path
from ggufpress.formats.imatrix import read_imatrix
from support.synthetic import llama_quantize
source, target, quant, matrix = sys.argv[1:]
llama_quantize(Path(source), Path(target), quant, read_imatrix(Path(matrix)))
"""


def first_layers(folder):
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    tensors = {}
    with safe_open(source / "model.safetensors", "numpy") as file:
        for name in file.keys():  # noqa: SIM118 - it is no mapping
            if ".layers." not in name or int(name.split(".")[2]) < LAYERS:
                tensors[name] = file.get_tensor(name)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def peer_quants(wide, matrix, work):
    """For each quant its CPU seconds, less those of starting Python, and its tensors."""
    starting, found = run([sys.executable, "-c", QUANTIZE.partition("source,")[0]]).cpu, {}
    for quant in QUANTS:
        cost = run([sys.executable, "-c", QUANTIZE, wide, work / "peer.gguf", quant, matrix])
        found[quant] = cost.cpu - starting, tensor_hashes(work / "peer.gguf")
    return found


def rows(press, work):
    source, text = first_layers(work / "Llama"), work / "text.txt"
    text.write_text("\n\n".join(natural_texts().values()), encoding="utf-8")
    plain = press("convert", source, ["BF16"])
    wide = shutil.move(press.file("BF16"), work)
    press("convert", source, ["Q4_K_M"], "--calibration", text)  # It compiles.
    weighted = press("convert", source, ["Q4_K_M"], "--calibration", text)
    matrix = shutil.move(press.file("imatrix"), work)
    given = press("convert", source, ["Q4_K_M"], "--imatrix", matrix)
    options = ["--threads", THREADS, "--ctx-size", 512, "--parse-special", "--no-ppl"]
    their_matrix = run(
        ["llama-imatrix", "--model", wide, "--file", text, "--output", work / "m.gguf", *options]
    )

    shutil.rmtree(work / "kernels")
    cold = press("convert", source, QUANTS, "--imatrix", matrix, watch_memory=True)
    ladder, peer = press("convert", source, QUANTS, "--imatrix", matrix), peer_quants(wide, matrix, work)
    differing = [quant for quant in QUANTS if tensor_hashes(press.file(quant)) != peer[quant][1]]
    if differing and not ggml.fuses_multiply_add():
        sys.exit(f"Tensors differ from llama.cpp's in {', '.join(differing)}.")
    return [
        against("24 quants with a matrix", sum(seconds for seconds, _ in peer.values()), ladder.cpu),
        ("The same, compiling kernels", "", f"{cold.cpu:.1f} s, {cold.memory:.0f} MiB", ""),
        against("The importance matrix, beside llama-imatrix", their_matrix.cpu, weighted.cpu - given.cpu),
        ("Of each of our runs, starting and reading the source", "", f"{plain.cpu:.1f} s", ""),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufpress", type=Path, help="the command, in an environment without torch")
    command = parser.parse_args().ggufpress.absolute()
    if not shutil.which("llama-imatrix"):
        sys.exit("llama-imatrix is not on PATH. conda-forge's llama.cpp has it.")
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
        table = rows(Press(command, Path(folder)), Path(folder))
    print_table((f"{LAYERS} layers of {MODEL}", "llama.cpp", "ggufpress", "Ratio"), table)


if __name__ == "__main__":
    main()
