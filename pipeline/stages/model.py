"""Stage: map the source to GGUF's keys and tensors, from its config, its tensor headers and its tokenizer.

No weight is downloaded for this, so an architecture, a setting or a vocabulary that cannot be converted is
refused within seconds.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...convert.checkpoint.config import UnmappedSettingError
from ...convert.checkpoint.ranking import RANKING_TASK
from ...convert.checkpoint.select import embedding_rows
from ...convert.checkpoint.sentences import PROMPTS_FILE, with_sentence_length
from ...convert.gguf_source import sampling_of
from ...convert.mapping.families import map_model
from ...convert.script.conversion import script_model
from ...convert.vocab.copied import copied_vocab
from ...convert.vocab.metadata import pair_keys
from ...core import events
from ...core.background import in_background
from ...core.documents import read_json
from ...core.errors import GgufpressError, SourceError, UsageError
from ...formats.header import Metadata, string
from ...formats.mapped import MappedModel
from ...formats.ollama import OllamaSettings
from ...formats.quants import UNQUANTIZED
from ...formats.runtime_names import PIN
from ...formats.vocab import VocabChoice
from ...recipes.schema import OWN_DRAFT
from ...runtime.architectures import require_architecture
from ...runtime.choice import current_runtime
from ...validate.ollama.settings import ollama_setup
from ...validate.vocab.choose import choose_vocab
from ..release.provenance import commit_key, descriptive_keys, name_keys
from ..request import Request
from ..source_text import SourceText, gate_subject, open_source_text
from .parts import as_chosen, left_out_parts

# A header must name an architecture, even one that holds nothing but a vocabulary.
VOCAB_ARCHITECTURE = "llama"
WORKING_NAME = re.compile(
    r"(?i)(merged|final|lora|adapter|outputs?|results|checkpoint|model|16bit|\d+|[-_])+"
)
# The Hub's tasks that only some kinds of model can do.
KINDS_FOR_TASK = {
    RANKING_TASK: ("reranker",),
    "sentence-similarity": ("embedding",),
    "feature-extraction": ("embedding",),
    **dict.fromkeys(("token-classification", "text-to-speech", "text-to-image"), ()),
}


@dataclass(frozen=True)
class Model:
    """What all files of a release are made from.

    There is no `mapped` model if only the vocabulary is wanted. If it comes from llama.cpp's converter, its
    tensors can be read only after `download`.
    """

    text: SourceText
    mapped: MappedModel | None
    # The keys that all headers share.
    metadata: Metadata
    notes: tuple[str, ...]
    ollama: OllamaSettings | None
    # A sentence for each part of the model that the files lack.
    left_out: tuple[str, ...]
    # With the prediction layers, where those go into a file of their own.
    whole: MappedModel | None = None


@contextmanager
def open_model(request: Request, scratch: Path) -> Iterator[Model]:
    """The source's tokenizer stays open until the block ends."""
    _require_exact_source(request)
    mapping = in_background(partial(_map, request, scratch), request.options.thread_count)
    with ExitStack() as stack:
        with events.step("Reading the config, the tensor headers and the tokenizer"):
            try:
                text = stack.enter_context(open_source_text(request))
            except GgufpressError:
                mapping()  # A fault of the checkpoint as a whole says more than one of its tokenizer.
                raise
            mapped = mapping()
        yield _with_vocabulary(request, text, mapped, scratch)


def _require_exact_source(request: Request) -> None:
    gguf = request.checkpoint.gguf
    if not gguf or not gguf.is_quantized or request.options.vocab_only:
        return
    if gguf.precision != "Q8_0" and not request.recipe.requantize:
        raise UsageError(
            f"{gguf.file_name} holds {gguf.precision} weights, and quantizing again adds to their error.",
            "Start from the checkpoint, or from a BF16, F16 or Q8_0 file. To go on, pass --requantize.",
        )
    for quant in set(request.recipe.quant_names()) & set(UNQUANTIZED):
        raise UsageError(
            f"{gguf.file_name} is quantized, so a {quant} file of it would not be what its name says.",
            f"Leave {quant} out.",
        )


def _map(request: Request, scratch: Path) -> MappedModel | None:
    if request.options.vocab_only:
        return None
    if request.checkpoint.gguf:
        return request.checkpoint.mapped()
    files = request.checkpoint.files
    refusal, script = request.converter.native_refusal, request.converter.script
    if not refusal:
        return with_sentence_length(map_model(files), files)
    if not script:
        raise refusal
    if not isinstance(refusal, UnmappedSettingError):
        return script_model(script, files, scratch, header_only=True)
    try:
        mapped = script_model(script, files, scratch, header_only=True)
    except SourceError:
        raise refusal from None  # It names the setting, which the converter's own failure would not.
    events.warn(
        f"{refusal.cause} llama.cpp's converter takes over, and only the gate can show that it is right."
    )
    return mapped


def _with_vocabulary(request: Request, text: SourceText, mapped: MappedModel | None, scratch: Path) -> Model:
    architecture = VOCAB_ARCHITECTURE
    left_out: tuple[str, ...] = ()
    whole = mapped if request.recipe.draft == OWN_DRAFT else None
    if mapped:
        _require_task(request, mapped)
        left_out = left_out_parts(request, mapped)
        mapped = as_chosen(request, mapped)
        architecture = mapped.architecture
    if current_runtime().place != PIN or request.checkpoint.gguf:
        require_architecture(architecture)

    source = gate_subject(request, text, scratch).source
    reference_file = request.checkpoint.reference_file
    if reference_file:
        vocab = copied_vocab(reference_file.header, text.roles.tokens, request.name)
    else:
        vocab = choose_vocab(
            source.vocab_source,
            name=request.name,
            architecture=architecture,
            rows=mapped.embedding_rows if mapped else embedding_rows(source.files),
            vocab_only=request.options.vocab_only,
            files=source.files,
        )
    metadata = _shared_keys(request, architecture, mapped, vocab)
    if WORKING_NAME.fullmatch(request.name):
        events.warn(
            f'The files will be called "{request.name}", after the folder. Give the model a name with --name.'
        )
    ollama = None
    if mapped and mapped.kind == "causal":
        ollama = ollama_setup(source).settings
    mapping_notes = mapped.notes if mapped else ()
    notes = (*text.notes, *mapping_notes, *vocab.notes)
    return Model(text, mapped, metadata, notes, ollama, left_out, whole)


def _shared_keys(
    request: Request, architecture: str, mapped: MappedModel | None, vocab: VocabChoice
) -> Metadata:
    keys = {"general.architecture": string(architecture)}
    if mapped:
        keys |= name_keys(request.name, mapped)
    if request.checkpoint.reference_file:  # It may have settings that transformers has no name for.
        keys |= sampling_of(request.checkpoint.reference_file.header.metadata)
    keys |= descriptive_keys(request)
    keys |= commit_key(request)
    if mapped:
        keys |= mapped.metadata
    keys |= vocab.metadata
    if mapped and mapped.kind == "reranker" and not request.checkpoint.reference_file:
        keys |= pair_keys(vocab.metadata)
    return keys


def _require_task(request: Request, mapped: MappedModel) -> None:
    task = request.card.pipeline_tag or ""
    if read_json(request.checkpoint.files, PROMPTS_FILE).get("model_type") == "CrossEncoder":
        task = RANKING_TASK
    if task in KINDS_FOR_TASK and mapped.kind not in KINDS_FOR_TASK[task]:
        raise SourceError(
            f"{request.checkpoint.origin.id} is published for {task}, "
            f"and llama.cpp would run it as a model of the kind {mapped.kind}.",
            "If that is what you want, set card.pipeline_tag in the recipe to the task that the files can "
            "do.",
        )
