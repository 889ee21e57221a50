import os
import pty
import subprocess
import sys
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
    assert listed["gpt2"]["proved"] == "real weights"
    assert "exists already" in run("init", source, expect=2).stderr


def test_inspect_shows_a_strangers_text_as_text(tmp_path):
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
        while b" in dist" not in shown:
            shown += os.read(leader, 65536)
    os.close(leader)
    assert "━".encode() in shown and b"headers..." not in shown


def test_make_names_a_missing_compiler_before_it_makes_anything(tmp_path):
    result = subprocess.run(
        ["make", "gpt2", "CXX=no-such-compiler", f"VENV={tmp_path}/venv"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "No C++ compiler" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_make_alone_lists_the_recipes():
    assert "\n  smollm2-135m-instruct\n" in subprocess.check_output(["make"], cwd=ROOT, text=True)
