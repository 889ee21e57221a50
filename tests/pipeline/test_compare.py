"""`compare`, on files that llama.cpp's own tools quantized."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ggufpress import pipeline
from ggufpress.formats.header import Header
from ggufpress.hub.files import HubFiles
from ggufpress.measure.own_texts import read_own_texts
from ggufpress.measure.paired import Measured, pair_with_best
from ggufpress.measure.texts import builtin_prose
from ggufpress.measure.tool_calls import call_in
from ggufpress.pipeline.request import resolve
from ggufpress.pipeline.source_text import open_source_text
from ggufpress.recipes.options import Options
from support.adapters import save_adapter
from support.manual import commands
from support.parts import SMOLLM2, hub_folder, other_runtime, program
from support.press import rewritten, run, run_json
from support.published import converted, quantized, unquantized
from support.small_source import write_source
from support.tiny_models import tiny_checkpoint

FEW = ("--tokens", 1024)


@pytest.fixture
def whole(source):
    return unquantized(source, Path("theirs"))


def by_name(comparison):
    return {Path(file["path"]).name: file for file in comparison["files"]}


def test_the_figures_are_llama_perplexitys(source, whole):
    quant = quantized(whole, "Q4_0")
    Path("text.txt").write_text(builtin_prose()[:4000].strip())

    def perplexity(model, *options):
        command = [program("llama-perplexity"), "-m", model, "-f", "text.txt", "--chunks", "4", *options]
        return subprocess.run(
            [*command, "--kl-divergence-base", "base"], capture_output=True, text=True
        ).stdout

    perplexity(whole)
    theirs = perplexity(quant, "--kl-divergence")
    ours = pipeline.compare(quant, source=source, texts=["text.txt"], tokens=2048, runtime=[other_runtime()])
    kl, error = map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", theirs).groups())
    measures = ours.files[0].measures
    assert (measures["kl"], measures["kl_standard_error"]) == pytest.approx((kl, error), rel=0.03)
    assert 100 * measures["top1"] == pytest.approx(float(re.search(r"Same top p: +(\S+)", theirs)[1]), abs=1)


def test_files_of_other_models_are_named_and_not_ranked(source, whole, tmp_path):
    right = quantized(whole, "Q4_0")
    save_adapter(source, tmp_path / "adapter")
    others = {"adapted": tmp_path / "adapter", "seed": write_source(tmp_path / "seed", 1)}
    for name, folder in (others | {"tokens": tiny_checkpoint(tmp_path / "tokens")}).items():
        run("convert", folder, "--quant", "Q8_0", "--name", name, "--out", f"theirs/{name}")
    Path("theirs/cut-Q4_0.gguf").write_bytes(right.read_bytes()[:-999])
    Path("theirs/<b>x&amp;-Q4_0.gguf").write_bytes(rewritten(right, {"tokenizer.ggml.pre": None}))
    files = by_name(run_json("compare", "theirs", "--source", source, *FEW, expect=1))
    assert {name: file["standing"] for name, file in files.items()} == {
        "small-BF16.gguf": "ranked",
        "small-Q4_0.gguf": "ranked",
        "<b>x&amp;-Q4_0.gguf": "ranked",
        "adapted-Q8_0.gguf": "another model",
        "seed-Q8_0.gguf": "another model",
        "tokens-Q8_0.gguf": "another vocabulary",
        "cut-Q4_0.gguf": "failed",
    }
    assert (files["<b>x&amp;-Q4_0.gguf"]["audit"], files["small-Q4_0.gguf"]["audit"]) == ("repair", "leave")
    assert files["small-Q4_0.gguf"]["pairing"]["verdict"] == "no clear difference"
    assert [*files["small-Q4_0.gguf"]["by_text"]] == ["prose", "code", "chat", "other languages"]
    assert files["small-BF16.gguf"]["measures"]["kl"] < 1e-6 and not files["seed-Q8_0.gguf"]["measures"]
    page = Path("dist/comparison.html").read_text()
    assert "&lt;b&gt;x&amp;amp;-Q4_0.gguf" in page and "<svg" in page


def test_downloads_go_one_at_a_time_within_the_disk(hub, whole, monkeypatch):
    hub.put(
        "them/small-GGUF",
        {path.name: path.read_bytes() for path in (quantized(whole, q) for q in ("Q4_0", "Q8_0"))},
    )
    command = ("compare", "hf://them/small-GGUF", "--baseline", whole, *FEW)
    held, download = [], HubFiles.download

    def counted(*arguments):
        path = download(*arguments)
        held.append(len([each for each in Path().rglob("small-Q*.gguf") if "theirs" not in each.parts]))
        return path

    monkeypatch.setattr(HubFiles, "download", counted)
    assert "--max-disk is 600.0 kB" in run(*command, "--max-disk", "600K", expect=2).stderr
    assert not held
    assert len(run_json(*command, "--max-disk", "900K")["files"]) == 2
    assert held == [1, 1]


def test_a_baseline_of_another_model_is_refused(source, whole, tmp_path):
    other = unquantized(tiny_checkpoint(tmp_path / "other"), Path("others"))
    assert (
        "not of this source"
        in run("compare", whole, "--source", source, "--baseline", other, expect=2).stderr
    )


def test_of_a_chat_only_the_assistants_tokens_are_scored(source):
    turns = [("user", "Who?"), ("assistant", "The ferry."), ("user", "When?"), ("assistant", "At nine.")]
    Path("c.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))
    with open_source_text(resolve(source, Options())) as text:
        own = read_own_texts([Path("c.jsonl")], "causal", Header({}), text.tokenizer, [2], 999)
        assert text.tokenizer.decode([own.evaluation.targets]) == ["The ferry.<|im_end|>At nine.<|im_end|>"]


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        (
            '<tool_call>{"name": "tide", "arguments": {"port": "Hull", "day": 2}}</tool_call>',
            'Let me see.\n<tool_call>{"arguments":{"day":2,"port":"Hull"},"name":"tide"}</tool_call>',
            '<tool_call>{"name": "tide", "arguments": {"port": "Hull", "day": 3}}</tool_call>',
        ),
        ('[TOOL_CALLS]tide[ARGS]{"a": 1}', '[TOOL_CALLS]tide[ARGS]{"a":1}', '[TOOL_CALLS]time[ARGS]{"a": 1}'),
        ("[tide(a={}, b=1)]", "The tide tool can. [tide(a={}, b=1)]", "[tide(a={}, b=2)]"),
        (
            "<function=tide>\n<parameter=a>1",
            "<function=tide> <parameter=a>1",
            "<function=tide><parameter=a>2",
        ),
    ],
)
def test_calls_are_the_same_by_their_tools_and_arguments(one, same, other):
    first, second, third = (call_in(answer, ["tide", "time"]) for answer in (one, same, other))
    assert first == second != third and third
    assert call_in("The tide is high at this time.", ["tide", "time"]) is None


@pytest.mark.parametrize(
    ("size", "shift", "verdict"),
    [
        (1000, -0.01, "better"),
        (1000, 0.01, "worse"),
        (1000, 0, "no clear difference"),
        (1020, -0.01, "closer, but larger"),
        (980, 0.01, "smaller, but further"),
    ],
)
def test_better_is_said_only_when_it_is_so(size, shift, verdict):
    random = np.random.default_rng(0)
    shared = random.exponential(1, 4096)  # It hides the shift from all but a paired comparison.
    file, rival, poor = (
        Measured(name, each, {"kl": shared + more + random.normal(0, 0.02, 4096)})
        for name, each, more in (("a", size, shift), ("b", 1000, 0), ("c", 1000, 1))
    )
    pairing = pair_with_best(file, [poor, file, rival])
    assert (pairing.other, pairing.verdict) == ("b", verdict)


@pytest.mark.parametrize(
    "is_real",
    [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.real_models)],
)
def test_the_tutorial_goes_from_anothers_files_to_a_release(source, is_real, request):
    name = "theirs/SmolLM2-135M-Instruct-BF16.gguf"
    if is_real:
        source = hub_folder(SMOLLM2)
        whole = converted(source, Path(name))
        Path("text.txt").write_text(builtin_prose() * 8)
        subprocess.run([program("llama-imatrix"), "-m", whole, "-f", "text.txt", "-o", "m.gguf"], check=True)
    else:
        whole = unquantized(source, Path("theirs"), "SmolLM2-135M-Instruct")
    quantized(whole, "Q4_K_M", *["--imatrix", "m.gguf"] * is_real)
    hub = request.getfixturevalue("hub")
    hub.put(SMOLLM2, source)
    hub.put("them/SmolLM2-135M-Instruct-GGUF", Path("theirs"))
    build, compare, publish = commands("improve-a-release.md")
    run(*build)
    shown = run(*compare).stdout
    print(shown)
    assert not is_real or re.search(r" better: -\S+ ± \S+ from #\d", shown)
    run(*publish)
    assert "SmolLM2-135M-Instruct-Q4_K_M_COPY.gguf" in hub.repos["you/SmolLM2-135M-Instruct-GGUF"].files
