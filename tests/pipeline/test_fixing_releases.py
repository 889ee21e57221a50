"""A publisher replaces a template, stop tokens or sampling defaults, and tidies what is left behind."""

import json
import shutil
from pathlib import Path

import pytest

from ggufpress.formats.header_reader import read_header
from support.press import WAIVERS, rewritten, run, run_json, statuses, tensor_bytes
from support.trained import CHATML
from tests.support.vocabs import edit_json

fixed = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}" + CHATML
BRIEF = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
PUBLISHED = Path("published/small-Q4_0.gguf")
pytestmark = pytest.mark.usefixtures("bare_machine")


def publish(lines="", *options, expect=0, source="small", quants='"Q4_0"'):
    Path("recipes").mkdir(exist_ok=True)
    head = f'source = "../{source}"\nquants = [{quants}]\ndestination.to = "published"\n'
    waivers = "".join(f'waivers.{check} = "{reason}"\n' for check, reason in WAIVERS.items())
    Path("recipes/own.toml").write_text(head + waivers + lines)
    return run("publish", "own", *options, expect=expect)


def test_one_line_replaces_the_template_and_the_recipe_goes_on_following_the_source(source):
    publish()
    tensors, old = tensor_bytes(PUBLISHED), shutil.copy(PUBLISHED, "old.gguf")
    template = read_header(PUBLISHED).get("tokenizer.chat_template")
    fixed = BRIEF + template
    shutil.rmtree("dist")
    Path("recipes/fixed.jinja").write_bytes(fixed.replace("\n", "\r\n").encode("utf-8-sig"))
    result = publish('chat.template = "fixed.jinja"')
    count = len(read_header(PUBLISHED).tensors)
    assert f"Reusing the bytes of {count} of {count} tensors" in result.stderr
    assert tensor_bytes(PUBLISHED) == tensors
    assert read_header(PUBLISHED).get("tokenizer.chat_template") == fixed
    assert result.stdout.endswith("Published Q4_0: published\n")

    changes = {
        c["conversation"]: c for c in json.loads(Path("published/report.json").read_text())["changed_chats"]
    }
    change = changes["one question"]
    assert change["replaced"] == "<|im_start|>system\nBe brief.<|im_end|>\n" + change["source"]
    assert not any(each["source"].startswith("<|im_start|>system") for each in changes.values())
    card = Path("published/README.md").read_text()
    assert card.index(f"It changes {len(changes)} of") < card.index("## Which file")
    assert "Be brief." in Path("published/report.html").read_text()

    assert statuses(run_json("validate", old, "--source", "own", expect=1))["chat"] == "failed"
    assert statuses(run_json("validate", PUBLISHED, "--source", source, expect=1))["chat"] == "failed"
    run("repair", old, "--source", source, "--chat-template", "recipes/fixed.jinja", "--out", "repaired")
    assert read_header(Path("repaired/old.gguf")).get("tokenizer.chat_template") == fixed

    assert "1 current" in run("watch", "own").stdout
    (source / "chat_template.jinja").write_text(template + " ")
    assert "The source changed its own chat template" in run("watch", "own").stdout


@pytest.mark.parametrize("text", ["", "Plain words.", json.dumps({"chat_template": BRIEF})])
def test_a_file_that_is_no_template_is_refused(source, text):
    Path("t.jinja").write_text(text)
    assert "is not a Jinja template" in run("build", source, "--chat-template", "t.jinja", expect=2).stderr


def test_sampling_defaults_and_stop_tokens_are_the_recipes(source):
    tokens = {
        t["content"]: t["id"] for t in json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    }
    stops = [tokens["<|im_end|>"], tokens["<|im_start|>"]]
    edit_json(source / "generation_config.json", temperature=0.9, top_k=7, eos_token_id=stops)
    publish('chat.not_stop_tokens = ["<|im_start|>"]\n[metadata]\ngeneral.sampling.temp = 0.25')
    header = read_header(PUBLISHED)
    assert (header.get("general.sampling.temp"), header.get("general.sampling.top_k")) == (0.25, 7)
    assert tokens["<|im_start|>"] not in [
        v.data for k, v in header.metadata.items() if k.endswith("_token_id") and "bos" not in k
    ]
    assert "temperature 0.25" in Path("published/Modelfile").read_text()
    assert "are the publisher's: temp 0.25" in Path("published/README.md").read_text()
    for value in (None, lambda _: 0.9):
        Path("bad.gguf").write_bytes(rewritten(PUBLISHED, {"general.sampling.temp": value}))
        [file] = run_json("audit", "bad.gguf", "--source", "own", expect=1)["files"]
        assert [check["name"] for check in file["findings"]] == ["generation_defaults"]
    edit_json(source / "generation_config.json", temperature=0.5, eos_token_id=stops[:1])
    assert "its own stop tokens and sampling defaults" in run("watch", "own").stdout


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('metadata."general.sampling.temp" = "warm"', "must be a number"),
        ('metadata."general.sampling.top_p" = 90', "from 0 to 1"),
        ('metadata."general.sampling.top_k" = 0.5', "whole number"),
        ('metadata."general.sampling.temperature" = 1', "it has temp,"),
        ('chat.not_stop_tokens = ["<|im_end|>"]', "because of its name"),
    ],
)
def test_what_cannot_be_replaced_is_refused(source, lines, message):
    assert message in publish(lines, expect=2).stderr


def test_what_a_release_leaves_behind_is_named_and_can_be_removed(source):
    publish(quants='"Q4_0", "Q8_0"')
    assert "Q8_0 stays in published" in publish().stderr
    Path("published/manifest.json").unlink()
    shutil.copy("published/small-Q8_0.gguf", "published/renamed.gguf")
    Path("published/other.gguf").write_bytes(rewritten(PUBLISHED, {"general.name": lambda _: "Other"}))
    for options in (["--adopt"], ["--prune"]):
        said = publish("", *options).stderr
        assert (
            "--remove small-Q8_0.gguf" in said
            and "--remove renamed.gguf" in said
            and "other.gguf" not in said
        )
    assert "part of the release" in publish("", "--remove", PUBLISHED.name, expect=2).stderr
    assert "also holds" not in publish("", "--remove", "small-Q8_0.gguf", "--remove", "renamed.gguf").stderr
    assert sorted(path.name for path in Path("published").glob("*.gguf")) == [
        "other.gguf",
        PUBLISHED.name,
        "small-imatrix.gguf",
    ]


def test_another_source_replaces_a_release_whole(source):
    publish(quants='"Q4_0", "Q8_0"')
    source.rename("moved")
    assert "--replace-source" in publish(source="moved", expect=2).stderr
    publish("", "--replace-source", source="moved")
    assert sorted(p.name for p in Path("published").glob("*.gguf")) == [
        "moved-Q4_0.gguf",
        "moved-Q8_0.gguf",
        "moved-imatrix.gguf",
    ]
    assert "1 current" in run("watch", "own").stdout
