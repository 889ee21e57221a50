"""Right files that others' tools made: llama.cpp's converter, llama-imatrix, llama-quantize and peft.

A gate that fails everything would catch every fault, so each of these must pass `validate`.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

import click

from ggufpress import pipeline
from ggufpress.formats.header import u32
from ggufpress.formats.vocab import id_key
from ggufpress.text.samples import natural_texts
from support.adapters import save_adapter
from support.parts import MINILM, SMOLLM2, hub_folder, llama_cpp_tree
from support.press import rewritten
from support.tiny_models import rope, tiny_model

PLAIN_QUANTS = ("Q8_0", "Q6_K", "Q5_0", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")
MATRIX_QUANTS = ("Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_XS", "IQ1_M")
MERGED_QUANTS = ("F16", "Q8_0", "Q4_K_M")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

# Makes a file in a folder, and gives it with its source.
Maker = Callable[[Path], tuple[Path, Path]]


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr[-500:]}")


def converted(source: Path, folder: Path) -> Path:
    path = folder / f"{source.name}-F16.gguf"
    if not path.exists():
        run(
            sys.executable,
            llama_cpp_tree() / "convert_hf_to_gguf.py",
            source,
            "--outtype=f16",
            "--outfile",
            path,
        )
    return path


def quantized(source: Path, folder: Path, quant: str, *, with_matrix: bool = False) -> Path:
    wide, options = converted(source, folder), []
    if quant == "F16":
        return wide
    if with_matrix:
        options = ["--imatrix", folder / f"{source.name}.imatrix.gguf"]
        if not options[1].exists():
            (folder / "text.txt").write_text("\n\n".join(natural_texts().values()))
            run(
                "llama-imatrix",
                "-m",
                wide,
                "-f",
                folder / "text.txt",
                "-o",
                options[1],
                "--chunks",
                8,
                "--no-ppl",
            )
    run("llama-quantize", *options, wide, folder / f"model-{quant}.gguf", quant)
    return folder / f"model-{quant}.gguf"


def of_real_model(repo: str, quant: str, with_matrix: bool, folder: Path) -> tuple[Path, Path]:
    return quantized(hub_folder(repo), folder, quant, with_matrix=with_matrix), hub_folder(repo)


def of_repaired_embedder(quant: str, folder: Path) -> tuple[Path, Path]:
    """As llama.cpp's converter writes it, the file decodes with other spaces than the source, and fails."""
    path, source = of_real_model(MINILM, quant, False, folder)
    pipeline.repair(path, source=source, out=folder / f"repaired-{quant}")
    return folder / f"repaired-{quant}" / path.name, source


def with_tokenizer(source: Path) -> Path:
    """llama.cpp's converter takes only the tokenizers that it knows."""
    for name in TOKENIZER_FILES:
        (source / name).write_bytes((hub_folder(SMOLLM2) / name).read_bytes())
    return source


def merged_by_peft(quant: str, folder: Path) -> tuple[Path, Path]:
    if not (folder / "merged").exists():
        adapted = save_adapter(hub_folder(SMOLLM2), folder / "adapter", lora_alpha=1)
        adapted.merge_and_unload().save_pretrained(folder / "merged")
    return quantized(with_tokenizer(folder / "merged"), folder, quant), folder / "adapter"


def with_other_padding(folder: Path) -> tuple[Path, Path]:
    path = quantized(hub_folder(SMOLLM2), folder, "Q8_0")
    path.write_bytes(rewritten(path, {id_key("pad"): u32(0)}))
    return path, hub_folder(SMOLLM2)


def of_tiny_model(family: str, settings: dict[str, object], folder: Path) -> tuple[Path, Path]:
    tiny_model(family, vocab_size=49152, **settings).save_pretrained(folder / family)
    return converted(with_tokenizer(folder / family), folder), folder / family


def makers() -> Iterator[tuple[str, Maker]]:
    for quant in ("F16", *PLAIN_QUANTS):
        yield f"SmolLM2 {quant}", partial(of_real_model, SMOLLM2, quant, False)
    for quant in MATRIX_QUANTS:
        yield f"SmolLM2 {quant}, with a matrix", partial(of_real_model, SMOLLM2, quant, True)
    for quant in ("F16", "Q8_0", "Q4_K_M"):
        yield f"MiniLM {quant}, with its header repaired", partial(of_repaired_embedder, quant)
    for quant in MERGED_QUANTS:
        yield f"peft's merge, {quant}", partial(merged_by_peft, quant)
    yield "SmolLM2 with another padding id", with_other_padding
    sections = rope(rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    as_published = {"head_dim": 128, "max_position_embeddings": 262144, **sections}
    yield "a tiny Qwen3-VL", partial(of_tiny_model, "qwen3_vl_text", as_published)
    yield "a tiny Qwen3-MoE", partial(of_tiny_model, "qwen3_moe", {})


@click.command()
@click.option("--sample", type=int, help="Draw so many of the files.")
@click.option("--only", default="", help="Those whose names hold this.")
@click.option("--seed", type=int, default=0)
def main(sample: int | None, only: str, seed: int) -> None:
    chosen = [(name, make) for name, make in makers() if only in name]
    chosen = Random(seed).sample(chosen, sample) if sample else chosen
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, make in chosen:
            report = pipeline.validate(*make(Path(folder)))
            quality = next(check.figures for check in report.checks if check.name == "quality")
            figures = {
                key: quality[key] for key in ("kl", "cosine", "right_quant", "bound") if key in quality
            }
            click.echo(f"{'passed' if report.passed else 'FAILED'}  {name}  {figures or ''}")
            for check in report.failures:
                click.echo(f"    {check.name}: {check.summary}")
            failed += not report.passed
    click.echo(f"{len(chosen) - failed} of {len(chosen)} right files passed.")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
