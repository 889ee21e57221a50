"""Drafts, from their sources to llama-server's count of accepted tokens."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ggufpress.core.child import Child
from ggufpress.formats.file_names import resolve_tag
from ggufpress.formats.header_reader import read_header
from ggufpress.runtime.server import Server, find_server, start_server
from ggufpress.validate.checks.draft import Answer, judge
from support.parts import SMOLLM2, hub_folder, program
from support.press import run, run_json
from support.published import unquantized
from support.tiny_models import (
    edit_weights,
    tiny_checkpoint,
    with_prediction_layer,
    write_json,
)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    program("llama-server")
    monkeypatch.chdir(tmp_path)


def counting(tensors):
    """The layers do next to nothing, and the head gives the token after its input's, in a circle of 200."""
    embeddings = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    width = embeddings.shape[1]
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "out_proj.weight")):
            tensor *= 0.01
        elif name.endswith(("fc.weight", "eh_proj.weight")):
            tensor.copy_(torch.eye(width, 2 * width) + 0.01 * tensor)
    tensors["lm_head.weight"] *= 0.01
    tensors["lm_head.weight"][50:250] += embeddings[50:250].roll(1, 0)


def counter(name, **options):
    folder = tiny_checkpoint(Path(name), tie_word_embeddings=False, **options)
    edit_weights(folder, counting)
    return folder


def draft_check(report):
    [check] = [check for check in report["checks"] if check["name"] == "draft"]
    return check


def drafted_by_the_command_of(card, folder="."):
    _, *options = shlex.split(next(line for line in card.splitlines() if "--spec-type" in line))
    command = [find_server(), *options, "--host", "127.0.0.1", "--port", "0", "-t", "1"]
    environment = os.environ | {"LLAMA_CACHE": str(Path("pulled").absolute())}
    with Child("llama-server") as child:
        port = child.call_within(120, start_server, command, Path(folder).absolute(), environment, "/health")
        return Server(port).request("/completion", {"prompt": [60], "n_predict": 16})["timings"]["draft_n"]


@pytest.mark.long
def test_a_small_model_is_built_served_and_put_on_the_card(hub):
    counter("large")
    hub.put("them/little", counter("little"), private=True)
    hub.put("them/little", {"LICENSE": "Its own."})
    command = (
        "publish",
        "./large",
        "--quant",
        "Q8_0",
        "--draft",
        "them/little",
        "--to",
        "hf://you/large-GGUF",
    )
    assert "them/little is private" in run(*command, expect=2).stderr
    check = draft_check(run_json(*command, "--allow-public", "--quality-tokens", 256)["report"])
    assert check["figures"]["accepted"] > 0.9 * check["figures"]["drafted"]
    names = hub.repos["you/large-GGUF"].files
    assert "DRAFT_LICENSE" in names
    assert [resolve_tag(names, tag) for tag in ("Q8_0", "draft")] == ["large-Q8_0.gguf", "large-draft.gguf"]
    assert drafted_by_the_command_of(hub.read("you/large-GGUF", "README.md").decode())
    assert "large-draft" not in run("audit", "hf://you/large-GGUF", "--source", "./large").stdout
    assert "Nothing to do" in run(*command, "--allow-public", "--quality-tokens", 256).stderr
    hub.put("them/little", counter("little", num_hidden_layers=1))
    planned = run_json(*command, "--allow-public", "--quality-tokens", 256, "--dry-run")
    assert "draft: the draft changed, so it is made again" in planned["reasons"]


def test_a_draft_that_knows_nothing_of_the_model_fails():
    whole = unquantized(tiny_checkpoint(Path("other"), seed=5), Path("theirs"), "other")
    check = draft_check(run_json("build", counter("large"), "--quant", "Q8_0", "--draft", whole, expect=1))
    assert "no use as a draft" in check["summary"]
    assert not list(Path("dist").rglob("*.gguf"))


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe"])
def test_prediction_layers_get_a_file_of_their_own_which_follows_a_gguf_source(family, hub):
    edit_weights(with_prediction_layer(Path("large"), family), counting)
    report = run_json(
        "build", "./large", "--quant", "BF16", "--draft", "prediction_layers", "--out", "theirs"
    )
    assert draft_check(report)["status"] == "passed"
    assert any(check["name"] == "prediction_outputs" for check in report["checks"])
    layers = [
        {
            tensor.name.split(".")[1]
            for tensor in read_header(Path("theirs", name)).tensors
            if "blk" in tensor.name
        }
        for name in ("large-BF16.gguf", "mtp-large.gguf")
    ]
    assert layers == [{"0", "1"}, {"2"}]

    shutil.copyfile("theirs/large-BF16.gguf", "theirs/large-mtp-BF16.gguf")  # No draft, despite its name.
    run("publish", "theirs/large-BF16.gguf", "--quant", "Q8_0", "--quality-tokens", 64, "--to", "hf://you/x")
    assert hub.read("you/x", "mtp-large.gguf") == Path("theirs/mtp-large.gguf").read_bytes()
    assert drafted_by_the_command_of(hub.read("you/x", "README.md").decode())
    assert drafted_by_the_command_of(Path("dist/large/README.md").read_text(), "dist/large")


def test_a_model_without_prediction_layers_has_none_to_ship():
    assert (
        "no prediction layers"
        in run("build", counter("large"), "--draft", "prediction_layers", expect=2).stderr
    )


@pytest.mark.long
def test_an_eagle3_checkpoint_goes_through_the_converter_with_the_models_tokenizer():
    target = counter("large", vocab_size=49152, num_hidden_layers=6)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_folder(SMOLLM2, weights=False) / name, target / name)
    weights, config = (
        load_file(target / "model.safetensors"),
        json.loads((target / "config.json").read_text()),
    )
    layer = {name.replace("model.layers.0", "midlayer"): t for name, t in weights.items() if ".0." in name}
    layer |= {name: t.repeat(1, 2) for name, t in layer.items() if re.search("[qkv]_proj", name)}
    # It gets the states of the token before the last, so its head must go two steps round the circle.
    head = torch.zeros(49152, 64)
    head[50:250] = weights["model.embed_tokens.weight"][50:250].roll(2, 0)
    ends = {"fc.weight": torch.eye(64, 192), "lm_head.weight": head}
    ends |= {name: torch.ones(64) for name in ("norm.weight", "midlayer.hidden_norm.weight")}
    changes = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 49152}
    write_json(Path("eagle/config.json"), config | changes)
    save_file(layer | ends, "eagle/model.safetensors")
    check = draft_check(run_json("build", "./large", "--quant", "Q8_0", "--draft", "./eagle"))
    assert (check["status"], check["files"]) == ("passed", ["eagle3-large.gguf"])


@pytest.mark.parametrize(("runner_up", "status"), [(-0.8, "passed"), (-3.0, "failed")])
def test_answers_may_part_only_at_a_near_tie(runner_up, status):
    ids = list(range(40))
    alone = Answer(ids, [{token: -0.7, 99: runner_up} for token in ids], 0, 0)
    assert judge(Path("a-draft.gguf"), [alone], [Answer([*ids[:9], 99], [], 100, 60)]).status == status
