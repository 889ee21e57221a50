"""KL against size, beside llama-quantize with the same importance matrix, as llama-perplexity scores both.

The calibration text holds none of the texts that are scored. A whole run takes hours,
so each run adds its results to those that the work folder holds.
"""

import json
import operator
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import click
import matplotlib
from costs import THREADS, against, print_table, run
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure

from ggufpress.core.sizes import human_size
from ggufpress.formats.imatrix import read_imatrix
from ggufpress.measure.texts import builtin_chats, builtin_prose, builtin_text

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "allenai/OLMo-2-0425-1B-Instruct")
QUANTS = ("Q3_K_M", "IQ4_XS", "Q4_K_M")
GGUFPRESS = Path(sys.executable).with_name("ggufpress")
CONVERTER = Path(".cache/llama.cpp/convert_hf_to_gguf.py")
PEER = "llama-quantize"
# By its name in the table, the rounding of each way to make a file, and the ending of its quants' names.
MAKERS = {"default": ("compensated", ""), "best": ("best", ""), "best, fitted": ("best", "_FIT")}
COLOURS = {PEER: "#777777", "default": "#1d5fbf", "best": "#2a8a4a", "best, fitted": "#d9730d"}
KL_TICKS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
TEXTS = {
    "Prose": builtin_prose() + "\n" + builtin_text("essays.txt"),
    "Code": builtin_text("code.txt"),
    "Chat": "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in builtin_chats()),
    "Other languages": builtin_text("languages.txt"),
}


def program(name: str, *arguments: object) -> str:
    if not shutil.which(name):
        raise SystemExit(f"{name} is not on PATH. conda-forge's llama.cpp has it.")
    done = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{name} failed: {done.stderr[-500:]}")
    return done.stdout + done.stderr


def divergences(baseline: Path, files: Sequence[Path], chunks: int) -> dict[Path, list[float]]:
    """For each file, its mean KL on each text."""
    found: dict[Path, list[float]] = {path: [] for path in files}
    text, logits = baseline.with_name("scored.txt"), baseline.with_name("logits")
    common = ("--ctx-size", 512, "--chunks", chunks, "--no-warmup", "--kl-divergence-base", logits)
    common += ("--threads", THREADS)
    for content in TEXTS.values():
        text.write_text(content, encoding="utf-8")
        program("llama-perplexity", *common, "--model", baseline, "--file", text)
        for path in files:
            said = program("llama-perplexity", *common, "--model", path, "--kl-divergence")
            found[path].append(float(re.findall(r"Mean +KLD: +([\d.]+)", said)[0]))
    return found


@dataclass(frozen=True)
class Result:
    model: str
    quant: str
    maker: str
    size: int
    kl: list[float]


def convert(model: str, folder: Path, quants: Sequence[str], rounding: str) -> float:
    """Returns its CPU seconds."""
    options = [f"--quant={quant}" for quant in quants] + [f"--rounding={rounding}", f"--threads={THREADS}"]
    return run([GGUFPRESS, "convert", model, *options, "--out", folder]).cpu


def file_of(folder: Path, quant: str) -> Path:
    [path] = folder.glob(f"*-{quant}.gguf")
    return path


def measure(
    model: str, folder: Path, quants: Sequence[str], makers: Sequence[str], chunks: int
) -> list[Result]:
    convert(model, folder / "float", ["F32"], "ggml")
    baseline = file_of(folder / "float", "F32")
    files = {}
    for rounding in dict.fromkeys(MAKERS[maker][0] for maker in makers):
        names = {}
        for maker in makers:
            if MAKERS[maker][0] == rounding:
                names |= {(quant, maker): quant + MAKERS[maker][1] for quant in quants}
        seconds = convert(model, folder / rounding, list(names.values()), rounding)
        click.echo(f"{model}, {', '.join(names.values())}, {rounding}: {seconds:.0f} s of CPU.", err=True)
        files |= {key: file_of(folder / rounding, name) for key, name in names.items()}
        matrix = file_of(folder / rounding, "imatrix")
    for quant in quants:
        files[quant, PEER] = folder / f"theirs-{quant}.gguf"
        program("llama-quantize", "--imatrix", matrix, baseline, files[quant, PEER], quant)
    kl = divergences(baseline, list(files.values()), chunks)
    return [Result(Path(model).name, *key, path.stat().st_size, kl[path]) for key, path in files.items()]


def print_cost(model: str, folder: Path, quants: Sequence[str]) -> None:
    """Of the default files, beside llama.cpp's converter, llama-imatrix and llama-quantize."""
    shutil.rmtree(folder, ignore_errors=True)
    ours = convert(model, folder, quants, "compensated")
    chunks = read_imatrix(file_of(folder, "imatrix")).chunk_count
    wide, matrix, text = folder / "theirs.gguf", folder / "theirs.imatrix.gguf", folder / "text.txt"
    text.write_text("\n".join(TEXTS.values()) * chunks, encoding="utf-8")
    source = model if Path(model).is_dir() else snapshot_download(model, local_files_only=True)
    theirs = run([sys.executable, CONVERTER, source, "--outfile", wide]).cpu
    options = ["--threads", THREADS, "--ctx-size", 512, "--chunks", chunks, "--no-ppl"]
    theirs += run(["llama-imatrix", "--model", wide, "--file", text, "--output", matrix, *options]).cpu
    for quant in quants:
        theirs += run(
            ["llama-quantize", "--imatrix", matrix, wide, folder / "quant.gguf", quant, THREADS]
        ).cpu
    print_table((model, "llama.cpp", "ggufpress", "Ratio"), [against(", ".join(quants), theirs, ours)])


def print_rows(results: Sequence[Result]) -> None:
    peers = {(result.model, result.quant): result for result in results if result.maker == PEER}
    for ours in (result for result in results if result.maker != PEER):
        peer = peers[ours.model, ours.quant]
        ratios = [fmean(ours.kl) / fmean(peer.kl), *map(operator.truediv, ours.kl, peer.kl)]
        sizes = " / ".join(dict.fromkeys(human_size(side.size) for side in (peer, ours)))
        cells = [ours.model, ours.quant, ours.maker, sizes, f"{fmean(peer.kl):.3g}", f"{fmean(ours.kl):.3g}"]
        click.echo(f"| {' | '.join([*cells, *(f'{ratio:.2f}' for ratio in ratios)])} |")


def plot(results: Sequence[Result], path: Path) -> None:
    models = list(dict.fromkeys(result.model for result in results))
    figure = Figure(figsize=(max(5.6, 3.4 * len(models)), 3.2), layout="constrained")
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        for maker, colour in COLOURS.items():
            points = sorted(
                (r.size / 1e6, fmean(r.kl)) for r in results if (r.model, r.maker) == (model, maker)
            )
            if points:
                axes.semilogy(*zip(*points, strict=True), "o-", color=colour, label=maker)
        axes.set(title=model, xlabel="File size (MB)")
        axes.set_yticks([tick for tick in KL_TICKS if min(axes.get_ylim()) < tick < max(axes.get_ylim())])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    figure.axes[0].set_ylabel("KL divergence (lower is better)")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


@click.command()
@click.argument("models", nargs=-1)
@click.option("--quant", "quants", multiple=True, default=QUANTS)
@click.option("--maker", "makers", type=click.Choice(list(MAKERS)), multiple=True, default=list(MAKERS))
@click.option("--cost", is_flag=True, help="Measure the CPU time of the default files, and not their KL.")
@click.option("--chunks", type=int, default=2, help="Windows of 512 tokens from each text.")
@click.option("--work", type=click.Path(path_type=Path), default=".cache/quality", help="Gets the plot too.")
def main(
    models: Sequence[str], quants: Sequence[str], makers: Sequence[str], cost: bool, chunks: int, work: Path
) -> None:
    if cost:
        for model in models or MODELS:
            print_cost(model, work / Path(model).name / "timed", quants)
        return
    kept = work / "results.json"
    results = [Result(**row) for row in json.loads(kept.read_text())] if kept.exists() else []
    for model in models or MODELS:
        results += measure(model, work / Path(model).name, quants, makers, chunks)
        results = list({(result.model, result.quant, result.maker): result for result in results}.values())
        kept.write_text(json.dumps(list(map(asdict, results))))
    titles = ["Model", "Quant", "Ours", "Size", PEER, "ggufpress", "Ratio", *TEXTS]
    click.echo(f"| {' | '.join(titles)} |\n| --- | --- | --- |{' ---: |' * (len(titles) - 3)}")
    print_rows(results)
    plot(results, work / "quality.svg")


if __name__ == "__main__":
    main()
