"""The examples for contributors work as they stand, each as one new file in a copy of the source."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from support.parts import ROOT
from support.press import statuses

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FOLDERS = PROJECT["package-dir"].values()
PAGE = (ROOT / "docs/development/contributing.md").read_text()


@pytest.fixture
def with_example(tmp_path):
    def run(heading, path, *arguments):
        package = tmp_path / "copy" / "ggufpress"
        for folder in FOLDERS:
            shutil.copytree(ROOT / folder, package / folder)
        (package / path).write_text(re.search(rf"### {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1])
        code = f"import sys; sys.path.insert(0, {str(package.parent)!r})\n"
        code += "from ggufpress.cli.main import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", code, *arguments, "--json"], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_check(with_example, source):
    report = with_example("A check", "validate/checks/has_name.py", "build", "small", "--vocab-only")
    assert statuses(report)["has_name"] == "passed"


def test_a_command(with_example, source):
    assert with_example("A command", "cli/commands/where.py", "where", "small") == {"folder": "dist/small"}


def test_every_folder_of_the_source_is_installed():
    """An editable install, which the tests use, finds a folder that pyproject.toml does not list."""
    found = {path.parent.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    assert {".".join(["ggufpress", *path.parts]) for path in found} == set(PROJECT["packages"])
