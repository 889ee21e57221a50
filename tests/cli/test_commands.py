import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from zipfile import ZipFile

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


def test_make_needs_a_compiler_only_where_it_finds_no_wheel(tmp_path):
    def make(*arguments):
        options = ["CXX=no-such-compiler", f"VENV={tmp_path}/venv", f"WHEELS={tmp_path}", "RUNTIME="]
        return subprocess.run(["make", *options, *arguments], cwd=ROOT, capture_output=True, text=True)

    result = make("gpt2")
    assert (result.returncode, "no C++ compiler" in result.stderr) == (2, True)
    assert not (tmp_path / "venv" / ".base").exists()
    assert ".pin" not in make("--dry-run", "gpt2", "RUNTIME=own").stdout

    pinned = version("llama-cpp-python")
    with ZipFile(tmp_path / f"llama_cpp_python-{pinned}-py3-none-any.whl", "w") as wheel:
        info = f"llama_cpp_python-{pinned}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: llama_cpp_python\nVersion: {pinned}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    assert make(f"{tmp_path}/venv/.pin").returncode == 0


def test_make_alone_lists_the_recipes():
    assert "\n  smollm2-135m-instruct\n" in subprocess.check_output(["make"], cwd=ROOT, text=True)
