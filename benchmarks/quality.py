"""KL against size, beside llama-quantize with the same importance matrix, as llama-perplexity scores both.

Calibration is sampled from the model, so neither side has seen the texts that are scored.
"""

import json
import operator
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import click
import matplotlib
from matplotlib.figure import Figure

from ggufpress.core.sizes import human_size
from ggufpress.measure.texts import builtin_chats, builtin_prose, builtin_text
from ggufpress.pipeline.commands.build import convert
from ggufpress.recipes.options import Options

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
)
QUANTS = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M")
PEER = "llama-quantize"
COLOURS = {PEER: "#777777", "Compensated": "#1d5fbf", "Fitted": "#d9730d"}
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
    common += ("--threads", Options().thread_count)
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


def measure(model: str, folder: Path, quants: Sequence[str], chunks: int, fit: bool) -> list[Result]:
    names = {(quant, "Compensated"): quant for quant in quants}
    if fit:
        names |= {(quant, "Fitted"): f"{quant}_FIT" for quant in quants}
    manifest = convert(model, quants=[*names.values(), "F32"], rounding="compensated", out=folder)
    files = {key: folder / manifest.of_quant(name)[0].name for key, name in names.items()}
    baseline, [matrix] = folder / manifest.of_quant("F32")[0].name, folder.glob("*-imatrix.gguf")
    for quant in quants:
        files[quant, PEER] = folder / f"theirs-{quant}.gguf"
        program("llama-quantize", "--imatrix", matrix, baseline, files[quant, PEER], quant)
    kl = divergences(baseline, list(files.values()), chunks)
    return [Result(manifest.name, *key, path.stat().st_size, kl[path]) for key, path in files.items()]


def print_rows(results: Sequence[Result]) -> None:
    peers = {result.quant: result for result in results if result.maker == PEER}
    for ours in (result for result in results if result.maker != PEER):
        peer = peers[ours.quant]
        ratios = [fmean(ours.kl) / fmean(peer.kl), *map(operator.truediv, ours.kl, peer.kl)]
        sizes = " / ".join(dict.fromkeys(human_size(side.size) for side in (peer, ours)))
        cells = [ours.model, ours.quant, ours.maker, sizes, f"{fmean(peer.kl):.3g}", f"{fmean(ours.kl):.3g}"]
        click.echo(f"| {' | '.join([*cells, *(f'{ratio:.2f}' for ratio in ratios)])} |")


def plot(results: Sequence[Result], path: Path) -> None:
    models = list(dict.fromkeys(result.model for result in results))
    figure = Figure(figsize=(3.4 * len(models), 3.2), layout="constrained")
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
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


@click.command()
@click.argument("models", nargs=-1)
@click.option("--quant", "quants", multiple=True, default=QUANTS)
@click.option("--fit/--no-fit", default=True, help="Also choose the types, for the size of each quant.")
@click.option("--chunks", type=int, default=2, help="Windows of 512 tokens from each text.")
@click.option("--work", type=click.Path(path_type=Path), default=".cache/quality", help="Gets the plot too.")
def main(models: Sequence[str], quants: Sequence[str], fit: bool, chunks: int, work: Path) -> None:
    titles = ["Model", "Quant", "Ours", "Size", PEER, "ggufpress", "Ratio", *TEXTS]
    click.echo(f"| {' | '.join(titles)} |\n| --- | --- | --- |{' ---: |' * (len(titles) - 3)}")
    results = []
    for model in models or MODELS:
        measured = measure(model, work / Path(model).name, quants, chunks, fit)
        print_rows(measured)
        results += measured
    (work / "results.json").write_text(json.dumps(list(map(asdict, results))))
    plot(results, work / "quality.svg")


if __name__ == "__main__":
    main()
