"""A vision model from the command line: its projector comes unasked, and is left out only on request."""

import shutil

import pytest

from ggufpress.runtime.server import find_server, running_server
from ggufpress.validate.pictures import as_base64, picture
from support.parts import hide_programs, hub_folder, program
from support.press import UNPROVED, run, run_json, statuses
from support.proofs import in_this_process
from support.seeing_models import seeing_checkpoint
from support.small_source import edit_json

AFTER_IMAGE = "'<image>Reply in French, with one word in capitals, and say nothing else. '"


def test_a_qwen3_vl_is_published_with_its_projector_and_its_answer_follows_the_image(tmp_path):
    source, place = seeing_checkpoint(tmp_path / "seeing", "qwen3_vl"), tmp_path / "place"
    (source / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    program("llama-server")
    publish = (
        "publish",
        source,
        "--quant",
        "Q8_0",
        "--quality-tokens",
        64,
        "--to",
        place,
        "--out",
        tmp_path / "out",
    )
    with in_this_process():
        found = statuses(run_json(*publish)["report"])
        assert (found["projector_outputs"] in ("passed", "limited"), found["projector_loads"]) == (
            True,
            "passed",
        )
        assert "--mmproj mmproj-seeing-F16.gguf" in (place / "README.md").read_text()
        with running_server(
            find_server(), place / "seeing-Q8_0.gguf", "--mmproj", "mmproj-seeing-F16.gguf"
        ) as server:
            answers = [first_token_chances(server, picture(96, 96)[::step]) for step in (1, 1, -1)]
        assert answers[0] == answers[1] != answers[2]
        run(*publish, "--text-only", "--prune")
    assert not list(place.glob("mmproj*"))
    assert "pipeline_tag: text-generation" in (place / "README.md").read_text()


def first_token_chances(server, pixels):
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{as_base64(pixels)}"},
    }
    request = {
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}],
        "cache_prompt": False,
    }
    # Only letters, as the server wants an answer that is valid text.
    reply = server.request(
        "/v1/chat/completions",
        request | {"max_tokens": 1, "logprobs": True, "temperature": 0, "grammar": "root ::= [a-z]+"},
    )
    return reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]


def test_a_projector_that_cannot_be_made_stops_the_build_unless_it_is_left_out(tmp_path):
    source = seeing_checkpoint(tmp_path / "seeing", "gemma3")
    (source / "preprocessor_config.json").unlink()
    convert = ("convert", source, "--out", tmp_path / "out")
    said = run(*convert, "--quant", "Q8_0", expect=3).stderr
    assert "image_mean" in said and "--text-only" in said
    for quant in ("Q8_0", "F16"):
        run(*convert, "--quant", quant, "--text-only")
        assert "vision projector was left out" in (tmp_path / "out/README.md").read_text()


def test_without_llama_server_a_vision_model_is_not_published_blind_and_its_projector_comes_later(
    tmp_path, monkeypatch
):
    source, place = seeing_checkpoint(tmp_path / "seeing", "qwen3_vl"), tmp_path / "place"
    program("llama-server")
    publish = (
        "publish",
        source,
        "--quant",
        "Q8_0",
        "--quality-tokens",
        16,
        "--to",
        place,
        "--out",
        tmp_path / "out",
    )
    with in_this_process():
        with monkeypatch.context() as bare:
            hide_programs(bare)
            assert "--text-only" in run(*publish, UNPROVED[1], expect=1).stderr
            assert "--text-only" in run("build", source, "--out", tmp_path / "out", expect=1).stderr
            run(*publish, "--text-only", UNPROVED[1])
        assert "vision projector was left out" in (place / "README.md").read_text()
        run(*publish)
    assert (place / "mmproj-seeing-F16.gguf").exists()
    assert "left out" not in (place / "README.md").read_text()


@pytest.mark.long
def test_other_tokens_around_an_image_fail_if_the_answer_feels_them(tmp_path):
    """A template's text for an image is lost in llama-server. Fewer tiles are quicker."""
    program("llama-server")
    source = shutil.copytree(hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "smol")
    edit_json(source / "preprocessor_config.json", size={"longest_edge": 1024})
    for name in ("chat_template.json", "tokenizer_config.json"):
        (source / name).write_text((source / name).read_text().replace("'<image>'", AFTER_IMAGE))
    with in_this_process():
        report = run_json("build", source, "--quant", "Q8_0", "--out", tmp_path / "out", expect=1)
    assert statuses(report)["image_answers"] == "failed"
