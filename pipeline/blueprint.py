"""All that can be decided about a build before any weight is downloaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..convert.architectures import map_model
from ..convert.checkpoint.select import embedding_rows
from ..convert.quantize.plan import plan_types
from ..convert.quantize.shards import plan_files
from ..core import events
from ..core.errors import SourceError
from ..core.tokenizer import Tokenizer
from ..formats.header import Header, Metadata, string
from ..formats.imatrix import ImportanceMatrix, imatrix_metadata
from ..formats.mapped import MappedModel
from ..formats.report import Check
from ..text.chat.roles import find_roles, rendered_chats
from ..validate.gate import Gate
from ..validate.vocab.choose import choose_vocab
from .inputs import VOCAB
from .job import Job
from .provenance import commit_key, descriptive_keys

# A header must name an architecture, even one that holds nothing but a vocabulary.
VOCAB_ARCHITECTURE = "llama"

Files = dict[str, Header]


@dataclass(frozen=True)
class Blueprint:
    """`model` is None for a vocabulary alone. `metadata` is what the headers of all quants share."""

    job: Job
    model: MappedModel | None
    gate: Gate
    vocab: Metadata
    metadata: Metadata
    notes: tuple[str, ...]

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
        planned = {}
        for weighted in {job.uses_imatrix(quant) for quant in quants}:
            mixes = [job.mix(quant) for quant in quants if job.uses_imatrix(quant) == weighted]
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
    with events.step("Reading the config and tensor headers"):
        model = None if job.vocab_only else map_model(job.files)
    with job.open_tokenizer() as tokenizer:
        gate = make_gate(job, tokenizer, scratch)
        architecture = model.architecture if model else VOCAB_ARCHITECTURE
        choice = choose_vocab(
            tokenizer,
            job.recipe.tokenizer,
            name=job.name,
            architecture=architecture,
            rows=model.embedding_rows if model else embedding_rows(job.files),
            vocab_only=job.vocab_only,
            roles=gate.roles.tokens,
            options=gate.probes,
        )
        metadata = {
            "general.architecture": string(architecture),
            **descriptive_keys(job),
            **commit_key(job),
            **(model.metadata if model else {}),
            **choice.metadata,
        }
        yield Blueprint(job, model, gate, choice.metadata, metadata, (*(model.notes if model else ()), *choice.notes))
