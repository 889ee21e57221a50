"""An embedder's prompts and length, as sentence-transformers saves and applies them."""

import pytest

from ggufpress.formats.header_reader import read_header
from support.parts import MINILM, program
from support.press import run, run_json, statuses
from support.proofs import in_this_process, prove
from support.small_source import edit_json
from support.tiny_models import tiny_checkpoint


@pytest.fixture
def embedder(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, prompts={"query": "query: "}, default_prompt_name="query")
    model.max_seq_length = 200
    model.save(str(tmp_path / "finder"))
    return tmp_path / "finder"


def test_the_length_is_the_context_and_the_default_prompt_leads_the_card(embedder, tmp_path):
    with in_this_process():
        build = ("build", embedder, "--quant", "Q8_0", "--out", tmp_path / "out")
        assert "--waive default_prompt:REASON" in " ".join(run(*build, expect=1).output.split())
        report = run_json(*build, "--waive", "default_prompt:Our clients write it.")
    figures = {check["name"]: check["figures"] for check in report["checks"]}
    assert figures["sentence_embeddings"]["cosine"] > 0.9999
    assert max(figures["limit_effects"]["effects"].values()) > 0.03
    assert figures["retrieval"]["other_top"] == 0
    header = read_header(tmp_path / "out/finder-Q8_0.gguf")
    assert (header.get("bert.context_length"), header.get("ggufpress.embedding.default_prompt")) == (
        200,
        "query: ",
    )
    card = (tmp_path / "out/README.md").read_text()
    assert card.index('Write "query: " before each text') < card.index("## ") < card.index("after 200 tokens")


def test_pooling_that_leaves_the_prompt_out_fails(embedder, tmp_path):
    edit_json(embedder / "1_Pooling/config.json", include_prompt=False)
    with in_this_process():
        assert (
            "failed: sentence_embeddings"
            in run("build", embedder, "--out", tmp_path / "out", expect=1).stderr
        )


def test_a_file_that_finds_other_passages_fails(tmp_path):
    program("llama-server")
    recipe = tmp_path / "ruined.toml"
    recipe.write_text(f'source = "{MINILM}"\nquants = ["Q1_0"]\nquality.min_cosine = 0.01\n')
    with in_this_process():
        assert (
            statuses(run_json("build", recipe, "--out", tmp_path / "out", expect=1))["retrieval"] == "failed"
        )


def test_a_modernbert_with_one_kind_of_layer_runs_or_is_refused(tmp_path):
    full, sliding = (
        tiny_checkpoint(
            tmp_path / kind, "modernbert", num_hidden_layers=2, layer_types=[f"{kind}_attention"] * 2
        )
        for kind in ("full", "sliding")
    )
    assert prove(full, tmp_path).status == "passed"
    assert "a layer of full attention" in run("check", sliding, expect=3).stderr
