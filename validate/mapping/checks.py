"""The gate's checks of the mapping.

`source_outputs` proves the mapped model against transformers. `hyperparameters` binds a file to that proof
by its keys and the shapes of its tensors; reading the tensors back binds the rest.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from ...core.source import SourceFiles
from ...formats.header import Metadata
from ...formats.mapped import MappedModel
from ...formats.output import Output
from ...formats.report import Check
from . import layout, proof
from .layout import compare_layout, mend_hyperparameters
from .plan import plan_proof

__all__ = ["CHECK_NAMES", "compare_layout", "mapping_checks", "mend_hyperparameters", "plan_proof"]

CHECK_NAMES = (proof.NAME, layout.NAME)


def mapping_checks(
    model: MappedModel,
    files: SourceFiles,
    outputs: Sequence[Output],
    *,
    vocab: Metadata,
    encode: Callable[[str], list[int]],
    scratch: Path,
    threads: int,
    memory: int,
) -> list[Check]:
    """`encode` is the source's tokenizer, adding its special tokens. `memory` is the cap in bytes."""
    proved = proof.source_outputs(
        model, files, vocab=vocab, encode=encode, scratch=scratch, threads=threads, memory=memory
    )
    return [proved, *(compare_layout(model, output.headers(), output.names) for output in outputs)]
