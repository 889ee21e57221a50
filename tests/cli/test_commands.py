import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import click
import pytest

from ggufpress.cli.main import main
from ggufpress.formats.header import Header, encode_header, string
from support.parts import ROOT
from support.press import GGUFPRESS, run, run_json


@pytest.mark.parametrize("name", main.commands)
def test_every_command_has_json_and_an_example_that_parses(name):
    command = main.commands[name]
    text = run(name, "--help").stdout
    examples = [
        line.split()[2:] for line in text.splitlines() if line.strip().startswith(f"ggufpress {name}")
    ]
    assert examples and "--json" in text
    for arguments in examples:
        command.make_context(name, arguments, parent=click.Context(main))


def test_help_imports_no_stage():
    script = "import sys, ggufpress.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydantic", "huggingface_hub", "rich"} & set(modules)


def test_version():
    assert run("--version").stdout == f"ggufpress {version('ggufpress')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("bui", "build"), ("build smollm2", "smollm2-135m-instruct"), ("build x --quant q6", "Q6_K")],
)
def test_shell_completion(typed, offered):
    words = {"COMP_WORDS": f"ggufpress {typed}", "COMP_CWORD": str(len(typed.split()))}
    reply = subprocess.check_output(
        [GGUFPRESS], env=os.environ | words | {"_GGUFPRESS_COMPLETE": "bash_complete"}, text=True
    )
    assert reply.split() == [f"plain,{offered}"]


def test_init_writes_a_recipe_that_list_shows_and_never_replaces_one(source, tmp_path):
    assert run_json("init", source, "--quant", "q5_k_m")["path"] == "recipes/small.toml"
    listed = {recipe["name"]: recipe for recipe in run_json("list")["recipes"]}
    assert (listed["small"]["source"], listed["small"]["quants"]) == ("../small", ["Q5_K_M"])
    assert listed["gpt2"]["source"] == "openai-community/gpt2"
    assert "exists already" in run("init", source, expect=2).stderr


def test_inspect_shows_untrusted_text_as_text(tmp_path):
    path = tmp_path / "x.gguf"
    path.write_bytes(
        encode_header(
            Header({"general.name": string("[red]a\x1b[2J\udcff"), "t": string(list("abcdefghij"))})
        )
    )
    assert r"[red]a\x1b[2J\xff" in run("inspect", path).stdout
    assert run_json("inspect", path)["metadata"]["t"]["length"] == 10
    path.write_text("hello")
    assert "x.gguf is not a readable GGUF file" in run("inspect", path, expect=3).stderr


def test_count_prints_every_row_that_it_can(source):
    rows = '{"prompt": " the the"}\n\n{"token_ids": [1, 2, 3]}\n'
    assert (
        "line 3: 3 tokens, over 2"
        in run("count", source, "-", "--max-tokens", 2, stdin=rows, expect=1).stdout
    )
    result = run("count", source, "-", stdin=rows + "{oops\n", expect=2)
    assert "2 of 3 rows counted" in result.stdout and "line 4" in result.stderr


def test_a_terminal_gets_progress_bars(source):
    leader, follower = pty.openpty()
    with subprocess.Popen(
        [GGUFPRESS, "convert", source],
        stderr=follower,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm"},
    ):
        os.close(follower)
        shown = b""
        with suppress(OSError):  # On Linux, that is how a terminal says that it was closed.
            while piece := os.read(leader, 65536):
                shown += piece
    os.close(leader)
    assert "━".encode() in shown and b"headers..." not in shown


def test_make_gets_llama_cpp_once_and_only_where_it_is_needed(tmp_path):
    def set_ups(*arguments):
        command = ["make", "--dry-run", f"VENV={tmp_path}/venv", "RUNTIME=", *arguments]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        return [line.partition("set_up")[2].split()[:-1] for line in lines if "cli.set_up" in line]

    assert set_ups("gpt2", "WHEELS=yes") == [["--fetch", "gpt2"]]
    assert set_ups("publish-gpt2", "WHEELS=") == [["gpt2"]]
    assert set_ups("test", "WHEELS=yes") == [[]]
    assert set_ups("gpt2", "RUNTIME=own") == []


def test_make_alone_lists_the_recipes():
    assert "\n  smollm2-135m-instruct\n" in subprocess.check_output(["make"], cwd=ROOT, text=True)
