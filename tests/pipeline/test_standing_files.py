"""A command changes only what it names, and a release remembers how its files were made."""

import json
from pathlib import Path

import pytest

from ggufpress.formats.header_reader import read_header
from ggufpress.measure.texts import builtin_prose
from support.press import PLAIN, UNPROVED, contents, ggufs, rewritten, run, run_json, statuses, tensor_bytes
from support.small_source import TEMPLATE, write_source

pytestmark = pytest.mark.usefixtures("bare_machine")
QUICK = (*UNPROVED, "--quality-tokens", 16)
CAREFUL = ("--rounding", "compensated", "--calibration", "text.txt")
FIXED = ("--chat-template", "fixed.jinja")


@pytest.fixture(autouse=True)
def _inputs(source):
    Path("text.txt").write_text(builtin_prose()[:2000])
    Path("other.txt").write_text(builtin_prose()[2000:4000])
    Path("fixed.jinja").write_text("{# Fixed. #}" + TEMPLATE)


def convert(*options, source="small", expect=0):
    return run("convert", source, "--out", "place", *options, expect=expect)


def publish(*options, source="small", expect=0):
    return run("publish", source, "--to", "place", *QUICK, *options, expect=expect)


def refused(command, *options, **keywords):
    """What the command said. It must have changed nothing."""
    before = contents(Path("place"))
    said = command(*options, expect=2, **keywords).stderr
    assert contents(Path("place")) == before
    return said


def test_another_model_does_not_replace_a_build_or_a_release():
    write_source(Path("other"), seed=1)
    convert("--quant", "Q8_0")
    assert "holds a release of small, not of other" in refused(convert, "--quant", "Q8_0", source="other")
    said = convert("--quant", "F16", "--replace-source", source="other").stderr
    assert "Removed small-Q8_0.gguf from place." in said and [*ggufs("place")] == ["other-F16.gguf"]


def test_a_published_folder_is_no_build_folder(source):
    publish("--quant", "Q8_0")
    write_source(Path("other"), seed=1)
    assert "not of other" in refused(convert, source="other")
    write_source(source, seed=1)
    assert "holds a published release" in refused(convert, "--quant", "Q8_0")


@pytest.mark.parametrize("names", [("Legal", "Medical"), ("Legal", "Legal"), (None, None)])
def test_a_folders_name_is_not_its_identity(names):
    first, second = (["--name", name] * bool(name) + ["--quant", "Q8_0"] for name in names)
    for seed in (1, 2):
        write_source(Path(f"run{seed}/merged"), seed)
    publish(*first, source="run1/merged")
    assert "--replace-source" in refused(publish, *second, source="run2/merged")


def test_a_folder_that_is_moved_or_trained_on_is_the_same_source_and_one_that_is_used_anew_is_not(source):
    convert("--quant", "Q8_0", "--name", "Legal")
    source.rename("moved")
    assert "Nothing to do" in convert("--quant", "Q8_0", "--name", "Legal", source="moved").stderr
    write_source(source, seed=1)
    assert "--replace-source" in refused(convert, "--quant", "Q8_0", "--name", "Medical")
    assert "weights changed" in convert("--quant", "Q8_0", "--name", "Legal").stderr
    assert "which the name Medical would replace" in refused(convert, "--quant", "Q8_0", "--name", "Medical")
    assert "made with --name Legal" in refused(convert, "--quant", "Q8_0")


@pytest.mark.parametrize("command", [convert, publish])
def test_a_quant_is_added_beside_one_that_was_made_otherwise(command):
    command("--quant", "Q4_0", *CAREFUL, *FIXED)
    made = ggufs("place")
    assert "was made with --chat-template, which this command lacks" in refused(command, "--quant", "Q8_0")

    Path("text.txt").unlink()
    said = command("--quant", "Q8_0", *FIXED).stderr
    assert "Q4_0 stays as it was made, with --calibration and --rounding compensated" in said
    assert ggufs("place").items() > made.items() and "small-imatrix.gguf" in made
    assert "would make it otherwise" in refused(command, "--quant", "Q4_0", *FIXED)
    assert "one importance matrix" in refused(
        command, "--quant", "Q5_0", "--calibration", "other.txt", *FIXED
    )

    said = command("--quant", "Q4_0", "--remake", PLAIN).stderr
    assert "Removed small-imatrix.gguf from place." in said
    assert {read_header(path).get("tokenizer.chat_template") for path in Path("place").glob("*.gguf")} == {
        TEMPLATE
    }


def roundings(folder="place"):
    files = json.loads(Path(folder, "manifest.json").read_text())["files"]
    return {file["quant"]: file["rounding"] for file in files if file["role"] == "model"}


@pytest.mark.parametrize("calibration", [(), ("--calibration", "text.txt")])
def test_ggmls_rounding_stays_until_another_is_named_and_new_quants_are_compensated(source, calibration):
    publish("--quant", "Q4_0", PLAIN, *calibration)
    assert "Nothing to do" in publish("--quant", "Q4_0", *calibration).stderr
    write_source(source, seed=1)
    publish("--quant", "Q4_0", "--quant", "Q5_0", "--quant", "Q8_0", "--out", "new-runner", *calibration)
    assert roundings() == {"Q4_0": "ggml", "Q5_0": "compensated", "Q8_0": "ggml"}
    publish("--quant", "Q4_0", "--rounding", "compensated", "--out", "new-runner", *calibration)
    assert roundings()["Q4_0"] == "compensated"


def test_a_build_folder_and_a_release_do_not_change_each_others_rounding(source):
    run("convert", "small", "--quant", "Q4_0", PLAIN)
    assert "Pass --rounding ggml to publish it as it is" in publish("--quant", "Q4_0", expect=2).stderr
    publish("--quant", "Q4_0", PLAIN)
    run("convert", "small", "--quant", "Q4_0", "--rounding", "compensated")
    assert "made otherwise than the published one" in refused(publish, "--quant", "Q4_0", "--seed", 9)
    assert roundings("dist/small") == {"Q4_0": "compensated"}


def test_options_reach_only_the_quants_that_the_command_names():
    convert("--quant", "Q4_0", "--quant", "Q8_0", PLAIN)
    made = ggufs("place")
    convert("--quant", "Q5_0", *CAREFUL, "--split-size", "80k")
    assert ggufs("place").items() > made.items()
    made = ggufs("place")
    assert "Name Q4_0 too" in refused(convert, "--quant", "Q8_0", *FIXED)
    convert("--quant", "F16")
    assert ggufs("place").items() > made.items()


def test_a_header_is_fixed_without_the_calibration_text_but_new_weights_need_it(source):
    publish("--quant", "Q4_K_M", *CAREFUL)
    tensors, matrix = tensor_bytes(Path("place/small-Q4_K_M.gguf")), ggufs("place")["small-imatrix.gguf"]
    (source / "chat_template.jinja").write_text("{# New. #}" + TEMPLATE)
    publish("--out", "new-runner")
    header = read_header(Path("place/small-Q4_K_M.gguf"))
    assert (header.get("tokenizer.chat_template")[:10], header.get("quantize.rounding")) == (
        "{# New. #}",
        "compensated",
    )
    assert (tensor_bytes(Path("place/small-Q4_K_M.gguf")), ggufs("place")["small-imatrix.gguf"]) == (
        tensors,
        matrix,
    )
    write_source(source, seed=1)
    assert "must be made again since its source has changed" in refused(publish, "--out", "new-runner")


def test_publishing_does_not_replace_a_better_file_in_the_build_folder():
    run("convert", "small", *CAREFUL)
    made = ggufs("dist/small")
    assert "Q4_K_M in dist/small was made with --calibration" in publish(expect=2).stderr
    assert ggufs("dist/small") == made


def test_an_edit_of_the_recipe_asks_and_leaving_the_recipe_out_does_not():
    recipe = Path("own.toml")
    recipe.write_text('source = "small"\nquants = ["Q4_0"]\nchat.template = "fixed.jinja"')
    convert(source=recipe)
    assert "was made with --chat-template" in refused(convert, "--quant", "Q4_0")
    recipe.write_text('source = "small"\nquants = ["Q4_0"]')
    convert(source=recipe)
    assert read_header(Path("place/small-Q4_0.gguf")).get("tokenizer.chat_template") == TEMPLATE
    [entry] = [
        file for file in run_json("convert", recipe, "--out", "place", *CAREFUL)["files"] if file["quant"]
    ]
    assert (
        entry["settings"]["values"].keys()
        == entry["settings"]["options"].keys()
        == {"imatrix.calibration", "rounding"}
    )
    assert "text.txt" not in Path("place/manifest.json").read_text()


def test_a_revision_is_not_left_unasked(hub, source):
    hub.put("lab/small", source)
    first = hub.repos["lab/small"].head
    hub.put("lab/small", write_source(source, seed=1))
    convert("--quant", "Q8_0", "--revision", first, source="lab/small")
    assert f"made with --revision {first}" in refused(convert, "--quant", "Q8_0", source="lab/small")


def test_a_file_that_somebody_replaced_is_theirs_until_it_is_named():
    publish("--quant", "Q8_0", "--quant", "Q4_0")
    for folder in ("place", "dist/small"):
        Path(folder, "small-Q4_0.gguf").write_text("mine")
    assert "does not name it" in refused(publish, "--quant", "Q8_0")
    run("convert", "small", "--quant", "F16")
    assert Path("dist/small/small-Q4_0.gguf").read_text() == "mine"


def test_a_vocabulary_stays_beside_quants():
    convert("--vocab-only")
    convert("--quant", "Q8_0")
    assert sorted(ggufs("place")) == ["small-Q8_0.gguf", "small-vocab.gguf"]


def test_a_repair_replaces_no_other_file():
    convert("--quant", "Q8_0")
    Path("small-Q8_0.gguf").write_bytes(
        rewritten(Path("place/small-Q8_0.gguf"), {"tokenizer.ggml.pre": None})
    )

    def repair(*options, expect=0):
        return run(
            "repair", "small-Q8_0.gguf", "--source", "small", "--out", "place", *options, expect=expect
        )

    assert "holds a release" in refused(repair, "--adopt", *FIXED)
    Path("place/manifest.json").unlink()
    assert "already holds another" in refused(repair, *FIXED)
    repair("--adopt", *FIXED)
    repair(*FIXED)


def test_chats_are_read_as_chats_under_any_name():
    chats = [{"messages": [{"role": "user", "content": line}]} for line in builtin_prose()[:3000].split(". ")]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    run("convert", "small", "--quant", "Q4_0", "--calibration", "chats.jsonl", "--out", "right")
    for name, text in {
        "chats.json": Path("chats.jsonl").read_text(),
        "chats.txt": Path("chats.jsonl").read_text(),
        "array.JSON": json.dumps(chats, indent=1),
    }.items():
        Path(name).write_text(text)
        convert("--quant", "Q4_0", "--calibration", name)
        assert ggufs("place") == ggufs("right")


def test_a_text_that_is_renamed_to_rows_is_read_again():
    Path("rows.txt").write_text(
        "\n".join(json.dumps({"text": line}) for line in builtin_prose()[:3000].split(". "))
    )
    convert("--quant", "Q4_0", "--calibration", "rows.txt")
    Path("rows.txt").rename("rows.jsonl")
    assert "read in another format" in convert("--quant", "Q4_0", "--calibration", "rows.jsonl").stderr
    run("convert", "small", "--quant", "Q4_0", "--calibration", "rows.jsonl", "--out", "right")
    assert ggufs("place") == ggufs("right")


def test_a_check_that_lacked_memory_is_owed_and_a_bound_that_it_would_test_stops_the_publish():
    Path("recipes").mkdir()
    recipe, lines = (
        Path("recipes/own.toml"),
        'source = "../small"\nquants = ["Q4_0"]\ndestination.to = "place"\n',
    )
    lines += 'waivers.source_outputs = "No."\nwaivers.chat_server = "No."\nquality.tokens = 16\n'
    lines += 'waivers.loads = "The runner is small."\n'
    recipe.write_text(lines)
    [task] = run_json("republish", "--memory", "50k", expect=2)["failed"]
    assert "must run a compensated quant" in task["error"]
    lines += 'rounding = "ggml"\n'
    recipe.write_text(lines + "quality.max_kl = 0.001")
    [task] = run_json("republish", "--memory", "50k", expect=1)["failed"]
    assert "quality" in task["error"] and not ggufs("place")
    recipe.write_text(lines)
    run("republish", "--memory", "50k")
    assert statuses(json.loads(Path("place/report.json").read_text()))["loads"] == "waived"
    assert "Nothing to do" in run("republish", "--memory", "60k").stderr
    assert "there is memory now for loads" in run("republish").stderr
    assert statuses(json.loads(Path("place/report.json").read_text()))["loads"] == "passed"


def test_a_bound_of_a_measure_that_the_model_lacks_fails():
    Path("own.toml").write_text('source = "small"\nquality.min_cosine = 0.99')
    assert "min_cosine cannot be tested" in run("build", "own.toml", "--quant", "Q8_0", expect=1).stderr
