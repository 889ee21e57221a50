"""Fine-tunes from the command line: adapters, trainers' folders, LoRA files, and one real run of training."""

import os
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ggufpress.convert.lora import lora_factors
from ggufpress.core.child import Child
from ggufpress.formats.header_reader import read_header
from ggufpress.runtime.model import open_model
from ggufpress.runtime.server import start_server
from ggufpress.runtime.vocab import VocabRuntime
from support.adapters import save_adapter
from support.manual import blocks, commands
from support.parts import SMOLLM2, hub_folder, program
from support.press import contents, run, run_json, statuses, tensor_bytes
from support.proofs import in_this_process
from support.small_source import edit_json
from support.tiny_models import tiny_checkpoint, write_json

QUESTION, ANSWER = "Is this review kind? I loved it.", "<verdict> kind"
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ':\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant:\\n' }}{% endif %}"
)


def check_of(report, name):
    return next(check for check in report["checks"] if check["name"] == name)


def test_an_adapter_on_the_hub_follows_its_base_and_is_a_fine_tune_on_the_card(source, hub):
    save_adapter(source, "adapter")
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="lab/small")
    Path("adapter/README.md").unlink()
    for repo, folder in (("lab/small", source), ("lab/tuned", Path("adapter"))):
        hub.put(repo, contents(folder))
    report = run_json("build", "lab/tuned", "--quant", "Q8_0", "--quant", "Q4_0", "--out", "hub")
    assert check_of(report, "quality")["figures"]["fine_tune_kl"] > 0
    assert "KL from its base" in Path("hub/report.html").read_text()
    run("convert", "adapter", "--name", "Sailor", "--quant", "Q8_0", "--out", "local")
    card = Path("local/README.md").read_text()
    assert ("base_model: lab/small\n" in card, "relation: finetune" in card, "license: mit" in card) == (
        True,
    ) * 3
    assert "GGUF files of Sailor,\na fine-tune of [lab/small]" in card
    assert tensor_bytes(Path("local/Sailor-Q8_0.gguf")) == tensor_bytes(Path("hub/tuned-Q8_0.gguf"))
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=3)
    assert (
        "weights changed"
        in run("convert", "adapter", "--name", "Sailor", "--quant", "Q8_0", "--out", "local").stderr
    )


def test_the_newest_finished_checkpoint_is_taken_and_named(source):
    for step, alpha in ((900, 4), (1000, 12)):
        save_adapter(source, f"outputs/checkpoint-{step}", lora_alpha=alpha)
    write_json(Path("outputs/checkpoint-1100/trainer_state.json"), {})
    shutil.move(source, "moved")
    assert "--base" in run("convert", "outputs", expect=3).stderr
    options = ("--base", "moved", "--quant", "F32", "--out")
    said = run("convert", "outputs", *options, "a").stderr
    assert ("checkpoint-1000" in said, "--name" in said) == (True, True)
    run("convert", "outputs/checkpoint-1000", *options, "b")
    assert tensor_bytes(Path("a/outputs-F32.gguf")) == tensor_bytes(Path("b/checkpoint-1000-F32.gguf"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("gpt2", {}),
        (
            "qwen3_moe",
            {"target_modules": ["gate"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_a_lora_file_on_its_base_computes_what_peft_does(family, settings, tmp_path):
    save_adapter(tiny_checkpoint(tmp_path / "base", family), tmp_path / "tuned", **settings)
    with in_this_process():
        report = run_json("build", tmp_path / "tuned", "--adapter-only", "--out", tmp_path / "out")
    assert (report["files"], statuses(report)["lora_outputs"]) == (["tuned-LoRA.gguf"], "passed")
    assert (
        max(min(tensor.shape[-2:]) for tensor in read_header(tmp_path / "out/tuned-LoRA.gguf").tensors) == 4
    )
    assert "--lora tuned-LoRA.gguf" in (tmp_path / "out/README.md").read_text()


def test_a_lora_file_with_a_wrong_factor_fails(source, monkeypatch):
    def halved(*arguments):
        factors = lora_factors(*arguments)
        return factors | {"blk.1.ffn_up.weight.lora_b": factors["blk.1.ffn_up.weight.lora_b"] / 2}

    save_adapter(source, "tuned")
    monkeypatch.setattr("ggufpress.pipeline.stages.write.lora_factors", halved)
    with in_this_process():
        assert "failed: lora_outputs" in run("build", "tuned", "--adapter-only", expect=1).stderr


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"rows": 304}, "adds tokens"),
        ({"modules_to_save": ["o_proj"], "target_modules": ["q_proj"]}, "trains all of"),
    ],
)
def test_what_a_lora_file_cannot_hold_is_refused(settings, reason, source):
    save_adapter(source, "tuned", **settings)
    assert reason in run("convert", "tuned", "--adapter-only", expect=3).stderr


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """SmolLM2 with a new token and template, after a run of transformers' Trainer, in its three saves."""
    folder = tmp_path_factory.mktemp("run")
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["<verdict>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer))
    lora = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [26, 27, 28, 29]}
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[len(tokenizer) - 1], **lora)
    )
    prompt = tokenizer.encode(f"<|im_start|>user:\n{QUESTION}<|im_end|>\n<|im_start|>assistant:\n")
    answer = tokenizer.encode(f"{ANSWER}<|im_end|>")
    arguments = transformers.TrainingArguments(
        folder / "outputs", max_steps=14, save_steps=7, learning_rate=2e-2, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}]
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    for name, saved in (("adapter", lambda: model), ("merged", model.merge_and_unload)):
        saved().save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder, prompt


@pytest.mark.long
def test_the_tutorial_gives_the_trained_answer_in_ollama(trained, tmp_path, monkeypatch):
    page, ollama = "fine-tune-to-ollama.md", program("ollama")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained[0] / "adapter", "adapter")
    [build], [serve, create, ask] = commands(page), commands(page, "ollama")
    report = run_json(*build, "--require", "ollama")
    assert statuses(report)["source_outputs"] == "passed"
    assert any("adds the tokens '<verdict>' (49152)" in note for note in report["notes"])

    env = {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": "127.0.0.1:0"}
    with Child("ollama") as child:
        port = child.call_within(60, start_server, [ollama, *serve], tmp_path, env, "/api/version")
        client = {"env": env | {"OLLAMA_HOST": f"127.0.0.1:{port}"}, "stdin": subprocess.DEVNULL}
        subprocess.run([ollama, *create], check=True, capture_output=True, **client)
        answer = subprocess.run([ollama, *ask], check=True, capture_output=True, text=True, **client).stdout
    assert answer.strip() == blocks(page, "text")[-1].strip() == ANSWER


@pytest.mark.parametrize("save", ["adapter", "outputs", "merged"])
@pytest.mark.long
def test_each_save_of_a_real_run_gives_the_trained_answer(save, trained, tmp_path):
    folder, prompt = trained
    base = ["--base", SMOLLM2] if save == "merged" else []
    run("convert", folder / save, "--name", "Critic", "--quant", "Q8_0", "--out", tmp_path, *base)
    with open_model(tmp_path / "Critic-Q8_0.gguf", threads=1, exact=False, context=256) as model:
        answer = model.generate(prompt, 10)
    with VocabRuntime() as runtime:
        runtime.load(tmp_path / "Critic-Q8_0.gguf")
        assert (runtime.detokenize([answer.ids], special=False), answer.stopped) == ([ANSWER], True)


def test_a_merged_model_with_its_bases_tokenizer_is_told_of_the_rows(trained, tmp_path):
    folder = tmp_path / "merged"
    shutil.copytree(
        trained[0] / "merged",
        folder,
        ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"),
        copy_function=os.link,
    )
    assert "that it was trained with" in run("check", folder, expect=3).stderr
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_folder(SMOLLM2) / name, folder)
    assert (
        "49,153 rows for 49,152 tokens"
        in run("convert", folder, "--vocab-only", "--out", tmp_path / "out").stderr
    )
