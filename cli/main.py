"""The `ggufpress` command. Stages are imported inside each command, so that `--help` is instant."""

import os
import sys
from pathlib import Path

import click

from ..core.plugins import load_modules
from ..core.processes import collect_garbage_rarely


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  ggufpress build smollm2-135m-instruct\n\n"
    "Exit codes: 0 done; 1 the gate failed; 2 wrong usage or recipe; "
    "3 the source is damaged, unsupported or untrusted; 4 network, disk or permissions.",
)
@click.version_option(package_name="ggufpress", message="%(package)s %(version)s")
def main() -> None:
    """Turn Hugging Face checkpoints into GGUF files, prove them in llama.cpp, then publish.

    SOURCE is a recipe's name, a recipe file, a Hub id or a folder.
    """
    is_program = Path(sys.argv[0]).name == "ggufpress" or "ggufpress.cli" in sys.orig_argv
    if is_program:
        collect_garbage_rarely()
    if is_program and sys.getfilesystemencoding() == "ascii":
        # With PYTHONUTF8=0 in the C locale, Python cannot spell a name such as Café.gguf. It chooses the
        # encoding of file names as it starts, and has no call that changes it, so it must start again.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


for module in load_modules(f"{__package__}.commands"):
    for value in vars(module).values():
        if isinstance(value, click.Command):
            main.add_command(value)
