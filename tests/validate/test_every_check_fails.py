"""Each check in the registry passes a right file, and fails the same file with a fault planted in it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gguf.constants import TokenType

from ggufpress.formats.header import f32, flag, u32
from ggufpress.formats.output import Output
from ggufpress.formats.report import Check
from ggufpress.formats.vocab import MERGES, TEMPLATE, id_key
from ggufpress.hub.card_claims import SUBJECTS
from ggufpress.pipeline.commands.build import convert
from ggufpress.recipes.quant_tables import QualityTable
from ggufpress.validate.gate import CHECKS
from support import chats
from support.gate import checks_of, opened_subject, run_check
from support.parts import program
from support.press import rewritten
from support.proofs import in_this_process, mapped
from support.small_source import write_source
from support.synthetic import in_memory, overwrite, values_of, with_tensor

GAP = {"prefix": "<gap_before>", "suffix": "<gap_after>", "middle": "<gap_fill>"}


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    folder = tmp_path_factory.mktemp("right")
    source = write_source(folder / "small")
    convert(source, quants=["Q8_0"], out=folder / "out", threads=1)
    with opened_subject(source, folder) as subject:
        yield with_file(
            subject.with_model(mapped(source)).with_built(planned=True), folder / "out/small-Q8_0.gguf"
        )


def with_file(subject, path):
    output = Output("Q8_0", (path,))
    return subject.with_built(metadata=output.headers[0].metadata, path=path).with_outputs([output])


def keys(changes):
    def plant(subject, path):
        path.write_bytes(rewritten(subject.built.path, changes))
        return with_file(subject, path)

    return plant


def stored(name, data):
    def plant(subject, path):
        subject = with_file(subject, Path(shutil.copy(subject.built.path, path)))
        overwrite(subject.built.outputs[0], name, data)
        return subject

    return plant


def rows_moved(name):
    def plant(subject, _):
        [tensor] = [each for each in subject.source.model.tensors if each.name == name]
        moved = in_memory(name, np.roll(values_of(tensor), 1, axis=0))
        return subject.with_model(with_tensor(subject.source.model, moved))

    return plant


def mapped_context(tokens):
    def plant(subject, _):
        model = subject.source.model
        return subject.with_model(
            replace(model, metadata=model.metadata | {"llama.context_length": u32(tokens)})
        )

    return plant


def other_file_than_probed(subject, path):
    return keys({id_key("bos"): u32(1)})(subject, path).with_built(metadata=subject.built.metadata)


def tight_cap(subject, _):
    recipe = subject.source.recipe.model_copy(update={"quality": QualityTable(max_kl=1e-9)})
    return replace(subject, source=replace(subject.source, recipe=recipe))


def trained_and_endless(subject, path):
    """Zeros in the last norm make all logits equal, and the first token then is no stop token."""
    renamed = {"tokenizer.ggml.tokens": lambda tokens: ("<|nothing|>", *tokens[1:])}
    subject = keys(renamed)(subject, path)
    overwrite(subject.built.outputs[0], "output_norm.weight", bytes(256))
    proof = Check(name="source_outputs", status="passed", summary="", figures={"trained": True})
    return subject.with_earlier([proof])


def no_projector(subject, path):
    return subject.with_built(projector=Path(shutil.copy(subject.built.path, path)))


FAULTS = {
    "token_ids": keys({MERGES: lambda merges: merges[1:]}),
    "round_trip": keys({"tokenizer.ggml.clean_spaces": flag(True)}),
    "vocab_entries": keys({id_key("mask"): u32(70)}),
    "chat": keys({TEMPLATE: lambda text: text.replace("assistant", "model")}),
    "chat_server": keys({TEMPLATE: lambda text: text.replace("m.content", "m.content | center(40)")}),
    "stop_tokens": keys({id_key("eot"): u32(70)}),
    "source_rows": rows_moved("token_embd.weight"),
    "source_outputs": rows_moved("blk.1.ffn_up.weight"),
    "same_vocabulary": other_file_than_probed,
    "hyperparameters": keys({"llama.rope.freq_base": f32(10000.0)}),
    "source_settings": mapped_context(4096),
    "file_type": keys({"general.file_type": u32(1)}),
    "generation_defaults": keys({"general.sampling.temp": f32(2.0)}),
    "loads": keys({"llama.block_count": u32(3)}),
    "read_back": stored("blk.0.ffn_up.weight", bytes(1024)),
    "quality": tight_cap,
    "chat_stops": trained_and_endless,
    "ollama": lambda subject, _: subject.with_built(planned=False, modelfile="TEMPLATE {{ .Prompt }}"),
    "projector_loads": no_projector,
}
# These need another kind of model, and fail in the tests of that kind.
ELSEWHERE = (
    "lora_outputs",
    "sentence_embeddings",
    "rerank_server",
    "projector_outputs",
    "prediction_outputs",
    "fitted_size",
    "fine_tuned",
    "tool_calls",
    "thinking",
    "printed_tokens",
    "limit_effects",
    "retrieval",
    "image_answers",
    "audio_outputs",
    "ollama_images",
    "draft",
)
# These need a vocabulary with tags and markers.
CHAT_FAULTS = {
    "reasoning_tags": lambda file: file.retyped("</muse>", TokenType.CONTROL),
    "infill": lambda file: file.changed({id_key("fim_mid"): None}),
}


def statuses(name, subject):
    """`chat_server` builds on the result of `chat`."""
    if name == "chat_server":
        return {checks_of(subject, "chat")[name].status}
    with in_this_process():
        applies = CHECKS[name].applies(subject)
        return {check.status for check in run_check(name, subject)} if applies else set()


def test_every_check_has_a_fault():
    assert {*FAULTS, *CHAT_FAULTS, *ELSEWHERE} == set(CHECKS)


def test_a_card_has_words_for_the_waiver_of_every_check():
    assert {name for names in SUBJECTS.values() for name in names} == set(CHECKS)


@pytest.mark.parametrize("name", FAULTS)
def test_a_check_fails_only_with_its_fault(name, right, tmp_path):
    for needed in {"llama-server", "ollama"}.intersection(CHECKS[name].needs):
        program(needed)
    assert "failed" not in statuses(name, right)
    assert statuses(name, FAULTS[name](right, tmp_path / right.built.path.name)) == {"failed"}


@pytest.mark.parametrize("name", CHAT_FAULTS)
def test_a_check_of_tags_fails_only_with_its_fault(name, tmp_path, bare_machine):
    folder = chats.write_source(tmp_path, chats.THINKER, special=[*chats.TAGS, *GAP.values()])
    file = chats.File.of(chats.source_of(folder, infill=GAP), folder)
    assert [each.checks()[name].status for each in (file, CHAT_FAULTS[name](file))] == ["passed", "failed"]
