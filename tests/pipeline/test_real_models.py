"""The first three recipes, on their real weights from the Hub."""

import pytest
from llama_cpp import Llama

from ggufpress.formats.header import flag, string
from support.press import PLAIN, retyped, rewritten, run, run_json, statuses

NORMAL = 1


def figures(report, name):
    [check] = [check for check in report["checks"] if check["name"] == name]
    return check["figures"]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    out = tmp_path_factory.mktemp("smollm2")
    report = run_json("build", "smollm2-135m-instruct", "--out", out, PLAIN)
    return report, out / "SmolLM2-135M-Instruct-Q8_0.gguf"


@pytest.mark.new_interpreters
def test_smollm2_passes_every_check_and_answers(smollm2):
    report, path = smollm2
    assert {name for name, status in statuses(report).items() if status != "passed"} <= {
        "token_ids",
        "chat_server",
        "ollama",
    }
    assert figures(report, "token_ids")["probes"] >= 3000
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [answer] = Llama(str(path), verbose=False).create_chat_completion(question, temperature=0, max_tokens=60)[
        "choices"
    ]
    assert "Paris" in answer["message"]["content"]
    assert answer["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("keys", "check"),
    [
        ({"tokenizer.ggml.pre": string("llama-bpe")}, "token_ids"),
        ({"tokenizer.ggml.add_bos_token": flag(True)}, "token_ids"),
        (retyped(1, NORMAL), "token_ids"),
        ({"tokenizer.ggml.merges": lambda merges: merges[:-7] + merges[-6:]}, "vocab_entries"),
    ],
    ids=["another pre", "add_bos flipped", "a special token typed NORMAL", "a late merge removed"],
)
def test_validate_exits_1_on_a_planted_fault(smollm2, tmp_path, bare_machine, keys, check):
    path = tmp_path / "planted.gguf"
    path.write_bytes(rewritten(smollm2[1], keys, without_tensors=True))
    report = run_json("validate", path, "--source", "smollm2-135m-instruct", expect=1)
    assert statuses(report)[check] == "failed"


@pytest.mark.long
def test_gpt2_in_f32_is_transformers_own(tmp_path):
    report = run_json("build", "gpt2", "--quant", "Q8_0", "--split-size", "60M", "--out", tmp_path)
    assert figures(report, "source_outputs")["kl"] < 1e-4
    shards = sorted(tmp_path.glob("*.gguf"))
    assert len(shards) > 1 and max(path.stat().st_size for path in shards) <= 60e6
    text = Llama(str(shards[0]), verbose=False)("One, two, three, four,", temperature=0, max_tokens=2)[
        "choices"
    ][0]["text"]
    assert text.startswith(" five")


@pytest.mark.long
def test_minilm_embeds_as_transformers_does_and_validate_agrees(tmp_path):
    report = run_json("build", "all-minilm-l6-v2", "--out", tmp_path)
    assert figures(report, "source_outputs")["cosine"] > 0.999
    assert (
        "Passed"
        in run("validate", tmp_path / "all-MiniLM-L6-v2-Q4_K_M.gguf", "--source", "all-minilm-l6-v2").stdout
    )


@pytest.mark.long
def test_the_default_rounding_and_fitted_types_lose_far_less_than_ggmls(tmp_path, bare_machine):
    """All three have the same importance matrix, from a quarter of the usual text."""
    recipe = tmp_path / "own.toml"
    recipe.write_text(
        'source = "HuggingFaceTB/SmolLM2-135M-Instruct"\nimatrix = {sample = true, sampled_tokens = 4096}'
    )
    build = ("build", recipe, "--quant", "Q4_K_M", "--quality-tokens", 1024, "--out", tmp_path / "out")

    def losses(*options):
        checks = [check for check in run_json(*build, *options)["checks"] if check["name"] == "quality"]
        return {check["files"][0].rpartition("-")[2]: check["figures"]["kl"] for check in checks}

    ours = losses("--quant", "Q4_K_M_FIT")
    theirs = losses(PLAIN)["Q4_K_M.gguf"]
    assert ours["Q4_K_M.gguf"] < 0.8 * theirs and ours["Q4_K_M_FIT.gguf"] < 0.5 * theirs
