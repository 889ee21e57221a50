"""Questions with passages, and what the source in transformers makes of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..convert.script.staging import write_settings
from ..core.files import scratch_folder
from ..core.source import SourceFiles
from ..formats.proof import Input
from ..measure.texts import builtin_questions
from ..reference.answers import Variation, load_answers, save_answers
from ..reference.checkpoint import read_checkpoint, reference_child
from ..runtime.ggml import Floats
from ..text.tokenizer_files import tokenizer_files
from .subject import Resources, Source

CONTEXT = 512
# Two passages are tied if their scores lie within this share of the range of all scores.
TIE = 0.05


def source_answers(source: Source, resources: Resources, inputs: Sequence[Input]) -> Floats:
    """One row for each input: its embedding, or its scores. A failure is `ChildFailed`."""
    model, files = source.model, source.files
    assert model
    checkpoint = read_checkpoint(model.kind, files)
    with scratch_folder(resources.scratch) as folder, reference_child(files) as child:
        child.call(save_answers, checkpoint, Variation(), inputs, folder, resources.threads)
        answers = load_answers(checkpoint, folder, len(inputs))
        return np.array([answer.pooled for answer in answers])


def question_pairs() -> list[tuple[str, str]]:
    return [(each["question"], passage) for each in builtin_questions() for passage in each["passages"]]


def encoded_pairs(files: SourceFiles, scratch: Path) -> list[Input]:
    """As transformers' tokenizer joins two texts, with the place where the second one's type begins."""
    with scratch_folder(scratch) as folder, reference_child(files) as child:
        write_settings(files, folder)
        for name in tokenizer_files(files.sizes):
            if "/" not in name and not name.endswith(".py") and not (folder / name).exists():
                (folder / name).write_bytes(files.read(name))
        return child.call(_encode_pairs, folder, question_pairs())


def wrong_tops(expected: Floats, found: Floats) -> list[int]:
    """The questions whose best passage in `found` is not the best in `expected`, nor tied with that."""
    chosen = expected[np.arange(len(expected)), found.argmax(axis=1)]
    return [int(row) for row in np.flatnonzero(expected.max(axis=1) - chosen > TIE * np.ptp(expected))]


def _encode_pairs(folder: Path, pairs: Sequence[tuple[str, str]]) -> list[Input]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = []
    for pair in pairs:
        encoded = tokenizer(*pair)
        types = list(encoded.get("token_type_ids", ()))
        inputs.append(
            Input(tuple(encoded["input_ids"]), second_text_from=types.index(1) if 1 in types else None)
        )
    return inputs
