"""Time the loading, choosing and gating of a vocabulary: by default Qwen 2's, of about 150,000 tokens."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
from gguf.constants import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers

from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.formats import vocab as keys
from ggufpress.formats.header_reader import read_header

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support.trained import save, splitter  # noqa: E402
from support.vocabs import copy_with_class, failures, open_vocab  # noqa: E402

TARGET_SECONDS = 15


def write_qwen2(folder):
    """Qwen 2's tokenizer.json, made from the copy of its vocabulary in llama.cpp's source."""
    header = read_header(ROOT / ".cache" / "llama.cpp" / "models" / "ggml-vocab-qwen2.gguf")
    typed = list(zip(header.get(keys.TOKENS), header.get(keys.TYPES), strict=True))
    plain = {token: token_id for token_id, (token, kind) in enumerate(typed) if kind == TokenType.NORMAL}
    tokenizer = Tokenizer(models.BPE(plain, [tuple(merge.split(" ")) for merge in header.get(keys.MERGES)]))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = splitter(*BY_NAME["qwen2"].patterns)
    tokenizer.add_special_tokens([token for token, kind in typed if kind == TokenType.CONTROL])
    save(tokenizer, folder)


def run(folder, trusted):
    """The vocabulary's size, the seconds on the clock, and the processor seconds with those of children."""
    start, used = time.perf_counter(), sum(os.times()[:4])
    with open_vocab(folder, folder, trusted) as vocab:
        failed = failures(vocab.check(vocab.choose().metadata))
    if failed:
        raise click.ClickException(f"The gate failed: {', '.join(failed)}.")
    return len(vocab.tokenizer.definition.tokens), time.perf_counter() - start, sum(os.times()[:4]) - used


@click.command(help=__doc__)
@click.argument("tokenizer", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", default=3, show_default=True)
def main(tokenizer, runs):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        trusted = copy_with_class(tokenizer, folder) if tokenizer else write_qwen2(folder)
        size, wall, cpu = map(
            statistics.median, zip(*(run(folder, trusted) for _ in range(runs)), strict=True)
        )
    print(f"{size:,.0f} tokens on {os.cpu_count()} cores: {wall:.1f} s ({cpu:.1f} processor seconds)")
    print(f"That is the median of {runs}. The target is {TARGET_SECONDS} s for 150,000 tokens.")
    sys.exit(wall >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
