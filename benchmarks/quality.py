"""KL against size, beside llama-quantize with the same importance matrix, as llama-perplexity scores both.

Calibration is sampled from the model, so neither side has seen the texts that are scored.
"""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import click

from ggufpress.core.sizes import human_size
from ggufpress.pipeline.commands.build import convert
from ggufpress.validate.texts import builtin_chats, builtin_prose, builtin_text

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
QUANTS = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M")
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
    for content in TEXTS.values():
        text.write_text(content, encoding="utf-8")
        program("llama-perplexity", *common, "--model", baseline, "--file", text)
        for path in files:
            said = program("llama-perplexity", *common, "--model", path, "--kl-divergence")
            found[path].append(float(re.findall(r"Mean +KLD: +([\d.]+)", said)[0]))
    return found


def measure(model: str, folder: Path, quants: Sequence[str], chunks: int, fit: bool) -> None:
    names = {quant: f"{quant}_FIT" if fit else quant for quant in quants} | {"F32": "F32"}
    manifest = convert(model, quants=list(names.values()), rounding="compensated", out=folder)
    ours = {quant: folder / manifest.of_quant(name)[0].name for quant, name in names.items()}
    theirs = {quant: folder / f"theirs-{quant}.gguf" for quant in quants}
    baseline, [matrix] = ours.pop("F32"), folder.glob("*-imatrix.gguf")
    for quant, path in theirs.items():
        program("llama-quantize", "--imatrix", matrix, baseline, path, quant)
    kl = divergences(baseline, [*ours.values(), *theirs.values()], chunks)
    for quant in quants:
        mine, peer = kl[ours[quant]], kl[theirs[quant]]
        sizes = " / ".join(dict.fromkeys(human_size(side[quant].stat().st_size) for side in (theirs, ours)))
        ratios = [fmean(mine) / fmean(peer), *(one / other for one, other in zip(mine, peer, strict=True))]
        cells = [manifest.name, names[quant], sizes, f"{fmean(peer):.3g}", f"{fmean(mine):.3g}"]
        click.echo(f"| {' | '.join([*cells, *(f'{ratio:.2f}' for ratio in ratios)])} |")


@click.command()
@click.argument("models", nargs=-1)
@click.option("--quant", "quants", multiple=True, default=QUANTS)
@click.option("--fit", is_flag=True, help="Choose the types too, for the size of each quant.")
@click.option("--chunks", type=int, default=2, help="Windows of 512 tokens from each text.")
@click.option("--work", type=click.Path(path_type=Path), default=".cache/quality", help="Kept between runs.")
def main(models: Sequence[str], quants: Sequence[str], fit: bool, chunks: int, work: Path) -> None:
    titles = ["Model", "Quant", "Size", "llama-quantize", "ggufpress", "Ratio", *TEXTS]
    click.echo(f"| {' | '.join(titles)} |\n| --- | --- |{' ---: |' * (len(titles) - 2)}")
    for model in models or MODELS:
        measure(model, work / Path(model).name, quants, chunks, fit)


if __name__ == "__main__":
    main()
