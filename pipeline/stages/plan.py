"""Stage: decide all that can be decided about a build before any weight is downloaded."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ...convert.checkpoint.adapter import MERGE_ADAPTER, AdaptedFiles
from ...convert.checkpoint.config import UnmappedSettingError
from ...convert.checkpoint.ranking import RANKING_TASK
from ...convert.checkpoint.select import embedding_rows
from ...convert.checkpoint.sentences import PROMPTS_FILE, with_sentence_length
from ...convert.lora import lora_header, planned_shapes
from ...convert.mapping.families import map_model
from ...convert.quantize.plan import Mix, plan_types
from ...convert.quantize.shards import DEFAULT_SPLIT_SIZE, plan_files
from ...convert.script.conversion import script_model
from ...convert.vocab.metadata import pair_keys
from ...core import events
from ...core.background import in_background
from ...core.documents import read_json
from ...core.errors import GgufpressError, SourceError
from ...core.tokenizer import Tokenizer
from ...formats.header import Header, aligned, encode_header, string
from ...formats.imatrix import ImportanceMatrix, imatrix_metadata
from ...formats.mapped import MappedModel
from ...formats.ollama import OllamaSettings
from ...formats.quants import ROUNDING_KEY
from ...formats.runtime_names import PIN
from ...runtime.architectures import require_architecture
from ...runtime.choice import current_runtime
from ...text.settings import read_settings
from ...text.templates import read_templates
from ...validate.ollama.settings import ollama_setup
from ...validate.subject import Subject
from ...validate.vocab.choose import choose_vocab
from ..release.artifact import LORA, PROJECTOR, VOCABULARY, Artifact
from ..release.provenance import commit_key, descriptive_keys, name_keys
from ..source import Source
from .parts import as_chosen, left_out_parts
from .projector import projector_name, write_projector_of

# A header must name an architecture, even one that holds nothing but a vocabulary.
VOCAB_ARCHITECTURE = "llama"

STANDARD_MIXES = (
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q5_K_S",
    "Q4_K_M",
    "Q4_K_S",
    "IQ4_XS",
    "Q3_K_M",
    "IQ3_M",
    "IQ3_XXS",
    "IQ2_M",
    "IQ2_XS",
    "IQ2_XXS",
)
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
# Room for the keys that name the importance matrix and the rounding.
LATER_KEYS_BYTES = 1024
# Room for what each further shard has of its own: a preamble, three keys and padding.
SHARD_BYTES = 160

# An artifact's file names, with the header of each.
Files = dict[str, Header]


@dataclass(frozen=True)
class Plan:
    """`subject` has the keys that all headers share, and the model, unless only a vocabulary is wanted.

    A `scripted` model comes from llama.cpp's script, and is only an outline until `load_model` has run.
    """

    source: Source
    subject: Subject
    scripted: bool
    notes: tuple[str, ...]
    files: Mapping[Artifact, Files]
    ollama: OllamaSettings | None = None
    # By a mix's name, the types that a search chose for it.
    fitted: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # A sentence for each part of the model that the files lack.
    left_out: tuple[str, ...] = ()

    @property
    def imatrix_name(self) -> str:
        return f"{self.source.stem}-imatrix.gguf"

    @property
    def calibration_name(self) -> str:
        return f"{self.source.stem}-calibration.txt"

    @property
    def uses_imatrix(self) -> bool:
        return any(artifact.uses_imatrix for artifact in self.files)

    def file_sizes(self, *artifacts: Artifact) -> dict[str, int]:
        """Of these artifacts, or of all."""
        sizes = {}
        for artifact in artifacts or self.files:
            for name, header in self.files[artifact].items():
                sizes[name] = len(encode_header(header)) + header.data_size
        return sizes


@contextmanager
def open_plan(source: Source, artifacts: Sequence[Artifact], scratch: Path) -> Iterator[Plan]:
    """The source's tokenizer stays open until the block ends."""
    mapping = in_background(partial(_map, source, scratch), source.options.thread_count)
    with ExitStack() as stack:
        with events.step("Reading the config, the tensor headers and the tokenizer"):
            try:
                subject = stack.enter_context(source.open_subject(scratch))
            except GgufpressError:
                mapping()  # A fault of the checkpoint as a whole says more than one of its tokenizer.
                raise
            model, scripted = mapping()
        left_out: tuple[str, ...] = ()
        if model:
            _require_task(source, model)
            left_out, model = left_out_parts(source, model), as_chosen(source, model)
        architecture = model.architecture if model else VOCAB_ARCHITECTURE
        if current_runtime().place != PIN:
            require_architecture(architecture)
        vocab = choose_vocab(
            subject.vocab_source,
            name=source.name,
            architecture=architecture,
            rows=model.embedding_rows if model else embedding_rows(source.files),
            vocab_only=source.options.vocab_only,
            files=source.files,
        )
        metadata = {
            "general.architecture": string(architecture),
            **(name_keys(source.name, model) if model else {}),
            **descriptive_keys(source),
            **commit_key(source),
            **(model.metadata if model else {}),
            **vocab.metadata,
            **(pair_keys(vocab.metadata) if model and model.kind == "reranker" else {}),
        }
        if LORA in artifacts:
            _warn_of_other_template(source, subject.tokenizer)
        if WORKING_NAME.fullmatch(source.name):
            events.warn(
                f'The files will be called "{source.name}", after the folder. '
                "Give the model a name with --name."
            )
        subject = replace(subject, metadata=metadata, planned=True, model=model)
        notes = (*subject.notes, *(model.notes if model else ()), *vocab.notes)
        ollama = ollama_setup(subject).settings if model and model.kind == "causal" else None
        plan = Plan(source, subject, scripted, notes, files={}, ollama=ollama, left_out=left_out)
        yield replace(plan, files=plan_artifacts(plan, model, artifacts))


def _require_task(source: Source, model: MappedModel) -> None:
    task = source.card.pipeline_tag or ""
    if read_json(source.files, PROMPTS_FILE).get("model_type") == "CrossEncoder":
        task = RANKING_TASK
    if task in KINDS_FOR_TASK and model.kind not in KINDS_FOR_TASK[task]:
        raise SourceError(
            f"{source.origin.id} is published for {task}, "
            f"and llama.cpp would run it as a model of the kind {model.kind}.",
            "If that is what you want, set card.pipeline_tag in the recipe to the task that the files can "
            "do.",
        )


def _warn_of_other_template(source: Source, tokenizer: Tokenizer) -> None:
    assert source.base
    if read_templates(source.base.files, read_settings(source.base.files))[0] != tokenizer.templates:
        events.warn(
            "The fine-tune has a chat template of its own, which a LoRA file cannot carry. "
            "Give it to llama-server with --chat-template-file."
        )


def load_model(plan: Plan) -> MappedModel | None:
    """The model, with tensors that can be read."""
    if plan.scripted and plan.source.script:
        model = script_model(plan.source.script, plan.source.files, plan.subject.scratch, outline=False)
        return as_chosen(plan.source, model)
    return plan.subject.model


def plan_artifacts(
    plan: Plan,
    model: MappedModel | None,
    artifacts: Sequence[Artifact],
    matrix: ImportanceMatrix | None = None,
) -> dict[Artifact, Files]:
    """Without `matrix`, the quants that will have one are planned as if they had."""
    source, recipe = plan.source, plan.source.recipe
    if not model:
        return {VOCABULARY: {f"{source.stem}-{VOCABULARY.label}.gguf": Header(plan.subject.metadata)}}
    planned = {}
    if PROJECTOR in artifacts:
        outline = write_projector_of(source, plan.subject.scratch / "outline.gguf", outline=True)
        planned[PROJECTOR] = {projector_name(source): outline}
    if LORA in artifacts:
        assert isinstance(source.files, AdaptedFiles)
        keys = {"general.name": string(source.name), **descriptive_keys(source), **commit_key(source)}
        planned[LORA] = {
            f"{source.stem}-{LORA.label}.gguf": lora_header(model, keys, planned_shapes(model, source.files))
        }
    for weighted in (False, True):
        mixes = {
            each: _with_base(plan, model, each.mix, each.split_size)
            for each in artifacts
            if each.mix and each.uses_imatrix == weighted
        }
        if not mixes:
            continue
        tensors = plan_types(model, list(mixes.values()), weighted and (matrix or True))
        metadata = dict(plan.subject.metadata)
        if weighted and matrix:
            metadata |= imatrix_metadata(matrix, plan.imatrix_name)
        for artifact, mix in mixes.items():
            rounding = {} if artifact.rounding == "ggml" else {ROUNDING_KEY: string(artifact.rounding)}
            planned[artifact] = plan_files(
                source.stem,
                mix,
                metadata | rounding,
                tensors[mix.name],
                split_size=artifact.split_size,
                bare_first_shard=recipe.bare_first_shard,
            )
    return {artifact: planned[artifact] for artifact in artifacts}


def budget_and_base(plan: Plan, model: MappedModel, mix: Mix, split_size: int | None) -> tuple[int, str]:
    """For a mix with a size: the bytes that its tensors may take, and the standard mix just below that."""
    names = [mix.size] if isinstance(mix.size, str) else STANDARD_MIXES
    with events.listening(lambda _: None):
        plans = plan_types(model, [Mix(name, name) for name in names], True)
    sizes = {name: sum(aligned(info.size) for info in infos) for name, infos in plans.items()}
    if isinstance(mix.size, str):
        return sizes[mix.size], mix.size
    header = len(encode_header(Header(plan.subject.metadata, plans[names[0]]))) + LATER_KEYS_BYTES
    # No two shards would fit into one, and the first may be bare.
    shards = 2 * (mix.size or 0) // (split_size or DEFAULT_SPLIT_SIZE) + plan.source.recipe.bare_first_shard
    budget = (mix.size or 0) - header - shards * SHARD_BYTES
    fitting = [name for name in names if sizes[name] <= budget]
    return budget, max(fitting, key=sizes.__getitem__) if fitting else min(names, key=sizes.__getitem__)


def _with_base(plan: Plan, model: MappedModel, mix: Mix, split_size: int | None) -> Mix:
    """Until the search has run, a mix with a size is planned as the standard mix that is nearest."""
    if not mix.size:
        return mix
    _, base = budget_and_base(plan, model, mix, split_size)
    return replace(mix, base=base, fitted=plan.fitted.get(mix.name, {}))


def _map(source: Source, scratch: Path) -> tuple[MappedModel | None, bool]:
    if source.options.vocab_only:
        return None, False
    if not (refusal := source.native_refusal):
        return with_sentence_length(map_model(source.files), source.files), False
    if isinstance(source.files, AdaptedFiles):
        raise SourceError(
            f"{refusal.cause} llama.cpp's converter could, but it cannot merge an adapter.", MERGE_ADAPTER
        )
    if not source.script:
        raise refusal
    try:
        model = script_model(source.script, source.files, scratch, outline=True)
    except SourceError as failure:
        raise refusal if isinstance(refusal, UnmappedSettingError) else failure from None
    if isinstance(refusal, UnmappedSettingError):
        events.warn(
            f"{refusal.cause} llama.cpp's converter takes over, and only the gate can show that it is right."
        )
    return model, True
