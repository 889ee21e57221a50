"""On trained models: others' rounding passes, ruined quants fail, and the figures are llama-perplexity's."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from ggufpress.formats.output import Output
from ggufpress.measure.texts import builtin_text
from support.compensated import by_blocks, by_columns, compensate
from support.gate import read_back
from support.parts import MINILM, hub_folder, program
from support.press import PLAIN, run, run_json, statuses
from support.proofs import mapped
from support.synthetic import overwrite

DISTILGPT2 = "distilbert/distilgpt2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilgpt2")
    run("convert", DISTILGPT2, "--quant", "F32", "--quant", "Q4_0", "--quant", "Q2_K", "--out", folder, PLAIN)
    return folder


@pytest.mark.parametrize(("quant", "method"), [("Q4_0", by_columns), ("Q2_K", by_blocks)])
def test_compensated_rounding_passes_and_hides_no_swapped_rows(built, quant, method, tmp_path):
    model = mapped(hub_folder(DISTILGPT2))
    tokenizer = Tokenizer.from_file(str(hub_folder(DISTILGPT2) / "tokenizer.json"))
    output = Output(quant, (Path(shutil.copy(built / f"distilgpt2-{quant}.gguf", tmp_path)),))

    def encode(text):
        return tokenizer.encode(text).ids

    compensate(model, output, encode(builtin_text("essays.txt"))[:1000], method, prefix="blk.2.")
    [check] = read_back(model, output, encode=encode)
    assert (check.status, "In 4 of them the rounding errors are compensated" in check.summary) == (
        "passed",
        True,
    )

    name = "blk.2.ffn_down.weight"
    overwrite(output, name, output.tensors[name].read(1, 2) + output.tensors[name].read(0, 1))
    assert list(read_back(model, output, encode=encode)[0].figures["faults"]) == [name]


@pytest.mark.parametrize(("repo", "measure"), [(MINILM, "cosine"), (RERANKER, "score_difference")])
def test_a_releases_only_quant_fails_if_it_is_ruined_unless_the_recipe_allows(
    repo, measure, tmp_path, bare_machine
):
    recipe, out = tmp_path / "tiny.toml", ("--out", tmp_path / "out", "--waive=token_types:Only a test.")
    recipe.write_text(f'source = "{repo}"\nquants = ["Q1_0"]\n')
    [failed] = [
        check for check in run_json("build", recipe, *out, expect=1)["checks"] if check["status"] == "failed"
    ]
    assert (failed["name"], measure in failed["figures"]) == ("quality", True)
    recipe.write_text(recipe.read_text() + "[quality]\nmin_cosine = 0.01\nmax_score_difference = 50\n")
    assert statuses(run_json("build", recipe, *out))["quality"] == "passed"


@pytest.mark.long
def test_the_figures_are_those_of_llama_perplexity(built, tmp_path):
    command, text, logits = program("llama-perplexity"), tmp_path / "text.txt", tmp_path / "logits"
    text.write_text(builtin_text("essays.txt"))
    common = [command, "--ctx-size", "512", "--chunks", "2", "--threads", "2", "--kl-divergence-base", logits]
    # For batches of 32 or more, a build with BLAS does not round the inputs of a quantized matrix.
    common += ["--ubatch-size", "16"]
    subprocess.run(
        [*common, "-m", built / "distilgpt2-F32.gguf", "-f", text], check=True, capture_output=True
    )
    done = subprocess.run(
        [*common, "-m", built / "distilgpt2-Q4_0.gguf", "--kl-divergence"],
        check=True,
        capture_output=True,
        text=True,
    )
    recipe = tmp_path / "own.toml"
    recipe.write_text(f'source = "{DISTILGPT2}"\n[quality]\ntext = "text.txt"\ntokens = 1024\n')
    report = run_json("validate", built / "distilgpt2-Q4_0.gguf", "--source", recipe)
    [ours] = [check["figures"] for check in report["checks"] if check["name"] == "quality"]

    def theirs(title):
        return map(float, re.search(rf"{title} *: +([\d.]+) ± +([\d.]+)", done.stdout + done.stderr).groups())

    kl, error = theirs("Mean +KLD")
    assert (ours["kl"], ours["kl_standard_error"]) == (
        pytest.approx(kl, abs=error),
        pytest.approx(error, rel=0.2),
    )
    assert ours["perplexity"] == pytest.approx(next(theirs(r"Mean PPL\(Q\)")), rel=0.02)
    top, error = theirs("Same top p")
    assert 100 * ours["top1"] == pytest.approx(top, abs=error)
