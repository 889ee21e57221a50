"""The manual's examples. Those that name GPT-2 run on a small model of that name on a loopback Hub."""

import re
import shlex
import tomllib
from pathlib import Path

import click
import pytest

from ggufpress.cli.main import main
from ggufpress.recipes.reader import parse_recipe
from support.parts import GPT2, ROOT
from support.press import rewritten, run
from support.proofs import in_this_process

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ggufpress ")]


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
    audit, *repairs = commands("existing-repositories.md")
    for arguments, code in [(audit, 1), *((repair, 0) for repair in repairs), (audit, 0)]:
        run(*arguments, expect=code)
