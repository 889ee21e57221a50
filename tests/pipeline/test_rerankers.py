"""Qwen3's rerankers, which look like chat models, and EmbeddingGemma, which looks like Gemma 3."""

import json

import pytest
import torch

from ggufpress.convert.checkpoint.ranking import RERANK_PROMPT
from ggufpress.formats.output import Output
from ggufpress.formats.vocab import RERANK_TEMPLATE
from ggufpress.runtime.server import find_server, running_server
from support.parts import program
from support.press import rewritten, run, run_json, statuses
from support.proofs import in_this_process, prove
from support.small_source import edit_json
from support.tiny_models import tiny_checkpoint, write_json
from support.trained import CHATML

QUERY, DOCUMENTS = "What protects the town?", ("A wall runs along the river.", "Bread needs flour.")


def reranker(folder, family="qwen3", **settings):
    tiny_checkpoint(folder, family, vocab_size=304, **settings)
    document = json.loads((folder / "tokenizer.json").read_text())
    document["model"]["vocab"] |= {"yes": 300, "no": 301}
    write_json(folder / "tokenizer.json", document)
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    return folder


def test_llama_server_gives_the_chance_of_yes_that_transformers_does(tmp_path):
    import transformers

    source = reranker(tmp_path / "ranker", tie_word_embeddings=True)
    program("llama-server")
    with in_this_process():
        report = run_json("build", source, "--quant", "F32", "--out", tmp_path / "out")
    assert statuses(report)["rerank_server"] == "passed"
    with running_server(find_server(), tmp_path / "out/ranker-F32.gguf", "--reranking") as server:
        ranked = server.request("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS})["results"]
    scores = [row["relevance_score"] for row in sorted(ranked, key=lambda row: row["index"])]
    model, tokenizer = (
        auto.from_pretrained(source)
        for auto in (transformers.AutoModelForCausalLM, transformers.PreTrainedTokenizerFast)
    )
    prompts = [
        tokenizer.encode(RERANK_PROMPT.format(query=QUERY, document=document)) for document in DOCUMENTS
    ]
    expected = [model(torch.tensor([ids])).logits[0, -1, [300, 301]].softmax(0)[0].item() for ids in prompts]
    assert scores == pytest.approx(expected, abs=0.002)
    assert "--reranking" in (tmp_path / "out/README.md").read_text()

    faulty = tmp_path / "ranker-F32.gguf"
    faulty.write_bytes(rewritten(tmp_path / "out" / faulty.name, {RERANK_TEMPLATE: lambda text: text[:-2]}))
    with in_this_process():
        options = ("--source", source, "--waive", "hyperparameters:It would stop this file earlier.")
        assert statuses(run_json("validate", faulty, *options, expect=1))["rerank_server"] == "failed"


def test_a_reranker_with_a_head_of_its_own_keeps_its_scores(tmp_path):
    source = reranker(tmp_path / "ranker", head="ForSequenceClassification", num_labels=1)
    assert prove(source, tmp_path).figures["score_difference"] < 1e-4


def test_a_task_that_the_file_cannot_do_is_refused(tmp_path):
    assert (
        "published for text-ranking" in run("check", reranker(tmp_path / "ranker", "llama"), expect=3).stderr
    )


@pytest.mark.parametrize("kinds", [("sliding", "full"), ("sliding", "sliding"), ("full",)])
def test_embedding_gemma_attends_both_ways_and_has_its_dense_modules(tmp_path, kinds):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}
    gemma = tiny_checkpoint(
        tmp_path / "gemma", "gemma3_text", head="", use_bidirectional_attention=True, **layers
    )
    edit_json(gemma / "tokenizer_config.json", model_max_length=512)
    dense = [
        modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity())
        for sizes in ((64, 128), (128, 64))
    ]
    SentenceTransformer(modules=[modules.Transformer(str(gemma)), modules.Pooling(64), *dense]).save(
        str(tmp_path / "finder")
    )
    edit_json(tmp_path / "finder/tokenizer_config.json", pad_token=None)
    with in_this_process():
        found = statuses(run_json("build", tmp_path / "finder", "--quant", "Q8_0", "--out", tmp_path / "out"))
    assert (found["source_outputs"], found["sentence_embeddings"]) == ("passed", "passed")
    assert "dense_3.weight" in Output("", (tmp_path / "out/finder-Q8_0.gguf",)).tensors
