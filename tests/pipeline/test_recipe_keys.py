"""Each key of a recipe declares what it makes stale, and a change to it makes that stale."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pytest

from ggufpress.pipeline.release.artifact import wanted_artifacts
from ggufpress.pipeline.release.inputs import card_input, file_inputs, verdict_inputs
from ggufpress.pipeline.request import resolve
from ggufpress.recipes.options import Options
from ggufpress.recipes.schema import Recipe
from ggufpress.recipes.table import Stale, declared_keys

USUAL = {"source": "small", "quants": ["Q4_0"], "imatrix": {"calibration": "a.txt"}}
CHANGES = {
    "name": "other",
    "mixes": {"OWN": {"base": "Q4_0", "types": {"ffn": "Q8_0"}}},
    "rounding": "best",
    "split_size": "1G",
    "bare_first_shard": True,
    "memory": "1G",
    "card.text": "Words.",
    "card.license": "apache-2.0",
    "card.base_model": "lab/base",
    "metadata": {"custom.note": "Words."},
    "tokenizer": {"pre": "gpt-2"},
    "chat": {"stop_tokens": ["<|im_start|>"]},
    "infill": {"order": "suffix-first"},
    "imatrix.calibration": "b.txt",
    "imatrix.chunk_tokens": 64,
    "imatrix.chunks": 3,
    "imatrix.publish_text": True,
    "quality.text": "b.txt",
    "quality.tokens": 99,
    "quality.max_kl": 1,
    "waivers": {"chat": "A reason."},
}
# These choose the source, the destination, the files or the converter. Tests of whole releases change them.
ELSEWHERE = {
    "source",
    "revision",
    "runtime",
    "quants",
    "destination.to",
    "imatrix.file",
    "draft",
    "llama_cpp.tree",
}
DECLARED = {key: declared for key, declared, _ in declared_keys(Recipe(source="small"))}


def inputs_of(folder, recipe):
    source = replace(resolve(folder, Options()), recipe=recipe)
    [quant] = wanted_artifacts(source)
    return file_inputs(source, quant) | verdict_inputs(source, quant) | {"card": card_input(source, None)}


def changed_inputs(folder, before, after):
    for name in "ab":
        Path(f"{name}.txt").write_text(name)
    old, new = inputs_of(folder, before), inputs_of(folder, after)
    return {name for name in old | new if old.get(name) != new.get(name)}


def test_every_key_declares_what_it_makes_stale():
    assert [key for key, declared in DECLARED.items() if not declared] == []


def test_every_key_that_names_an_existing_input_is_tried_here():
    assert {key for key, declared in DECLARED.items() if declared.hashed_in} - ELSEWHERE == set(CHANGES)


@pytest.mark.parametrize("key", CHANGES)
def test_a_change_reaches_the_input_that_its_key_declares(key, source):
    table, _, name = key.rpartition(".")
    change = {table: USUAL.get(table, {}) | {name: CHANGES[key]}} if table else {name: CHANGES[key]}
    change |= {"quants": ["OWN"]} if key == "mixes" else {}
    changed = changed_inputs(source, Recipe(**USUAL), Recipe(**USUAL | change))
    assert DECLARED[key].hashed_in in changed
    if DECLARED[key].target in ("verdict", "card"):
        assert changed == {DECLARED[key].hashed_in}


@pytest.mark.parametrize(
    ("target", "expected"),
    [("card", {"card"}), ("verdict", {"recipe.new"}), ("header", {"recipe.new", "file"}), ("nothing", set())],
)
def test_a_new_key_needs_only_its_declaration(target, expected, source):
    class Later(Recipe):
        new: Annotated[str, Stale(target)] = ""

    assert changed_inputs(source, Recipe(**USUAL), Later(**USUAL)) == set()
    assert changed_inputs(source, Recipe(**USUAL), Later(**USUAL, new="set")) == expected
