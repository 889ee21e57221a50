import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ggufpress.pipeline import cluster
from ggufpress.runtime.server import Server
from support.parts import program
from support.press import contents, run, run_json, start, tensor_bytes
from support.small_source import TEMPLATE

WATCHING = """
quants = ["Q8_0"]
runner = "big-disk"
destination.to = "hf://me/{name}-GGUF"
[[watch]]
author = "lab"
pattern = "small-*"
"""
CODE = "raise SystemExit('This must not run.')\n"


def write_recipe(name, text):
    Path("recipes").mkdir(exist_ok=True)
    Path("recipes", f"{name}.toml").write_text(text)


def sources(survey, status):
    return [task["source"] for task in survey[status]]


def pulled_and_asked(tag, cache):
    """llama-server fetches the file from the Hub by its tag, and answers a chat."""
    command = [
        program("llama-server"),
        "-hf",
        tag,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--jinja",
        "-t",
        "1",
    ]
    with psutil.Popen(
        command, env=os.environ | {"LLAMA_CACHE": str(cache)}, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("listening on" in line for line in server.stderr)
            [port] = [s.laddr.port for s in server.net_connections() if s.status == psutil.CONN_LISTEN]
            chat = {
                "messages": [{"role": "user", "content": "Hi"}],
                "max_tokens": 3,
                "grammar": "root ::= [a-z]+",
            }
            return Server(port).request("/v1/chat/completions", chat)["choices"][0]["message"]["content"]
        finally:
            server.kill()


def test_the_life_of_a_release(hub, source, tmp_path):
    repo, file = "me/small-2-GGUF", "small-2-Q8_0.gguf"
    write_recipe("family", WATCHING)
    for other in ("large-1", "large-2", "other"):
        hub.put(f"lab/{other}", {"config.json": "{}"})
    assert not run_json("watch")["stale"]

    hub.put("lab/small-2", source)
    [task] = run_json("watch")["stale"]
    assert (task["source"], task["destination"], task["runner"]) == (
        "lab/small-2",
        f"hf://{repo}",
        "big-disk",
    )
    [planned] = run_json("republish", "--dry-run")["stale"]
    assert repo not in hub.repos

    assert sources(run_json("republish"), "published") == ["lab/small-2"]
    assert planned["files"] == {file: len(hub.read(repo, file))}
    assert pulled_and_asked(f"{repo}:q8_0", tmp_path / "pulled").isalpha()
    first = tensor_bytes(next((tmp_path / "pulled").rglob(file)))

    hub.put("lab/small-2", {"chat_template.jinja": "{# Fixed. #}" + TEMPLATE})
    result = run("republish", "--out", "another-runner")
    assert (
        "headers are rewritten" in result.stdout and "Reusing the bytes of 20 of 20 tensors" in result.stderr
    )
    assert b"{# Fixed. #}" in hub.read(repo, file) and hub.read(repo, file).endswith(first)

    head, weights = hub.repos[repo].head, (source / "model.safetensors").read_bytes()
    hub.put("lab/small-2", {"model.safetensors": weights[:-1000]})
    [task] = run_json("republish", expect=3)["failed"]
    assert "model.safetensors is truncated" in task["error"]

    hub.put("lab/small-2", {"model.safetensors": weights})
    assert sources(run_json("republish"), "current") == ["lab/small-2"]
    assert hub.repos[repo].head == head


def test_one_failure_stops_no_other_and_a_match_inherits_no_trust(hub, source, bare_machine):
    trusted = f'[trusted_code]\n"tokenizer.py" = "{hashlib.sha256(CODE.encode()).hexdigest()}"\n'
    write_recipe(
        "family", f'waivers.source_outputs = "No."\nwaivers.chat_server = "No."\n{WATCHING}{trusted}'
    )
    write_recipe("broken", "source = ")
    named = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenizer.Own", None]}}
    hub.put(
        "lab/small-1", contents(source) | {"tokenizer.py": CODE, "tokenizer_config.json": json.dumps(named)}
    )
    hub.put("lab/small-2", source)
    survey = run_json("republish", expect=3)
    assert sources(survey, "published") == ["lab/small-2"]
    assert [(task["recipe"], task["exit_code"]) for task in survey["failed"]] == [
        ("broken", 2),
        ("family", 3),
    ]
    assert "tokenizer.py is not trusted" in survey["failed"][1]["error"]


def test_a_local_cluster_listens_on_loopback_alone():
    with cluster.connect("local") as client:
        assert len(client.nthreads()) == 2
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {s.laddr.ip for p in family for s in p.net_connections() if s.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


@pytest.fixture
def two_workers(hub, tmp_path):
    """A scheduler, and two workers that share no folder with it or each other."""
    from distributed import Client, LocalCluster

    with LocalCluster(host="127.0.0.1", n_workers=0, dashboard_address="127.0.0.1:0") as scheduler:
        address, workers = scheduler.scheduler_address, []
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--no-nanny",
            "--nthreads",
            "1",
        ]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        try:
            for number in range(2):
                (home := tmp_path / f"worker-{number}").mkdir()
                own = {"HF_HUB_CACHE": str(home / "hub"), "GGUFPRESS_CACHE": str(home / "cache")}
                workers.append(
                    subprocess.Popen(command, cwd=home, env=os.environ | own, stderr=subprocess.DEVNULL)
                )
            with Client(address, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
            yield address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_lost_workers_task_is_retried_with_no_second_commit_and_the_same_bytes(
    hub, source, two_workers, monkeypatch
):
    address, workers = two_workers
    Path("text.txt").write_text("The ferry leaves at nine, and the last one is back before dark. " * 9)
    Path("own.jinja").write_text(TEMPLATE + " ")
    write_recipe("family", 'quality.text = "../text.txt"\nchat.template = "../own.jinja"\n' + WATCHING)
    hub.put("lab/small-1", source)
    repo = "me/small-1-GGUF"

    def kill_the_busy_worker():
        [busy] = [worker for number, worker in enumerate(workers) if Path(f"worker-{number}/dist").exists()]
        busy.send_signal(signal.SIGKILL)

    hub.plant("/commit/", 504, applied=True, action=kill_the_busy_worker)
    with monkeypatch.context() as here:
        here.delenv("HF_TOKEN")  # The workers have their own.
        survey = run_json("republish", "--cluster", address)
    assert sources(survey, "current") == ["lab/small-1"]
    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    assert len(hub.repos[repo].commits) == 2

    by_cluster = hub.repos.pop(repo).files
    run("republish")
    assert hub.repos[repo].files == by_cluster


def test_after_ctrl_c_no_worker_commits(hub, source, two_workers):
    from distributed import Client

    address, _ = two_workers
    write_recipe("family", WATCHING)
    hub.put("lab/small-1", source)
    command = start("republish", "--cluster", address)
    hub.plant("repos/create", action=lambda: (command.terminate(), command.wait()))
    assert "Of lab/small-1, any that had reached its commit" in command.communicate(timeout=120)[1]
    with Client(address, set_as_default=False) as client:
        while any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()):
            time.sleep(0.1)
    assert hub.requests("repos/create") and not hub.requests("/commit/")


def test_a_scheduler_without_workers_is_an_error(hub, source, monkeypatch):
    from distributed import LocalCluster

    write_recipe("own", 'source = "lab/small"\ndestination.to = "hf://me/out"')
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 0.1)
    with LocalCluster(host="127.0.0.1", n_workers=0, dashboard_address="127.0.0.1:0") as scheduler:
        assert "has no workers" in run("republish", "--cluster", scheduler.scheduler_address, expect=4).stderr
