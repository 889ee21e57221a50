"""The workflows' own shell steps, run as GitHub runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ggufpress.cli import survey_view
from support.parts import ROOT
from support.press import run, run_json

WORKFLOWS = {
    path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / ".github" / "workflows").glob("*.yml")
}
AWKWARD = "-a $(touch ran) `touch ran`; touch ran"


@pytest.fixture
def run_job(source, tmp_path):
    """Runs a job's steps, except `make install`: the tests' own environment stands in for its result."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / ".tool").mkdir()
    (tmp_path / ".tool/.venv").symlink_to(sys.prefix)
    (tmp_path / "recipes").mkdir()
    files = {name: tmp_path / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}

    def run_job(workflow, job, context):
        runner = {"HOME": tmp_path, "GITHUB_REPOSITORY": "me/recipes", "GITHUB_PATH": tmp_path / "path"}
        context = {"github.token": "", **context}
        context = {"secrets.HF_TOKEN": os.environ.get("HF_TOKEN", ""), "secrets.HF_READ_TOKEN": "", **context}
        for step in WORKFLOWS[workflow]["jobs"][job]["steps"]:
            if "run" in step and not step["run"].startswith("make "):
                given = {name: context[value.strip("${} ")] for name, value in step.get("env", {}).items()}
                command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
                status = subprocess.run(command, env=os.environ | given | files | runner).returncode
        return status, *(path.read_text() if path.exists() else "" for path in files.values())

    return run_job


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_expression_reaches_a_shell_and_the_token_can_only_read(name):
    steps = [step for job in WORKFLOWS[name]["jobs"].values() for step in job.get("steps", ())]
    assert not any("${{" in step.get("run", "") for step in steps)
    assert WORKFLOWS[name]["permissions"] == {"contents": "read"}
    assert ("secrets.HF_TOKEN" in json.dumps(steps)) == (name == "publish")


def test_watch_feeds_the_matrix_and_a_job_publishes_its_model(hub, source, run_job):
    hub.put("lab/small", source)
    Path("recipes", f"{AWKWARD}.toml").write_text(
        'source = "lab/small"\nquants = ["Q8_0"]\ndestination.to = "hf://me/out"'
    )
    Path("recipes", "gone.toml").write_text('source = "lab/gone"\ndestination.to = "hf://me/gone"')
    status, output, _ = run_job("publish", "watch", {"inputs.recipe": ""})
    [task] = json.loads(output.removeprefix("stale="))
    assert (status, task) == (4, {"recipe": AWKWARD, "source": "lab/small", "runner": "ubuntu-latest"})
    status, _, summary = run_job(
        "publish", "publish", {f"matrix.{key}": value for key, value in task.items()}
    )
    assert (status, "1 published" in summary, Path("ran").exists()) == (0, True, False)
    assert "small-Q8_0.gguf" in hub.repos["me/out"].files
    assert Path(".cache/ggufpress-builds/me/recipes").is_dir() and not Path("dist").exists()
    assert run_job("publish", "watch", {"inputs.recipe": AWKWARD})[1].splitlines()[-1] == "stale=[]"


def test_a_model_that_cannot_fit_is_named_by_watch_and_fails_before_its_download(hub, source, monkeypatch):
    hub.put("lab/small", source)
    Path("own.toml").write_text('source = "lab/small"\nquants = ["Q8_0"]\ndestination.to = "hf://me/out"')
    [task] = run_json("watch", "own.toml")["stale"]
    size = (source / "model.safetensors").stat().st_size
    assert size < task["least_disk"] < run_json("check", "own.toml")["smallest_disk"]
    monkeypatch.setattr(survey_view, "STANDARD_DISK", size)
    assert "set a larger runner" in run("watch", "own.toml").stdout
    assert "smallest disk" in run("republish", "own.toml", "--max-disk", size, expect=2).stdout
    assert sum(sent for _, sent in hub.requests("GET .*safetensors")) < size / 2


def test_a_pull_request_builds_the_recipes_that_it_changes(run_job, capfd):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    for name in ("untouched", AWKWARD):
        Path("recipes", f"{name}.toml").write_text('source = "../small"\nquants = ["Q9"]\nrunner = "large"')
        subprocess.run([*git, "add", "recipes"], check=True)
        subprocess.run([*git, "commit", "-qm", "Add a recipe"], check=True)
    [job] = json.loads(run_job("recipes", "find", {})[1].removeprefix("changed="))
    assert job["runner"] == "large"
    assert run_job("recipes", "build", {"matrix.path": job["path"]})[0] == 2
    said = capfd.readouterr().err
    assert (f"{AWKWARD}.toml: 'Q9' is not a quant" in said, "untouched" in said, Path("ran").exists()) == (
        True,
        False,
        False,
    )
