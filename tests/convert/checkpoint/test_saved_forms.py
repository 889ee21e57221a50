"""However a sound model was saved, it maps to the same keys and tensors."""

import codecs
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ggufpress.convert.checkpoint import select
from ggufpress.convert.mapping.families import map_model
from ggufpress.core.errors import SourceError
from ggufpress.core.events import listening
from ggufpress.core.source import FolderFiles
from support.packed_models import nest
from support.proofs import mapped, prove
from support.synthetic import values_of
from support.tiny_models import (
    add_tokenizer,
    edit_config,
    edit_weights,
    randomized,
    rope,
    tiny_checkpoint,
    tiny_model,
)

WEIGHTS = "model.safetensors"
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}


def contents(folder):
    model = mapped(folder)
    return model.metadata, {tensor.name: values_of(tensor).tobytes() for tensor in model.tensors}


def renamed(rename):
    return lambda folder: edit_weights(folder, lambda tensors: {rename(n): t for n, t in tensors.items()})


def with_tensors(*names):
    return lambda folder: edit_weights(
        folder, lambda tensors: tensors | {name: torch.ones(8) for name in names}
    )


def shard(folder, index=True):
    tensors = load_file(folder / WEIGHTS)
    places = {name: f"model-0000{1 + ('layers.1.' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if index:
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()


def beside_other_formats(folder):
    shard(folder)
    for name in ("consolidated.safetensors", "pytorch_model.bin", "training_args.bin", "model.onnx"):
        (folder / name).write_bytes(b"never read")


def with_bom_and_crlf(folder):
    shard(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def by_fsdp(folder):
    renamed(lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."))(folder)
    edit_config(folder, architectures=["FSDPLlamaForCausalLM"])


def in_old_spelling(folder):
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(
        folder, remove=["rope_parameters", "mlp_bias", "dtype"], rope_theta=5000, rope_scaling=scaling
    )


FORMS = {
    "sharded": shard,
    "sharded without an index": lambda folder: shard(folder, index=False),
    "beside other formats": beside_other_formats,
    "with a BOM and CRLF": with_bom_and_crlf,
    "after torch.compile": renamed("_orig_mod.{}".format),
    "after DataParallel": renamed("module.{}".format),
    "by FSDP": by_fsdp,
    "without the base model's prefix": renamed(lambda name: name.removeprefix("model.")),
    "with the head for the tied embedding": renamed(lambda n: n.replace("model.embed_tokens", "lm_head")),
    "with RoPE's buffers": with_tensors("model.layers.0.self_attn.rotary_emb.inv_freq"),
    "in the old spelling": in_old_spelling,
    "with a trainer's keys": lambda folder: edit_config(
        folder, unsloth_version="2025.1", use_cache=False, rope_interleaved=False, attention_dropout=0.1
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    options = rope("linear", factor=2.0) | {"tie_word_embeddings": True}
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), dtype="bfloat16", **options)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "odd path mödèle")


@pytest.mark.parametrize("form", FORMS)
def test_maps_as_the_plain_save_does(form, folder, original):
    FORMS[form](folder)
    assert contents(folder) == contents(original)


def test_sixteen_bit_weights_stay_as_they_are(original):
    assert {tensor.read(0, 1).dtype.name for tensor in mapped(original).tensors} == {"bfloat16"}


def test_the_single_file_wins_over_stale_shards_with_a_warning(folder, original):
    edit_weights(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    shard(folder)
    shutil.copy(original / WEIGHTS, folder)
    events = []
    with listening(events.append):
        assert contents(folder) == contents(original)
    assert [(event.kind, "shards are not used" in event.text) for event in events] == [("warning", True)]


def test_a_saved_head_wins_over_the_tie(folder, tmp_path):
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    assert "output.weight" in {tensor.name for tensor in mapped(folder).tensors}
    assert prove(folder, tmp_path).status == "passed"


def test_only_headers_are_read_and_the_config_comes_first(folder):
    class Watched(FolderFiles):
        def read(self, name, offset=0, length=None):
            reads.append((name, length))
            return super().read(name, offset, length)

    reads = []
    shard(folder)
    map_model(Watched(folder))
    assert sum(length for name, length in reads if name.endswith(".safetensors")) < 3000
    reads.clear()
    edit_config(folder, hidden_act="relu")
    with pytest.raises(SourceError, match="hidden_act"):
        map_model(Watched(folder))
    assert {name for name, _ in reads} == {"config.json"}


def test_pickles_old_and_new_with_shared_and_transposed_storage(folder, original, tmp_path):
    tensors, name = load_file(folder / WEIGHTS), "model.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name].T.contiguous().T
    tensors["model.norm.weight"] = torch.cat([torch.ones(5).bfloat16(), tensors["model.norm.weight"]])[5:]
    places = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(tensors)}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    places["lm_head.weight"] = places["model.embed_tokens.weight"]
    for zipped, file in enumerate(sorted(set(places.values()))):
        part = {name: tensors[name] for name in tensors if places[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=bool(zipped))
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()
    model = mapped(folder)
    assert {t.name: values_of(t).tobytes() for t in model.tensors} == contents(original)[1]
    assert prove(folder, tmp_path, model).status == "passed"


def test_a_pickle_is_loaded_as_weights_only(folder, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(SourceError, match=r"pytorch_model\.bin cannot be loaded as weights only"):
        mapped(folder)
    assert not (folder / "ran").exists()
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    with pytest.raises(SourceError, match="`reference` extra"):
        mapped(folder)


def test_old_bert_names(tmp_path):
    folder = tiny_checkpoint(tmp_path, "bert", head="ForPreTraining")
    before = contents(folder)
    renamed(lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"))(folder)
    with_tensors("bert.embeddings.position_ids")(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("family", "tensor", "key"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight", "num_nextn_predict_layers"),
        ("qwen3_5_text", "mtp.fc.weight", "mtp_num_hidden_layers"),
    ],
)
def test_prediction_layers_may_be_declared_or_present(family, tensor, key, tmp_path):
    folder = tiny_checkpoint(tmp_path, family)
    before = contents(folder)
    edit_config(folder, **{key: 1})
    assert contents(folder) == before
    with_tensors(tensor)(folder)
    assert contents(folder) == before
    assert any("further token" in note for note in mapped(folder).notes)


def test_kimi_k2_is_deepseek_v3_and_its_code_is_not_run(tmp_path):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3")
    before = contents(folder)
    (folder / "own.py").write_text("raise SystemExit('the repository code ran')")
    edit_config(
        folder, model_type="kimi_k2", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}
    )
    assert contents(folder) == before
    assert prove(folder, tmp_path).status == "passed"


@pytest.mark.parametrize(
    ("wrapper", "family", "vision"),
    [
        ("gemma3", "gemma3_text", VISION | {"image_size": 8, "patch_size": 4}),
        (
            "gemma4",
            "gemma4_text",
            VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        ),
        ("mistral3", "mistral", VISION | {"image_size": 8, "patch_size": 4, "head_dim": 8}),
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(wrapper, family, vision, tmp_path):
    text = tiny_model(family).config.to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    folder = tmp_path / "source"
    randomized(transformers.AutoModelForImageTextToText.from_config(config), family).save_pretrained(folder)
    add_tokenizer(folder)
    assert any(note.startswith("Left out the vision") for note in mapped(folder).notes)
    check = prove(folder, tmp_path)
    assert (check.status, check.figures["kl"] < 5e-6) == ("passed", True), check.summary


def test_the_cheap_questions(folder):
    names = ["config.json", "modules.json", "1_Pooling/config.json", "tokenizer.json", "onnx/config.json"]
    assert select.config_files(names) == ("1_Pooling/config.json", "config.json", "modules.json")
    assert select.embedding_rows(FolderFiles(folder)) == 300
    nest(folder, "unheard_of", "Unheard", str, [])
    assert select.embedding_rows(FolderFiles(folder)) == 300
    (folder / "config.json").unlink()
    assert select.embedding_rows(FolderFiles(folder)) is None
