"""llama.cpp's script as a route for architectures and projectors."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from safetensors.numpy import load_file, save_file

from ggufpress import pipeline
from ggufpress.core.errors import SourceError
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.output import Output
from ggufpress.runtime.converter import converter_tree
from ggufpress.runtime.install import find_runtime
from ggufpress.runtime.script import Script
from support.adapters import save_adapter
from support.packed_models import pack_awq, pack_mlx
from support.parts import llama_cpp_tree, program
from support.press import contents, run, run_json, statuses
from support.proofs import in_this_process
from support.small_source import ROWS, edit_json, write_tokenizer
from support.synthetic import llama_quantize, stored_tensors
from support.tiny_models import rope, tiny_checkpoint
from tests.support.synthetic import overwrite

SIZES = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
PLANTED = "import pathlib\npathlib.Path({!r}).write_text('ran')\n"


def saved(model, folder):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 0.5 if parameter.ndim == 1 else 0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def cohere2(tmp_path_factory):
    from transformers import Cohere2Config, Cohere2ForCausalLM

    return saved(
        Cohere2ForCausalLM(Cohere2Config(**SIZES | {"num_hidden_layers": 4}, **TOKENS)),
        tmp_path_factory.mktemp("cohere2"),
    )


@pytest.mark.new_interpreters
def test_cohere2_passes_the_gate_by_way_of_the_script_which_gets_no_code_to_run(cohere2, hub, tmp_path):
    source, sign = shutil.copytree(cohere2, tmp_path / "cohere"), tmp_path / "sign"
    (source / "own.py").write_text(PLANTED.format(str(sign)))
    edit_json(
        source / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    hub.put("lab/cohere", source)
    with patch.dict(sys.modules, torch=None):
        assert "pip install 'ggufpress[reference]'" in run("check", "lab/cohere", expect=3).stderr
    report = run_json("build", "lab/cohere", "--quant", "Q8_0", "--out", tmp_path / "out")
    [proof] = [check for check in report["checks"] if check["name"] == "source_outputs"]
    assert (proof["status"], proof["figures"]["kl"] < 1e-4, sign.exists()) == ("passed", True, False)
    assert read_header(tmp_path / "out" / "cohere-Q8_0.gguf").get("general.architecture") == "cohere2"
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["tools"]["convert_hf_to_gguf.py"]


@pytest.mark.parametrize("options", [("--quant", "Q8_0"), ("--adapter-only",)])
def test_an_adapter_on_a_family_that_only_the_script_maps(options, cohere2, tmp_path):
    save_adapter(cohere2, tmp_path / "tuned")
    with in_this_process():
        found = statuses(run_json("build", tmp_path / "tuned", *options, "--out", tmp_path / "out"))
    wanted = ["lora_outputs"] if "--adapter-only" in options else ["source_outputs", "fine_tuned"]
    assert [found[name] for name in wanted] == ["passed"] * len(wanted)


@pytest.mark.parametrize("pack", [pack_awq, partial(pack_mlx, bits=4)])
def test_a_packing_that_the_script_cannot_read(pack, cohere2, tmp_path):
    pack(folder := Path(shutil.copytree(cohere2, tmp_path / "packed")))
    with in_this_process():
        report = run_json("build", folder, "--quant", "Q8_0", "--out", tmp_path / "out")
    assert statuses(report)["source_outputs"] == "passed"


def test_keys_that_the_script_takes_from_weights_reach_the_header(tmp_path):
    import transformers

    source = tmp_path / "source"
    transformers.ApertusForCausalLM(transformers.ApertusConfig(**SIZES)).float().save_pretrained(source)
    write_tokenizer(source)
    run("convert", source, "--quant", "Q8_0", "--out", tmp_path / "out")
    weights = load_file(source / "model.safetensors")
    alphas = [weights[name].item() for name in sorted(weights) if name.endswith("alpha_p")]
    assert list(read_header(tmp_path / "out" / "source-Q8_0.gguf").get("xielu.alpha_p")) == alphas != []


def test_a_model_newer_than_the_runtime_is_named_before_any_download(cohere2, hub, tmp_path):
    tree = tmp_path / "newer"
    for part in ("conversion", "gguf-py"):
        shutil.copytree(llama_cpp_tree() / part, tree / part)
    shutil.copy(llama_cpp_tree() / "convert_hf_to_gguf.py", tree)
    constants = tree / "gguf-py" / "gguf" / "constants.py"
    constants.write_text(constants.read_text().replace('"cohere2"', '"cohere9"'))
    hub.put("lab/cohere", cohere2)
    assert (
        "does not know the architecture cohere9"
        in run("check", "lab/cohere", "--llama-cpp", tree, expect=3).stderr
    )
    assert sum(size for _, size in hub.requests("safetensors")) < 20_000


def test_a_projector_is_loaded_before_it_is_published(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    program("llama-server")
    text = SIZES | TOKENS | {"num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32}
    text |= {"num_hidden_layers": 6, "sliding_window": 64}
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 56, "patch_size": 14, "vision_use_head": False}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1)
    source = saved(Gemma3ForConditionalGeneration(config), tmp_path / "seeing")
    # Published checkpoints have a level in these names that transformers 5 no longer saves.
    tensors = load_file(source / "model.safetensors")
    published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): t.copy() for name, t in tensors.items()
    }
    save_file(published, source / "model.safetensors", {"format": "pt"})
    (source / "preprocessor_config.json").write_text(
        json.dumps(
            {
                "image_mean": [0.5] * 3,
                "image_std": [0.5] * 3,
                "image_seq_length": 256,
                "size": {"height": 56, "width": 56},
            }
        )
    )
    recipe = tmp_path / "seeing.toml"
    recipe.write_text(
        f'source = "seeing"\nquants = ["Q8_0"]\n[llama_cpp]\ntree = "{llama_cpp_tree()}"\nmmproj = "F16"\n'
    )
    report = run_json("publish", recipe, "--to", tmp_path / "place", "--out", tmp_path / "out")["report"]
    assert (statuses(report)["projector_loads"], statuses(report)["projector_outputs"]) == (
        "passed",
        "limited",
    )
    held = contents(tmp_path / "place")
    assert "mmproj-seeing-F16.gguf" in held


def by_the_script(source, file):
    """The script knows no tiny vocabulary, so it is told that this one is GPT-2's."""
    tree = llama_cpp_tree()
    code = (
        "import runpy, sys; tree = sys.argv.pop(1); sys.path[:0] = [tree, tree + '/gguf-py'];"
        "import conversion; conversion.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2';"
        "runpy.run_path(tree + '/convert_hf_to_gguf.py', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tree, source, "--outfile", file, "--outtype", "bf16"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-1500:]
    return file


@pytest.mark.parametrize(("script_maps_it", "judge"), [(True, "read_back"), (False, "source_outputs")])
def test_validate_judges_a_file_of_a_family_that_we_do_not_map(script_maps_it, judge, tmp_path, monkeypatch):
    from transformers import OlmoConfig, OlmoForCausalLM

    olmo = saved(OlmoForCausalLM(OlmoConfig(**SIZES, **TOKENS)), tmp_path / "olmo")

    def proof(file):
        report = pipeline.validate(file, olmo)
        return next(check.status for check in report.checks if check.name == judge)

    if not script_maps_it:
        monkeypatch.setattr(Script, "run", Mock(side_effect=SourceError("It is not supported.")))
    file = llama_quantize(
        by_the_script(olmo, tmp_path / "olmo-BF16.gguf"), tmp_path / "olmo-Q5_0.gguf", "Q5_0"
    )
    assert proof(tmp_path / "olmo-BF16.gguf") == proof(file) == "passed"
    output, tensors = Output("Q5_0", (file,)), stored_tensors(file)
    wrong = tensors["blk.0.ffn_gate.weight"][1]
    # With a mapping, a single row shows.
    overwrite(
        output,
        "blk.1.ffn_gate.weight",
        output.tensors["blk.0.ffn_gate.weight"].read(0, 1) if script_maps_it else wrong,
    )
    assert proof(file) == "failed"


def test_the_scripts_roberta_reranker_loads(tmp_path):
    source = tiny_checkpoint(tmp_path / "ranker", "roberta", head="ForSequenceClassification", num_labels=1)
    report = pipeline.validate(by_the_script(source, tmp_path / "ranker-BF16.gguf"), source)
    found = {check.name: check for check in report.checks}
    for name in ("hyperparameters", "loads", "read_back", "quality"):
        assert found[name].status == "passed", found[name].summary


def test_a_runtimes_own_converter_is_used_where_there_is_no_mapping(cohere2, source, tmp_path):
    build = tmp_path / "build"
    shutil.copytree(find_runtime("pin").library.parent, build / "bin")
    (build / "CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={llama_cpp_tree()}\n")
    tools = [
        run_json("convert", each, "--runtime", build, "--quant", "Q8_0")["tools"]
        for each in (cohere2, source)
    ]
    assert ["convert_hf_to_gguf.py" in each for each in tools] == [True, False]


def test_the_pins_converter_is_fetched_from_the_package_index(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUFPRESS_CACHE", str(tmp_path))
    assert Script(converter_tree(find_runtime("pin"))).version == Script(llama_cpp_tree()).version


def test_the_converter_takes_over_a_refused_setting_and_the_proof_judges_it(tmp_path):
    source = tiny_checkpoint(tmp_path / "odd", hidden_act="relu")
    with in_this_process():
        said = run("build", source, "--quant", "Q8_0", "--out", tmp_path / "out", expect=1).stderr
    assert ("converter takes over" in said, "failed: source_outputs" in said) == (True, True)


OWN_CLASSES = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "xverse"

class XverseForCausalLM(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_is_the_reference_once_it_is_trusted(tmp_path):
    source = tiny_checkpoint(tmp_path / "own", head_dim=16, num_key_value_heads=4, **rope(rope_theta=10000.0))
    (source / "own.py").write_text(OWN_CLASSES)
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.XverseForCausalLM"}
    edit_json(
        source / "config.json", model_type="xverse", architectures=["XverseForCausalLM"], auto_map=auto_map
    )
    build = ("build", source, "--quant", "Q8_0", "--out")
    proofs = [
        next(check for check in run_json(*build, *more)["checks"] if check["name"] == "source_outputs")
        for more in ([tmp_path / "a"], [tmp_path / "b", "--trust-remote-code"])
    ]
    assert [proof["status"] for proof in proofs] == ["not_run", "passed"]
    assert ("--trust-remote-code" in proofs[0]["summary"], "own code" in proofs[1]["summary"]) == (True, True)
