"""`publish` of the short ladder with all defaults, beside the same steps with llama.cpp's tools.

The peer converts, computes a matrix from as many tokens, quantizes, and measures each quant's KL on as many
tokens. It proves nothing else, and has ggml's rounding.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
from costs import THREADS, against, print_table, run
from huggingface_hub import snapshot_download

from ggufpress.formats.imatrix import read_imatrix
from ggufpress.formats.quants import LADDERS
from ggufpress.measure.texts import builtin_prose, builtin_text
from ggufpress.recipes.quant_tables import PUBLISHED_TOKENS

GGUFPRESS = Path(sys.executable).with_name("ggufpress")
CONVERTER = Path(".cache/llama.cpp/convert_hf_to_gguf.py")
WINDOW = 512


def peer_seconds(source: str, chunks: int, work: Path) -> float:
    wide, quant, matrix, text = (work / name for name in ("wide.gguf", "quant.gguf", "m.gguf", "text.txt"))
    text.write_text((builtin_prose() + builtin_text("essays.txt")) * 40, encoding="utf-8")
    common = ["--threads", THREADS, "--ctx-size", WINDOW, "--file", text]
    scoring = [*common, "--chunks", PUBLISHED_TOKENS // WINDOW, "--kl-divergence-base", work / "logits"]
    commands = [
        [sys.executable, CONVERTER, source, "--outfile", wide],
        ["llama-imatrix", "--model", wide, *common, "--chunks", chunks, "--no-ppl", "--output", matrix],
        ["llama-perplexity", "--model", wide, *scoring],
    ]
    for name in LADDERS["SHORT"].split():
        commands.append(["llama-quantize", "--imatrix", matrix, wide, quant, name, THREADS])
        commands.append(["llama-perplexity", "--model", quant, *scoring, "--kl-divergence"])
    return sum(run(command).cpu for command in commands)


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
def main(model: str) -> None:
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.md", "*.jinja", "*.safetensors"])
    with tempfile.TemporaryDirectory(prefix="ggufpress-bench-") as folder:
        work = Path(folder)
        publish = [GGUFPRESS, "publish", model, "--quant=short", f"--threads={THREADS}"]
        publish += ["--out", work / "out", "--to", work / "published"]
        first, again = run(publish), run(publish)
        chunks = read_imatrix(next((work / "published").glob("*-imatrix.gguf"))).chunk_count
        template = json.loads(Path(source, "tokenizer_config.json").read_text())["chat_template"]
        (work / "new.jinja").write_text("{# A new template. #}" + template)
        templated = run([*publish, "--chat-template", work / "new.jinja"])
        rows = [
            against("`publish` of the short ladder", peer_seconds(source, chunks, work), first.cpu),
            ("The same again, with nothing changed", "", f"{again.cpu:.1f} s", ""),
            ("A new template", "", f"{templated.cpu:.0f} s", f"{templated.cpu / first.cpu:.0%} of the first"),
        ]
    print_table((model, "llama.cpp", "ggufpress", "Ratio"), rows)


if __name__ == "__main__":
    main()
