"""An embedder's prompts and length, as sentence-transformers saves and applies them."""

import pytest

from ggufpress.formats.header_reader import read_header
from support.parts import MINILM
from support.press import run, run_json
from support.proofs import in_this_process
from support.small_source import edit_json


@pytest.fixture
def embedder(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, prompts={"query": "query: "}, default_prompt_name="query")
    model.max_seq_length = 200
    model.save(str(tmp_path / "finder"))
    return tmp_path / "finder"


def test_the_length_is_the_context_and_the_default_prompt_leads_the_card(embedder, tmp_path):
    with in_this_process():
        report = run_json("build", embedder, "--quant", "Q8_0", "--out", tmp_path / "out")
    [check] = [check for check in report["checks"] if check["name"] == "sentence_embeddings"]
    assert check["status"] == "limited"
    assert check["figures"]["cosine_without_prompt"] < 0.97 < 0.9999 < check["figures"]["cosine"]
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
