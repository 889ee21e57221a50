"""Running ggufpress as a user would, and planting faults in what it wrote."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from click.testing import CliRunner

from ggufpress.cli.main import main
from ggufpress.formats.header import encode_header
from ggufpress.formats.header_reader import read_header

GGUFPRESS = Path(sys.executable).with_name("ggufpress")
# What publishing needs on a machine without torch and llama-server.
WAIVERS = dict.fromkeys(("source_outputs", "chat_server"), "This test is about something else.")
UNPROVED = tuple(f"--waive={check}:{reason}" for check, reason in WAIVERS.items())
# For a test that needs no calibration, or llama-quantize's bytes.
PLAIN = "--rounding=ggml"


def run(*arguments, expect=0, stdin=None):
    """The command in this process, which saves its imports. An exception that escapes it fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def run_json(*arguments, expect=0):
    return json.loads(run(*arguments, "--json", expect=expect).stdout)


def start(*arguments):
    """The installed command, in a process of its own."""
    return subprocess.Popen(
        [GGUFPRESS, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def ggufs(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.gguf")}


def tensor_bytes(path):
    return path.read_bytes()[read_header(path).data_start :]


def rewritten(path, keys=None, *, without_last_tensor=False, without_tensors=False):
    """The file's bytes with these keys changed. None removes a key, and a function gets the old data."""
    header = read_header(path)
    metadata = dict(header.metadata)
    for key, value in (keys or {}).items():
        metadata[key] = replace(metadata[key], data=value(metadata[key].data)) if callable(value) else value
    tensors = () if without_tensors else header.tensors[: -1 if without_last_tensor else None]
    changed = replace(header, metadata={k: v for k, v in metadata.items() if v is not None}, tensors=tensors)
    return encode_header(changed) + tensor_bytes(path)[: changed.data_size]


def retyped(token, token_type):
    return {"tokenizer.ggml.token_type": lambda types: (*types[:token], token_type, *types[token + 1 :])}
