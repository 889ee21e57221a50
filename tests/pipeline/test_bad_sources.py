"""A source or a machine that is out of the ordinary ends in a message, and harms no other model."""

import json
import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.source_text import open_request_tokenizer
from ggufpress.recipes.options import Options
from ggufpress.text import reference
from ggufpress.text.engines import regex_trial
from ggufpress.text.engines.ranks import BYTES_ONLY, split_step
from ggufpress.text.samples import natural_texts
from support.parts import GPT2, MINILM
from support.press import GGUFPRESS, UNPROVED, run, run_json
from support.small_source import edit_json

pytestmark = pytest.mark.usefixtures("bare_machine")


@pytest.mark.parametrize("pattern", [r"(\w+\s?)+$|\s+|.", r"(?:.|.){1,20}[^\s\S]|\s+|\S+"])
def test_a_regex_that_runs_away_fails_its_own_model_alone(source, pattern, monkeypatch):
    monkeypatch.setattr(regex_trial, "SECONDS", 3)
    shutil.copytree(source, "bad")
    edit_json(
        Path("bad/tokenizer.json"),
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split_step(pattern), BYTES_ONLY]},
    )
    Path("recipes").mkdir()
    for name in ("bad", "small"):
        Path(f"recipes/{name}.toml").write_text(f'source = "../{name}"\ndestination.to = "out/{name}"')
    survey = run_json("republish", "--dry-run", expect=3)
    assert [task["recipe"] for task in survey["stale"]] == ["small"]
    assert survey["failed"][0]["error"].startswith("tokenizer.json is not a usable tokenizer")


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_deep_nesting_and_a_name_with_capitals_are_refused_by_name(source, name):
    edit_json(source / name, deep=json.loads("[" * 600 + "]" * 600))
    assert f"{name} is nested too deeply" in run("check", source, expect=3).stderr
    (source / name).rename(source / name.replace("json", "JSON"))
    assert f"Rename it to {name}" in run("check", source, expect=3).stderr


def test_too_many_tokens_are_refused_before_a_header_is_written(source):
    edit_json(source / "config.json", vocab_size=1_900_000)
    said = run("build", source, "--vocab-only", expect=3).stderr
    assert "1,900,000 tokens" in said and "Choosing" not in said


@pytest.mark.parametrize("model", [GPT2, MINILM, "google/flan-t5-small"])
def test_a_long_text_gets_the_same_ids_in_pieces(model, monkeypatch):
    text = "\n".join(natural_texts().values()) + "a" * 9000 + " end"
    with open_request_tokenizer(resolve(model, Options())) as tokenizer:
        whole = tokenizer.encode(["short", text], add_special=True)
        monkeypatch.setattr(reference, "LONG_TEXT", 3000)
        sizes, encode = [], tokenizer.engine.encode
        monkeypatch.setattr(
            tokenizer.engine,
            "encode",
            lambda texts, parse: sizes.extend(map(len, texts)) or encode(texts, parse),
        )
        assert tokenizer.encode(["short", text], add_special=True) == whole
    assert max(sizes) < len(text) / 2


def test_a_name_with_accents_in_the_c_locale(source):
    Path("r.toml").write_text('source = "small"\nname = "Café"', encoding="utf-8")
    c_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([GGUFPRESS, "convert", "r.toml", "--vocab-only"], env=c_locale, check=True)
    assert Path("dist/r/Café-vocab.gguf").is_file()


def test_a_failed_write_names_its_place_and_the_option_that_moves_it(source):
    def advice(most_bytes, *arguments):
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        command = [GGUFPRESS, *arguments, "small", "--quant", "F32", *UNPROVED]
        done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
        assert done.returncode == 4, done.stderr
        return done.stderr

    assert "with TMPDIR" in advice(5000, "convert")
    subprocess.run([GGUFPRESS, "publish", "small", "--quant", "F32", *UNPROVED, "--to", "first"], check=True)
    said = advice(Path("first/small-F32.gguf").stat().st_size - 1, "publish", "--to", "second")
    assert "with --to" in said and "second/" in said
