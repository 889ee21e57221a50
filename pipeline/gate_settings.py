"""How far the gate goes for one command: its probes, its tokens and its memory."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import psutil

from ..core.errors import UsageError
from ..recipes.options import Options
from ..recipes.quant_tables import PUBLISHED_TOKENS
from ..recipes.schema import Recipe
from ..text.rows.texts import user_text
from ..validate.vocab.probes import ProbeOptions

MEMORY_SHARE = 0.75


@dataclass(frozen=True)
class GateSettings:
    probes: ProbeOptions
    memory: int
    quality_tokens: int
    # Whether the user chose `quality_tokens`. If not, a verdict on more tokens is good enough too.
    sets_depth: bool


def gate_settings(recipe: Recipe, options: Options, *, publishing: bool) -> GateSettings:
    corpus = corpus_texts(options.corpus) if options.corpus else ()
    probes = ProbeOptions(options.seed, corpus, bool(options.deep), threads=options.thread_count)
    memory = recipe.memory or options.machine_memory or psutil.virtual_memory().total * MEMORY_SHARE
    sets_depth = "tokens" in recipe.quality.model_fields_set
    tokens = recipe.quality.tokens
    if publishing and not sets_depth:
        tokens = PUBLISHED_TOKENS
    return GateSettings(probes, int(memory), tokens, sets_depth)


def corpus_texts(path: Path) -> tuple[str, ...]:
    """Each line alone, and each paragraph whole."""
    lines = user_text(path, None).split("\n")
    texts = list(lines)
    for _, paragraph in groupby(lines, key=lambda line: not line.strip()):
        texts.append("\n".join(paragraph))
    distinct = tuple(text for text in dict.fromkeys(texts) if text.strip())
    if not distinct:
        raise UsageError(f"The corpus {path} is empty.", "Put your own texts in it, one or more to a line.")
    return distinct
