"""All that can be decided about a build before any weight is downloaded."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..convert.architectures import map_model
from ..convert.checkpoint.select import embedding_rows
from ..convert.quantize.plan import plan_types
from ..convert.quantize.shards import plan_files
from ..convert.script.conversion import script_model, write_projector
from ..core import events
from ..core.errors import GgufpressError, SourceError, UnknownArchitectureError
from ..core.meanwhile import meanwhile
from ..core.tokenizer import Tokenizer
from ..formats.header import Header, Metadata, string
from ..formats.imatrix import ImportanceMatrix, imatrix_metadata
from ..formats.mapped import MappedModel
from ..formats.report import Check
from ..text.chat.roles import find_roles, rendered_chats
from ..validate.gate import Gate
from ..validate.vocab.choose import choose_vocab
from .job import PROJECTOR, VOCAB, Job
from .provenance import commit_key, descriptive_keys

# A header must name an architecture, even one that holds nothing but a vocabulary.
VOCAB_ARCHITECTURE = "llama"

Files = dict[str, Header]


@dataclass(frozen=True)
class Blueprint:
    """`model` is None for a vocabulary alone. One that is `scripted` comes from llama.cpp's script."""

    job: Job
    model: MappedModel | None
    gate: Gate
    vocab: Metadata
    notes: tuple[str, ...]
    scripted: bool = False

    @property
    def metadata(self) -> Metadata:
        """What the headers of all quants share."""
        return {
            "general.architecture": string(_architecture(self.model)),
            **descriptive_keys(self.job),
            **commit_key(self.job),
            **(self.model.metadata if self.model else {}),
            **self.vocab,
        }

    def with_tensors(self) -> "Blueprint":
        """Until the script has run on the real weights, its model is only an outline."""
        if not self.scripted or not self.job.script:
            return self
        return replace(
            self, model=script_model(self.job.script, self.job.files, self.gate.scratch, outline=False)
        )

    @property
    def imatrix_name(self) -> str:
        return f"{self.job.stem}-imatrix.gguf"

    def judge_vocabulary(self) -> tuple[Check, ...]:
        return self.gate.judge_header(self.metadata)

    def plan(self, quants: Sequence[str], matrix: ImportanceMatrix | None = None) -> dict[str, Files]:
        """Each quant's files. Without `matrix`, those that will have one are planned as if they had."""
        job = self.job
        if not self.model:
            return {VOCAB: {f"{job.stem}-{VOCAB}.gguf": Header(self.metadata)}}
        planned = {PROJECTOR: self._projector} if PROJECTOR in quants else {}
        mixed = [quant for quant in quants if quant != PROJECTOR]
        for weighted in sorted({job.uses_imatrix(quant) for quant in mixed}):
            mixes = [job.mix(quant) for quant in mixed if job.uses_imatrix(quant) == weighted]
            tensors = plan_types(self.model, mixes, weighted and (matrix or True))
            extra = imatrix_metadata(matrix, self.imatrix_name) if weighted and matrix else {}
            for mix in mixes:
                planned[mix.name] = plan_files(
                    job.stem,
                    mix,
                    {**self.metadata, **extra},
                    tensors[mix.name],
                    split_size=job.recipe.split_size,
                    bare_first_shard=job.recipe.bare_first_shard,
                )
        return {quant: planned[quant] for quant in quants}

    def write_projector(self, path: Path, *, outline: bool = False) -> Header:
        job = self.job
        assert job.script and job.recipe.llama_cpp.mmproj
        return write_projector(job.script, job.files, path, job.recipe.llama_cpp.mmproj, outline=outline)

    @cached_property
    def _projector(self) -> Files:
        outline = self.write_projector(self.gate.scratch / "outline.gguf", outline=True)
        return {f"mmproj-{self.job.stem}-{self.job.recipe.llama_cpp.mmproj}.gguf": outline}


def make_gate(job: Job, tokenizer: Tokenizer, scratch: Path) -> Gate:
    roles = find_roles(job.files, tokenizer, job.recipe.chat, job.recipe.infill)
    probes = replace(job.probes, chats=rendered_chats(tokenizer, roles))
    return Gate(job.files, tokenizer, roles, job.recipe, probes, scratch, job.memory)


def try_mapping(job: Job) -> tuple[MappedModel | None, str]:
    """The source's tensors, or the reason why there are none to compare a file with."""
    try:
        return map_model(job.files), ""
    except SourceError as error:
        events.warn(f"The weights are not compared with the source's. {error.cause}")
        return None, f"The source's weights cannot be mapped. {error.cause}"


@contextmanager
def open_blueprint(job: Job, scratch: Path) -> Iterator[Blueprint]:
    mapping = meanwhile(lambda: (None, False) if job.vocab_only else _map(job, scratch), job.threads)
    with ExitStack() as stack:
        with events.step("Reading the config, the tensor headers and the tokenizer"):
            try:
                tokenizer = stack.enter_context(job.open_tokenizer())
                gate = make_gate(job, tokenizer, scratch)
            except GgufpressError:
                mapping()  # A fault of the checkpoint as a whole says more than one of its tokenizer.
                raise
            model, scripted = mapping()
        choice = choose_vocab(
            tokenizer,
            job.recipe.tokenizer,
            name=job.name,
            architecture=_architecture(model),
            rows=model.embedding_rows if model else embedding_rows(job.files),
            vocab_only=job.vocab_only,
            roles=gate.roles.tokens,
            options=gate.probes,
        )
        yield Blueprint(
            job, model, gate, choice.metadata, (*(model.notes if model else ()), *choice.notes), scripted
        )


def _map(job: Job, scratch: Path) -> tuple[MappedModel, bool]:
    try:
        return map_model(job.files), False
    except UnknownArchitectureError:
        if not job.script:
            raise
        return script_model(job.script, job.files, scratch, outline=True), True


def _architecture(model: MappedModel | None) -> str:
    return model.architecture if model else VOCAB_ARCHITECTURE
