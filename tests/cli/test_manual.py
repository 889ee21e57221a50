"""The manual's examples. Those that name GPT-2 run on a small model of that name on a loopback Hub."""

import re
import runpy
import tomllib
from pathlib import Path
from typing import get_args

import click
import pytest
from pydantic import BaseModel

from ggufpress.cli.main import main
from ggufpress.convert.mapping.families import supported_architectures
from ggufpress.formats.manifest import Guide, Manifest
from ggufpress.formats.ollama import OllamaSettings
from ggufpress.formats.sampling import SETTINGS
from ggufpress.hub.card_files import QuantRow
from ggufpress.hub.card_layout import PLACEHOLDERS, SECTIONS
from ggufpress.recipes.reader import parse_recipe
from ggufpress.recipes.schema import Recipe
from ggufpress.validate.gate import CHECKS
from support.manual import PAGES, blocks, commands
from support.parts import GPT2, ROOT
from support.press import rewritten, run
from support.proofs import in_this_process


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses_every_recipe_is_valid_and_every_link_leads_somewhere(page):
    for name, *arguments in commands(page):
        main.commands[name].make_context(name, arguments, parent=click.Context(main))
    for block in blocks(page, "toml"):
        parse_recipe({"source": "a/b"} | tomllib.loads(block), page)
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")
    ):
        text = (PAGES[page].parent / (target or page)).read_text(encoding="utf-8")
        headings = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall("^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_the_examples_run_in_the_order_of_the_manual(hub, source):
    hub.put(GPT2, source)
    with in_this_process():
        for page in ("README.md", "commands.md", "publishing.md"):
            for arguments in commands(page):
                run(*arguments)
        [script] = blocks("api.md", "python")
        exec(script, {})
        assert Path("published/gpt2-Q8_0.gguf").is_file()

        with Path("recipes/gpt2.toml").open("a") as recipe:
            recipe.write('[destination]\nto = "hf://you/gpt2-GGUF"\n')
        assert all("1 current" in run(*arguments).stdout for arguments in commands("maintaining.md"))

    faulty = rewritten(Path("dist/gpt2/gpt2-Q8_0.gguf"), {"tokenizer.ggml.pre": None})
    hub.put("you/gpt2-GGUF", {"manifest.json": None, "gpt2-Q8_0.gguf": faulty})
    audit, *repairs = commands("audit-and-repair.md")
    assert "\nrepair  hf://you/gpt2-GGUF/gpt2-Q8_0.gguf" in run(*audit, expect=1).stdout
    assert all("tokenizer.ggml.pre  (absent)" in run(*repair).stdout for repair in repairs)
    assert "\nleave " in run(*audit).stdout


def test_the_ladder_is_published_and_then_current(hub, source):
    hub.put(GPT2, source)
    Path("recipes").mkdir()
    recipe, added_line = blocks("ladder-in-ci.md", "toml")
    check, publish, watch, republish = commands("ladder-in-ci.md")
    *_, shown_by_watch, shown_by_republish = blocks("ladder-in-ci.md", "text")
    Path("recipes/mine.toml").write_text(recipe)
    assert "Disk to publish" in run(*check).stdout
    with in_this_process():
        run(*publish)
    assert sum(name.endswith(".gguf") for name in hub.repos["you/gpt2-GGUF"].files) == 5
    Path("recipes/mine.toml").write_text(recipe + added_line)
    assert run(*watch).stdout == shown_by_watch
    assert run(*republish).stdout.endswith(shown_by_republish)
    assert "1 current" in run(*watch).stdout


def text_of(*pages):
    return "".join(PAGES[page].read_text(encoding="utf-8") for page in pages or PAGES)


def named(text):
    return {word for span in re.findall(r"`+([^`]+)`+", text) for word in re.findall(r"[\w-]+", span)}


def keys_of(model):
    for name, field in model.model_fields.items():
        yield field.alias or name
        for inner in (field.annotation, *get_args(field.annotation)):
            if (
                isinstance(inner, type)
                and issubclass(inner, BaseModel)
                and inner not in (OllamaSettings, Guide)
            ):
                yield from keys_of(inner)


OPTIONS = {
    name
    for command in main.commands.values()
    for each in command.params
    for name in each.opts
    if name[0] == "-"
}


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        (CHECKS, ["gate.md"]),
        ([*main.commands, *OPTIONS], ["commands.md"]),
        (
            [*keys_of(Recipe)],
            ["recipes.md"],
        ),
        ([*keys_of(Manifest)], ["formats.md"]),
        ([*PLACEHOLDERS, *SECTIONS, *QuantRow.__annotations__], ["cards.md"]),
        (SETTINGS, ["fixing-a-release.md"]),
    ],
)
def test_the_reference_names_all_that_the_code_has(names, pages):
    assert sorted({*names} - named(text_of(*pages))) == []


def test_every_option_in_the_manual_exists():
    of_others = (
        "--help --lora --spm-infill --tensor-type-file --parse-special --kl-divergence --nthreads --share "
        "--probes --spec-type"
    )
    assert set(re.findall(r"--[a-z][\w-]+", text_of())) - OPTIONS - {*of_others.split()} == set()


def test_troubleshooting_quotes_messages_that_exist():
    folders = ("convert", "hub", "pipeline", "validate")
    code = "".join(
        path.read_text(encoding="utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")
    )
    quoted = re.findall(r"^\| `(.*?)`", text_of("troubleshooting.md"), re.MULTILINE)
    assert quoted and [message for message in quoted if message not in code] == []


def test_the_generated_tables_are_current():
    tables = runpy.run_path(str(ROOT / "docs" / "tables.py"))
    for path, text in tables["current_pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_each_type_that_is_listed_as_mapped_by_ggufpress_has_a_family():
    [listed] = re.findall(r"- ([^:]*): mapped by\s+ggufpress", text_of("coverage.md"))
    families = {name.replace("-", "_").removesuffix("_text") for name in named(listed)}
    assert len(families) > 30 and families <= {*supported_architectures()}
