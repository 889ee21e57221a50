"""`publish` of the short ladder with all defaults, beside the same steps with llama.cpp's tools.

The peer converts, computes a matrix from as many tokens, quantizes, and measures each quant's KL on as many
tokens. It proves nothing else, and has ggml's rounding.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
from costs import THREADS, against, print_table, run
from huggingface_hub import snapshot_download

from ggufpress.convert.quantize.kernels.storage import kernel_root
from ggufpress.formats.imatrix import read_imatrix
from ggufpress.formats.quants import LADDERS
from ggufpress.measure.texts import builtin_prose, builtin_text
from ggufpress.recipes.quant_tables import PUBLISHED_TOKENS

GGUFPRESS = Path(sys.executable).with_name("ggufpress")
CONVERTER = Path(".cache/llama.cpp/convert_hf_to_gguf.py")
WINDOW = 512


def peer_seconds(source: str, chunks: int, work: Path) -> dict[str, float]:
    """By program."""
    wide, quant, matrix, text = (work / name for name in ("wide.gguf", "quant.gguf", "m.gguf", "text.txt"))
    text.write_text((builtin_prose() + builtin_text("essays.txt")) * 40, encoding="utf-8")
    common = ["--threads", THREADS, "--ctx-size", WINDOW, "--file", text]
    scoring = [*common, "--chunks", PUBLISHED_TOKENS // WINDOW, "--kl-divergence-base", work / "logits"]
    seconds = Counter({"the converter": run([sys.executable, CONVERTER, source, "--outfile", wide]).cpu})
    commands = [
        ["llama-imatrix", "--model", wide, *common, "--chunks", chunks, "--no-ppl", "--output", matrix],
        ["llama-perplexity", "--model", wide, *scoring],
    ]
    for name in LADDERS["SHORT"].split():
        commands.append(["llama-quantize", "--imatrix", matrix, wide, quant, name, THREADS])
        commands.append(["llama-perplexity", "--model", quant, *scoring, "--kl-divergence"])
    for command in commands:
        cost = run(command).cpu
        click.echo(f"{cost:.0f} s", err=True)
        seconds[command[0]] += cost
    return dict(seconds)


def measure(model: str, work: Path) -> None:
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.md", "*.jinja", "*.safetensors"])
    publish = [GGUFPRESS, "publish", model, "--quant=short", f"--threads={THREADS}"]
    publish += ["--out", work / "out", "--to", work / "published"]
    # Only the kernels are kept from earlier runs.
    caches = {"GGUFPRESS_CACHE": work / "cache", "NUMBA_CACHE_DIR": kernel_root()}
    first, again = run(publish, **caches), run(publish, **caches)
    click.echo(f"{first.cpu:.0f} s", err=True)
    chunks = read_imatrix(next((work / "published").glob("*-imatrix.gguf"))).chunk_count
    template = json.loads(Path(source, "tokenizer_config.json").read_text())["chat_template"]
    (work / "new.jinja").write_text("{# A new template. #}" + template)
    templated = run([*publish, "--chat-template", work / "new.jinja"], **caches)
    peer = peer_seconds(source, chunks, work)
    rows = [
        against("`publish` of the short ladder", sum(peer.values()), first.cpu),
        *((f"Of that, {program}", f"{seconds:.0f} s", "", "") for program, seconds in peer.items()),
        ("Its serial share", "", f"{first.serial_share:.0%}", ""),
        ("The same again, with nothing changed", "", f"{again.cpu:.1f} s", ""),
        ("A new template", "", f"{templated.cpu:.0f} s", f"{templated.cpu / first.cpu:.1%} of the first"),
    ]
    print_table((model, "llama.cpp", "ggufpress", "Ratio"), rows)


@click.command()
@click.argument("model", default="allenai/OLMo-2-0425-1B-Instruct")
@click.option("--work", type=click.Path(path_type=Path), help="A new folder that keeps the files.")
def main(model: str, work: Path | None) -> None:
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
        if work:
            work.mkdir()
        measure(model, work or Path(folder))


if __name__ == "__main__":
    main()
