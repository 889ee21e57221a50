"""From text to embedding, llama.cpp gives what sentence-transformers' `encode` gives.

`source_outputs` compares the transformer alone. The library also puts a prompt before a text, cuts it at a
length, pools, and may apply further modules, and users compare their vectors with the result of all that.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ...convert.checkpoint.select import config_files
from ...convert.checkpoint.sentences import default_prompt, sentence_length
from ...core.child import ChildFailed
from ...core.events import step
from ...core.files import scratch_folder
from ...core.source import SourceFiles
from ...formats.header import Metadata
from ...formats.mapped import MappedModel
from ...formats.report import Check, not_run, of_memory
from ...formats.vocab import vocabulary_keys
from ...measure.metrics import cosines
from ...measure.scratch_model import EXACT, estimated_size, write_scratch_model
from ...measure.texts import builtin_prose
from ...reference.checkpoint import reference_child
from ...runtime.ggml import Floats
from ...runtime.model import open_model
from ...text.tokenizer_files import tokenizer_files
from ..definition import CheckDefinition
from ..mapping.distance import MIN_COSINE
from ..mapping.plan import BASE_MEMORY
from ..subject import Resources, Source

NAME = "sentence_embeddings"
LONGEST = 1024
QUESTIONS = ("How high did the river rise?", "WHO keeps the Ferry's timetable", "def parse(line):")


def sentence_embeddings(source: Source, metadata: Metadata, resources: Resources) -> list[Check]:
    model, files = source.model, source.files
    assert model
    prompt = default_prompt(files)
    if not find_spec("sentence_transformers") or not find_spec("torch"):
        absent = not_run(NAME, "sentence-transformers is not installed. It is in the `reference` extra.")
        return [absent.model_copy(update={"needs": "sentence_transformers"})]
    if model.packings or model.base:
        return [not_run(NAME, "The source is packed, or an adapter.")]
    needed = (
        BASE_MEMORY + estimated_size(model, "F32") * 3 // 2
    )  # The library reads all weights, and widens them.
    if needed > resources.memory:
        return [not_run(NAME, "The source is too large for the memory allowed.", shortage=of_memory(needed))]
    context = min(model.setting("context_length"), sentence_length(files) or LONGEST, LONGEST)
    # Only where the length is the library's own does it cut the long text.
    texts = [*QUESTIONS, *([builtin_prose() * 4] if context < LONGEST else [])]
    with scratch_folder(resources.scratch) as folder, step("Comparing with sentence-transformers"):
        try:
            expected = _encoded_by_library(files, model, texts, folder / "source")
        except ChildFailed as failure:
            return [not_run(NAME, f"sentence-transformers cannot run the source. {failure.cause}")]
        write_scratch_model(model, vocabulary_keys(metadata), EXACT, folder / "model.gguf", resources.threads)
        with open_model(
            folder / "model.gguf", threads=resources.threads, exact=True, context=context
        ) as running:
            inputs = [_cut(source, prompt + text, context) for text in texts]
            # With truncate_dim the library keeps the first dimensions.
            found = np.array([running.pooled(ids)[: expected.shape[1]] for ids in inputs])
    cosine = round(float(cosines(expected, found).min()), 6)
    summary = (
        f"In F32 and on {len(texts)} texts, the worst embedding has a cosine of {cosine:.6f} to that of "
        "encode()"
    )
    summary += ", with the default prompt written before each." if prompt else "."
    if not cosine > MIN_COSINE:
        summary += " The source changes texts or pools in a way that llama.cpp does not."
        return [
            Check(name=NAME, status="failed", summary=summary, figures={"cosine": cosine}, effect="weights")
        ]
    return [Check(name=NAME, status="passed", summary=summary, figures={"cosine": cosine})]


def _cut(source: Source, text: str, length: int) -> list[int]:
    ids = source.encode(text)
    closing = source.tokenizer.framing[1]
    return ids if len(ids) <= length else [*ids[: length - len(closing)], *closing]


def _encoded_by_library(files: SourceFiles, model: MappedModel, texts: Sequence[str], folder: Path) -> Floats:
    names = {*config_files(files.sizes), *tokenizer_files(files.sizes), *model.weight_files}
    for name in (name for name in names if not name.endswith(".py")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(files.fetch(name).resolve())
    with reference_child(files) as child:
        return child.call(_encode, folder, list(texts))


def _encode(folder: Path, texts: list[str]) -> Floats:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu").float()
    # It insists on a pad token, although a batch of one text is never padded.
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.convert_ids_to_tokens(0)
    return np.asarray(model.encode(texts, batch_size=1), np.float32)


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=3,
    revision=2,
    also_needs=("torch", "sentence_transformers"),
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: sentence_embeddings(subject.source, subject.built.metadata, subject.resources),
    applies=lambda subject: (
        subject.source.model
        and subject.source.model.kind == "embedding"
        and subject.built.metadata
        and "modules.json" in subject.source.files.sizes
    ),
)
