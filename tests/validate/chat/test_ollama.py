"""The real Ollama, with the Modelfile that a build writes."""

import json
import re
from pathlib import Path

import pytest

from ggufpress.formats.output import Output
from ggufpress.hub.files import open_repository
from ggufpress.pipeline.commands.build import convert
from ggufpress.runtime.ollama import running_ollama
from ggufpress.text.chat.conversations import user
from support.chats import upstream_template
from support.gate import checks_of, opened_subject
from support.parts import SMOLLM2, program
from support.press import UNPROVED, run
from support.small_source import TEMPLATE, edit_json


def judged(source, folder, edit=lambda modelfile: modelfile):
    program("ollama")
    convert(source, quants=["Q8_0"], out=folder)
    output, modelfile = Output("Q8_0", tuple(folder.glob("*.gguf"))), edit((folder / "Modelfile").read_text())
    with opened_subject(source, folder) as subject:
        return checks_of(subject.with_built(modelfile=modelfile).with_outputs([output]), "generation")[
            "ollama"
        ]


def test_smollm2_gets_its_system_prompt_and_its_parameters_are_judged(tmp_path):
    right = judged(SMOLLM2, tmp_path)
    assert (right.status, right.figures["other_ids"]) == ("passed", 0)
    [gguf], modelfile = tmp_path.glob("*.gguf"), (tmp_path / "Modelfile").read_text()
    with running_ollama([gguf], modelfile, tmp_path, context=512, threads=1) as ollama:
        assert ollama.prompt_tokens({"messages": [user("What is the capital of France?")]}) == 37
    assert judged(SMOLLM2, tmp_path, lambda text: re.sub("SYSTEM .*", 'SYSTEM "Hi"', text)).status == "failed"
    assert judged(SMOLLM2, tmp_path, lambda _: None).status == "not_run"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.replace("temperature 0.6", "temperature 2"), "temperature is 2"),
        (lambda text: re.sub("PARAMETER top_k.*", "", text), "top_k is not set"),
        (lambda text: text + 'PARAMETER stop "the"', "stops at"),
        (lambda text: text + "PARAMETER nonsense 1", "`ollama create` failed"),
    ],
)
def test_a_modelfile_with_wrong_parameters_fails(edit, cause, source, tmp_path):
    check = judged(source, tmp_path / "out", edit)
    assert check.status == "failed" and cause in check.summary


HOSTILE = '{{ \'<|im_start|>say """ {{ .Prompt }} \\r\\\\ "\' }}' + TEMPLATE
TEMPLATES = (
    "Qwen-Qwen3-0.6B",
    "microsoft-Phi-3.5-mini-instruct",
)


@pytest.mark.parametrize("name", [*TEMPLATES, None])
def test_plain_chats_get_the_sources_prompt(name, source, tmp_path):
    edit_json(source / "tokenizer_config.json", chat_template=upstream_template(name) if name else HOSTILE)
    check = judged(source, tmp_path / "out")
    assert check.status == "passed" and check.figures["conversations"] >= 4, check.examples


def test_where_no_go_template_fits_the_release_does_not_offer_ollama(source):
    program("ollama")
    counting = TEMPLATE.replace("m.role +", "m.role + loop.index | string +")
    edit_json(source / "tokenizer_config.json", chat_template=counting)
    run("build", source, "--quant", "Q8_0", "--out", "out")
    card = Path("out/README.md").read_text()
    assert not Path("out/Modelfile").exists() and "ollama create" not in card and "not for Ollama" in card


def test_the_hub_gets_three_files_and_an_edited_modelfile_stays(hub, source, bare_machine):
    default = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    edit_json(source / "tokenizer_config.json", chat_template=default + TEMPLATE)
    run(
        "publish",
        source,
        "--quant",
        "Q8_0",
        "--out",
        "out",
        "--to",
        "hf://lab/small-GGUF",
        *UNPROVED,
    )
    files = open_repository("lab/small-GGUF")
    assert (files.read("system"), b"$.System" in files.read("template")) == (b"Be kind.", True)
    assert json.loads(files.read("params")) == {"stop": ["<|im_end|>"], "temperature": 0.6, "top_k": 20}

    Path("out/Modelfile").write_text(mine := Path("out/Modelfile").read_text() + "PARAMETER num_ctx 900\n")
    assert "Modelfile in out is yours" in run("build", source, "--quant", "Q4_0", "--out", "out").stderr
    assert Path("out/Modelfile").read_text() == mine
