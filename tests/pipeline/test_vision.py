"""A vision model from the command line: its projector comes unasked, and never stands in the way."""

import base64
import io

from PIL import Image

from ggufpress.runtime.server import find_server, running_server
from ggufpress.validate.checks.projector_outputs import picture
from support.parts import program
from support.press import run, run_json, statuses
from support.proofs import in_this_process
from support.seeing_models import seeing_checkpoint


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
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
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


def test_a_projector_that_cannot_be_made_is_left_out_once_unless_it_was_asked_for(tmp_path):
    source = seeing_checkpoint(tmp_path / "seeing", "gemma3")
    (source / "preprocessor_config.json").unlink()
    convert = ("convert", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    assert "the projector was left out" in run(*convert).stderr
    said = run(*convert).stderr
    assert ("Nothing to do" in said, "left out" in said) == (True, False)
    (tmp_path / "own.toml").write_text('source = "seeing"\nprojector = "F16"\n')
    assert "image_mean" in run("convert", tmp_path / "own.toml", "--out", tmp_path / "out", expect=3).stderr
