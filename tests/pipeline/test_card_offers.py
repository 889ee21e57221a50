"""Real models are built with defaults, and each thing that their cards offer is done."""

import json
import re
import shlex

import pytest

from ggufpress.runtime.ollama import running_ollama
from ggufpress.runtime.server import MODEL_SECONDS, find_server, running_server
from ggufpress.validate.pictures import as_base64, shapes
from support.parts import program
from support.press import run_json

CAPITAL = {"role": "user", "content": "What is the capital of France? Answer in one sentence."}
SUM = {"role": "user", "content": "What is 2 + 3? Be brief."}
COLOUR = "What colour is the circle?"
PICTURE = as_base64(shapes(400, 300))
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Each model, with the headings of what its card must offer.
MODELS = [
    pytest.param(SMOLVLM, {"Chat", "Images", "Ollama"}, marks=pytest.mark.long),
    pytest.param("allenai/OLMo-2-0425-1B-Instruct", {"Chat", "Ollama"}, marks=pytest.mark.real_models),
    pytest.param(
        "ibm-granite/granite-3.3-2b-instruct", {"Chat", "Thinking", "Ollama"}, marks=pytest.mark.real_models
    ),
    pytest.param("HuggingFaceTB/SmolLM3-3B", {"Chat", "Thinking", "Ollama"}, marks=pytest.mark.real_models),
]


@pytest.mark.parametrize(("repo", "expected"), MODELS)
def test_all_that_the_card_offers_works(repo, expected, tmp_path):
    program("llama-server"), program("ollama")
    run_json("build", repo, "--out", tmp_path)
    card = (tmp_path / "README.md").read_text()
    offers = dict(re.findall(r"^- \*\*(\w+)\.\*\* (.*)$", card, re.MULTILINE))
    assert offers.keys() == expected
    use_llama_server(tmp_path, card, offers)
    assert "ollama create my-model -f Modelfile" in card
    use_ollama(tmp_path, offers["Ollama"])


def use_llama_server(folder, card, offers):
    _, _, model, *options = shlex.split(re.search("^llama-server .*", card, re.MULTILINE)[0])
    with running_server(find_server(), folder / model, "--ctx-size", "4096", *options) as server:

        def ask(message, budget, **more):
            body = {"messages": [message], "temperature": 0, "max_tokens": budget, **more}
            return server.request("/v1/chat/completions", body, MODEL_SECONDS)["choices"][0]

        on = off = {}
        if "Thinking" in offers:
            switched = json.loads(
                "{" + re.search('`("chat_template_kwargs".*?)`', offers["Thinking"])[1] + "}"
            )
            on, off = ({}, switched) if "on by default" in offers["Thinking"] else (switched, {})
            thought = ask(SUM, 1000, **on)["message"]
            assert (
                thought["reasoning_content"]
                and "5" in thought["content"]
                and "think>" not in thought["content"]
            )
        answer = ask(CAPITAL, 80, **off)
        assert "Paris" in answer["message"]["content"] and answer["finish_reason"] == "stop"
        assert not answer["message"].get("reasoning_content")
        if "Images" in offers:
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
            shown = {"role": "user", "content": [image, {"type": "text", "text": COLOUR}]}
            assert "red" in ask(shown, 30)["message"]["content"].lower()


def use_ollama(folder, offer):
    modelfile = (folder / "Modelfile").read_text()
    files = [folder / name for name in re.findall(r"^FROM \./(.*)", modelfile, re.MULTILINE)]
    with running_ollama(files, modelfile, folder, context=4096, threads=2) as ollama:
        off = {"think": False} if "switches it off" in offer else {}
        answer = ollama.message({"messages": [CAPITAL], **off}, 80)
        assert "Paris" in answer["content"] and not answer.get("thinking")
        if "comes back in `thinking`" in offer:
            thought = ollama.message({"messages": [SUM]}, 1000)
            assert thought["thinking"] and "5" in thought["content"] and "think>" not in thought["content"]
        if "takes images" in offer:
            shown = {"role": "user", "content": COLOUR, "images": [PICTURE]}
            assert "red" in ollama.message({"messages": [shown]}, 30)["content"].lower()
