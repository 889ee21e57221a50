"""What may leave the machine, and for whom."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, snapshot_download

from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import read_imatrix
from support.adapters import save_adapter
from support.press import UNPROVED, contents, rewritten, run, run_json
from support.small_source import edit_json

REPO, SECRET = "me/small-GGUF", "Quillfeather"
QUICK = (*UNPROVED, "--quality-tokens", 16)


def publish(source, *options, expect=0, quant="Q4_0"):
    return run("publish", source, "--to", f"hf://{REPO}", "--quant", quant, *QUICK, *options, expect=expect)


def held(hub):
    return {name: hub.read(REPO, name) for name in hub.repos[REPO].files}


def holding(files, word):
    return sorted(name for name, data in files.items() if word.encode() in data or word in name)


def write_chats(path):
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"Is {SECRET} in ward {n}?"},
                {"role": "assistant", "content": "Yes."},
            ]
        }
        for n in range(20)
    ]
    Path(path).write_text("\n".join(map(json.dumps, chats)))
    return path


def test_a_calibration_text_and_its_name_stay_private_until_the_recipe_asks(hub, source, bare_machine):
    chats = write_chats(f"{SECRET}.jsonl")
    publish(source, "--calibration", chats)
    assert holding(held(hub), SECRET) == holding(contents(Path("dist")), SECRET) == []
    assert b"came from the publisher, and is not published" in hub.read(REPO, "README.md")

    recipe = Path("own.toml")
    recipe.write_text(f'source = "small"\n[imatrix]\ncalibration = "{chats}"\npublish_text = true')
    publish(recipe)
    assert hub.read(REPO, "small-calibration.txt").startswith(f"<|im_start|>user\nIs {SECRET}".encode())
    assert read_header(Path("dist/own/small-Q4_0.gguf")).get("quantize.imatrix.dataset") == chats

    recipe.write_text(recipe.read_text().replace("true", "false"))
    said = publish(recipe).stderr
    assert holding(held(hub), SECRET) == []
    assert f"Removed small-calibration.txt from hf://{REPO}" in said
    assert "on the Hub still holds small-calibration.txt" in said and "Computing the importance" not in said


def test_a_supplied_matrix_loses_the_name_of_its_text(hub, source, bare_machine):
    chats = write_chats(f"{SECRET}.jsonl")
    Path("own.toml").write_text(f'source = "small"\n[imatrix]\ncalibration = "{chats}"\npublish_text = true')
    run("convert", "own.toml", "--quant", "Q4_0")
    assert read_imatrix(Path("dist/own/small-imatrix.gguf")).dataset == chats
    publish(source, "--imatrix", "dist/own/small-imatrix.gguf")
    assert holding(held(hub), SECRET) == []


def test_what_the_model_wrote_is_not_published_and_is_not_sampled_again(hub, source, bare_machine):
    recipe = 'source = "small"\n[imatrix]\nsample = true\nsampled_tokens = 512\n'
    Path("own.toml").write_text(recipe)
    publish("own.toml")
    assert not [name for name in held(hub) if name.endswith(".txt")]
    matrix = hub.read(REPO, "small-imatrix.gguf")
    (source / "chat_template.jinja").write_text(
        json.loads((source / "tokenizer_config.json").read_text())["chat_template"] + " "
    )
    said = publish("own.toml", "--out", "new-runner").stderr
    assert "Sampling" not in said and "Reusing the bytes of 20 of 20" in said
    assert hub.read(REPO, "small-imatrix.gguf") == matrix


def test_the_models_answers_stay_in_the_build_folder(hub, source, bare_machine, monkeypatch):
    monkeypatch.setattr("ggufpress.validate.quants.baseline.predicts_prose", lambda *_: True)
    monkeypatch.setattr(
        "ggufpress.validate.checks.quality.sample_answer", lambda *_: {"question": "Who?", "answer": SECRET}
    )
    publish(source, "--waive", "chat_stops:The weights are random.", quant="Q8_0")
    assert "small/report.html" in holding(contents(Path("dist")), SECRET)
    assert holding(held(hub), SECRET) == []


def test_a_corpus_gives_no_example_and_a_named_model_does_not_name_its_folder(hub, source, bare_machine):
    folder = source.rename(f"{SECRET}-run")
    Path("corpus.txt").write_text(f"{SECRET} is in ward 12.")
    Path("own.toml").write_text(f'source = "{folder}"\nname = "Small"\n[tokenizer]\npre = "qwen2"')
    publish(
        "own.toml",
        "--corpus",
        "corpus.txt",
        "--waive",
        "token_ids:It is wrong.",
        "--waive",
        "chat:So is this.",
    )
    [check] = [c for c in json.loads(hub.read(REPO, "report.json"))["checks"] if c["name"] == "token_ids"]
    assert (check["status"], check["examples"]) == ("waived", [])
    assert holding(held(hub), SECRET) == []


def test_only_licences_are_published_as_licences(hub, source, bare_machine):
    licences = [
        "LICENSE", "Licence.md", "LICENSE-MODEL", "MODEL_LICENSE.pdf", "LICENSE-APACHE-2.0",
        "LICENSE-MIT.txt",
        "NOTICE", "THIRD_PARTY_NOTICES.txt", "COPYING.LESSER", "USE_POLICY.md", "Acceptable Use Policy.txt",
    ]  # fmt: skip
    others = [
        "license_key.txt", "license_plates_train.jsonl", "notice_to_employees.docx",
        "notice_to_employees.txt",
        "LICENSE.key", "drivers license.pdf", "license.csv", "LICENSE.bak", "eviction-notice.md", "policy.md",
        "license_20260114.txt", "Terms of Acme.txt",
    ]  # fmt: skip
    for name in (*licences, *others):
        (source / name).write_text(name)
    said = publish(source, "--dry-run").stderr
    assert "license_key.txt is not published. If it is a licence" in said

    def planned(source):
        files = run_json("publish", source, "--to", "there", "--dry-run")["planned"]
        return sorted(file["name"] for file in files if file["kind"] == "licence")

    assert planned(source) == sorted(licences)
    Path("own.toml").write_text('source = "small"\ncard.license_files = ["Terms of Acme.txt"]')
    assert planned("own.toml") == sorted([*licences, "Terms of Acme.txt"])
    publish(source)
    assert sorted(held(hub).keys() & {*licences, *others}) == sorted(licences)


def test_a_gated_repository_is_not_a_private_one(hub, source, bare_machine):
    hub.put(REPO, {"README.md": "x"}, gated=True)
    assert "public and gated" in publish(source, "--private", expect=4).stderr
    hub.put("lab/small", source, private=True)
    assert "lab/small is private" in publish("lab/small", expect=2).stderr
    assert not hub.requests("preupload")


def test_a_repository_that_is_made_public_during_the_build_gets_no_commit(hub, source, bare_machine):
    hub.plant("PUT /lfs", action=lambda: setattr(hub.repos[REPO], "private", False))
    assert "no longer private" in publish(source, "--private", expect=4).stderr
    assert not hub.requests("/commit/")


@pytest.mark.parametrize("route", ["adapter", "adapter and --base", "--base", "source", "links", "deleted"])
def test_a_private_model_is_private_by_its_path_in_the_cache_too(hub, source, route):
    hub.put("lab/unreleased", source, private=True)
    cached = Path(snapshot_download("lab/unreleased"))
    if route.startswith("adapter"):
        save_adapter(source, "adapter")
    if route == "adapter":
        edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path=str(cached))
    if route == "links":
        Path("linked").mkdir()
        for path in cached.iterdir():
            Path("linked", path.name).symlink_to(path)
    if route == "deleted":
        del hub.repos["lab/unreleased"]
    arguments = {
        "adapter": ["adapter"],
        "adapter and --base": ["adapter", "--base", cached],
        "--base": [source, "--base", "lab/unreleased"],
        "links": ["linked"],
    }.get(route, [cached])
    assert "lab/unreleased is " in publish(*arguments, expect=2).stderr
    assert REPO not in hub.repos
    for consent in ("--private", "--allow-public"):
        publish(*arguments, consent, "--dry-run")


def test_consent_belongs_to_one_source(hub, source, bare_machine):
    hub.put("lab/small-1", source, gated=True)
    hub.put("lab/small-2", source, gated=True)
    hub.put(f"lab/small-{SECRET}", source, private=True)
    Path("recipes").mkdir()
    Path("recipes/family.toml").write_text(
        'source = "lab/small-1"\nquants = ["Q8_0"]\n'
        'waivers.source_outputs = "No."\nwaivers.chat_server = "No."\nquality.tokens = 16\n'
        '[destination]\nto = "hf://me/{name}-GGUF"\nallow_public = true\n'
        '[[watch]]\nauthor = "lab"\npattern = "small-*"'
    )
    result = run("republish", "--json", expect=2)
    [failed] = json.loads(result.stdout)["failed"]
    assert "lab/small-2 is gated" in failed["error"] and "a recipe of its own" in failed["error"]
    assert [repo for repo in hub.repos if repo.startswith("me/")] == ["me/small-1-GGUF"]
    assert SECRET not in result.output


def test_a_repair_from_a_private_source_needs_consent(hub, source, bare_machine):
    run("convert", source, "--quant", "Q8_0")
    hub.put(
        REPO, {"small-Q8_0.gguf": rewritten(Path("dist/small/small-Q8_0.gguf"), {"tokenizer.ggml.pre": None})}
    )
    hub.put("lab/small", source, private=True)
    repair = ("repair", f"hf://{REPO}", "--source", "lab/small", "--publish")
    assert "lab/small is private" in run(*repair, expect=2).stderr
    assert "repaired" in run(*repair, "--allow-public").stdout


def test_every_licence_is_named(hub, source, bare_machine):
    (source / "README.md").write_text("---\nlicense: [llama3.2, Gemma]\n---\n")
    publish(source)
    card = ModelCard(hub.read(REPO, "README.md").decode())
    assert card.data.license == ["llama3.2", "gemma"]
    assert "licences (llama3.2 and gemma) apply" in card.text
    assert read_header(Path("dist/small/small-Q4_0.gguf")).get("general.license") == "llama3.2,gemma"


def test_a_merged_adapter_stays_under_the_licence_of_its_base_too(source):
    save_adapter(source, "adapter")
    Path("adapter/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    for options, expected in (
        (["--quant", "Q8_0"], ["apache-2.0", "mit"]),
        (["--adapter-only"], "apache-2.0"),
    ):
        run("convert", "adapter", "--out", "out", *options)
        assert ModelCard.load("out/README.md").data.license == expected
        shutil.rmtree("out")


def test_a_dry_run_lists_what_the_real_run_then_sends_and_removes(hub, source, bare_machine):
    (source / "LICENSE").write_text("Terms.")
    options = ("--calibration", write_chats("chats.jsonl"), "--private")
    said = publish(source, *options, "--dry-run").stdout
    assert f"hf://{REPO} is private" in said and "importance matrix" in said
    assert REPO not in hub.repos and not Path("dist").exists()
    for more in (options, ("--prune",)):
        quant = "Q8_0" if "--prune" in more else "Q4_0"
        planned = json.loads(publish(source, *more, "--dry-run", "--json", quant=quant).stdout)
        done = json.loads(publish(source, *more, "--json", quant=quant).stdout)
        assert {file["name"] for file in planned["planned"]} == held(hub).keys() - {".gitattributes"}
        assert planned["removed"] == done["removed"]
    assert done["removed"] == ["small-Q4_0.gguf", "small-imatrix.gguf"]
    assert "no file would be sent" in publish(source, "--dry-run", quant="Q8_0").stdout
