"""`count` against a loop over transformers' `apply_chat_template`, on the same chats."""

import io
import json
import os
import random
import resource
import statistics
import time
from pathlib import Path

import click
from transformers import PreTrainedTokenizerFast

from ggufpress.pipeline import count
from ggufpress.pipeline.request import resolve
from ggufpress.recipes.options import Options

TEXTS = Path(__file__).parents[1] / "text" / "texts"
TARGET = 2


def make_chats(number):
    """One to three questions a chat, cut at random from prose and code, so that hardly any text repeats."""
    rng = random.Random(0)
    words = " ".join(path.read_text() for path in sorted(TEXTS.glob("*.txt"))).split(" ")

    def message(role, most):
        start = rng.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start : start + rng.randint(3, most)])}

    def chat():
        turns = [m for _ in range(rng.randint(0, 2)) for m in (message("user", 30), message("assistant", 60))]
        return [*[message("system", 20)] * rng.randint(0, 1), *turns, message("user", 30)]

    return [chat() for _ in range(number)]


def loop(source, text):
    files = resolve(source, Options()).checkpoint.files
    for name in ("chat_template.jinja", "tokenizer_config.json", "tokenizer.json"):
        if name in files.sizes:
            folder = files.fetch(name).parent
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    chats = (json.loads(line)["messages"] for line in text.split("\n"))
    return [
        len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats
    ]


def ggufpress(source, text):
    return [row.prompt_tokens for row in count(source, io.StringIO(text)).rows]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@click.command(help=__doc__)
@click.option("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--chats", default=100_000, show_default=True)
@click.option("--runs", default=3, show_default=True)
def main(source, chats, runs):
    text = "\n".join(json.dumps({"messages": chat}) for chat in make_chats(chats))
    times, counts = {loop: [], ggufpress: []}, {}
    for _ in range(runs):
        for way, taken in times.items():
            start = time.perf_counter(), cpu_seconds()
            counts[way] = way(source, text)
            taken.append((time.perf_counter() - start[0], cpu_seconds() - start[1]))
    if counts[loop] != counts[ggufpress]:
        raise click.ClickException("The counts differ.")
    print(f"{chats:,} chats, {sum(counts[loop]):,} tokens, {os.cpu_count()} cores, median of {runs}")
    wall = {way: statistics.median(seconds for seconds, _ in taken) for way, taken in times.items()}
    for way, taken in times.items():
        cpu = statistics.median(seconds for _, seconds in taken)
        print(f"{way.__name__:10} {wall[way]:6.1f} s  ({cpu:.1f} s of CPU)")
    print(f"{wall[loop] / wall[ggufpress]:.2f} times as fast; the target is {TARGET}")


if __name__ == "__main__":
    main()
