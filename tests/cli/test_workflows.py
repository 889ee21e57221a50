"""The workflows' own shell steps, run as GitHub runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.parts import ROOT

WORKFLOWS = {
    path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github" / "workflows").glob("*.yml")
}
AWKWARD = "-a $(touch ran) `touch ran`; touch ran"


@pytest.fixture
def run_job(source, tmp_path):
    """Runs a job's steps, except `make install`: the tests' own environment stands in for its result."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "recipes").mkdir()
    files = {name: tmp_path / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}

    def run_job(workflow, job, context):
        context = {"secrets.HF_TOKEN": os.environ.get("HF_TOKEN", ""), **context}
        for step in WORKFLOWS[workflow]["jobs"][job]["steps"]:
            if "run" in step and not step["run"].startswith("make install"):
                given = {name: context[value.strip("${} ")] for name, value in step.get("env", {}).items()}
                command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
                status = subprocess.run(command, env=os.environ | given | files).returncode
        return status, *(path.read_text() if path.exists() else "" for path in files.values())

    return run_job


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_expression_reaches_a_shell_and_the_token_can_only_read(name):
    steps = [step for job in WORKFLOWS[name]["jobs"].values() for step in job["steps"]]
    assert not any("${{" in step.get("run", "") for step in steps)
    assert WORKFLOWS[name]["permissions"] == {"contents": "read"}
    assert ("secrets." in json.dumps(steps)) == (name == "release")


def test_watch_feeds_the_matrix_and_a_job_publishes_its_model(hub, source, run_job):
    hub.put("lab/small", source)
    Path("recipes", f"{AWKWARD}.toml").write_text(
        'source = "lab/small"\nquants = ["Q8_0"]\ndestination.to = "hf://me/out"'
    )
    Path("recipes", "gone.toml").write_text('source = "lab/gone"\ndestination.to = "hf://me/gone"')
    status, output, _ = run_job("release", "watch", {"inputs.recipe": ""})
    [task] = json.loads(output.removeprefix("stale="))
    assert (status, task) == (4, {"recipe": AWKWARD, "source": "lab/small", "runner": "ubuntu-latest"})
    status, _, summary = run_job(
        "release", "publish", {f"matrix.{key}": value for key, value in task.items()}
    )
    assert (status, "1 published" in summary, Path("ran").exists()) == (0, True, False)
    assert "small-Q8_0.gguf" in hub.repos["me/out"].files


def test_a_pull_request_builds_the_recipes_that_it_changes(run_job, capfd):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    for name in ("untouched", AWKWARD):
        Path("recipes", f"{name}.toml").write_text('source = "../small"\nquants = ["Q9"]')
        subprocess.run([*git, "add", "recipes"], check=True)
        subprocess.run([*git, "commit", "-qm", "Add a recipe"], check=True)
    assert run_job("recipes", "build", {})[0] == 1
    said = capfd.readouterr().err
    assert (f"{AWKWARD}.toml: 'Q9' is not a quant" in said, "untouched" in said, Path("ran").exists()) == (
        True,
        False,
        False,
    )
