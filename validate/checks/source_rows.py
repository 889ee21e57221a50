"""Each row of the mapped embeddings and of the output head is the source's.

A run reads only the embeddings of the tokens that it is given, so a fault in the row of a rare token would
pass `source_outputs`. These tables are therefore compared directly, under names that are written down here
and not taken from the mapping.
"""

import re
from collections.abc import Iterator

import numpy as np

from ...convert.checkpoint.lazy import Lazy
from ...convert.checkpoint.merged import open_weights
from ...convert.checkpoint.select import weight_files
from ...convert.checkpoint.weights import NOT_TEXT, Weights
from ...formats.mapped import MappedModel, MappedTensor, predicts_tokens
from ...formats.report import Check, not_run
from ...reference.lengths import source_lengths
from ...runtime.ggml import widen
from ..definition import CheckDefinition
from ..subject import Source

NAME = "source_rows"
EMBEDDINGS, HEAD, POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"
# What transformers calls each table, written down apart from any mapping.
SOURCE_NAMES = {
    EMBEDDINGS: r"shared|embed|(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings)",
    HEAD: r"lm_head|embed_out|head|unembed",
    "per_layer_token_embd.weight": r"embed_tokens_per_layer",
    POSITIONS: r"wpe|embeddings\.position_embeddings",
    "token_types.weight": r"embeddings\.token_type_embeddings",
}
# A factor that is folded into a table may be rounded to BF16 with it.
SCALED_TOLERANCE = 2**-6


def source_rows(source: Source) -> list[Check]:
    model, files = source.model, source.files
    assert model
    weights = open_weights(files, weight_files(files))
    pairs = list(_tables(model, weights))
    if not pairs:
        return [not_run(NAME, "The source's embedding has a name that ggufpress does not know.")]
    padding = source_lengths(files).padding
    for name, mapped, table in pairs:
        # RoBERTa's first positions are never used, and are left out.
        skipped = padding + 1 if name == POSITIONS and padding is not None else 0
        row = _first_wrong_row(mapped, table, skipped)
        if row is not None:
            summary = f"Row {row} of {mapped.name} is not the source's row in {table.derivation}."
            return [Check(name=NAME, status="failed", summary=summary, effect="weights")]
    rows = {mapped.name: min(mapped.rows, table.height) for _, mapped, table in pairs}
    summary = f"All {sum(rows.values()):,} rows of {', '.join(rows)} are the source's own."
    return [Check(name=NAME, status="passed", summary=summary, figures={"rows": sum(rows.values())})]


def _tables(model: MappedModel, weights: Weights) -> Iterator[tuple[str, MappedTensor, Lazy]]:
    mapped = {tensor.name: tensor for tensor in model.tensors}
    source = {}
    modules = sorted(
        {name.rpartition(".")[0] for name in weights.stored if not NOT_TEXT.fullmatch(name)}, key=len
    )
    modules.append("lm_head")  # An adapter may bring one.
    for name, pattern in SOURCE_NAMES.items():
        found = (f"{module}.weight" for module in modules if re.fullmatch(pattern, module))
        tensor = next(filter(weights.has, found), None)
        if tensor:
            source[name] = tensor
    if predicts_tokens(model.kind):
        # Either side uses its embedding for a head that it lacks. A save may keep either of a tied pair.
        mapped.setdefault(HEAD, mapped[EMBEDDINGS])
        tied = source.get(EMBEDDINGS) or source.get(HEAD)
        if tied:
            source = {EMBEDDINGS: tied, HEAD: tied} | source
    tables = {name: weights.take(name) for name in set(source.values())}
    distinct = {(mapped[name].name, source[name]): name for name in source if name in mapped}
    for name in distinct.values():
        yield name, mapped[name], tables[source[name]]


def _first_wrong_row(mapped: MappedTensor, source: Lazy, skipped: int) -> int | None:
    """The whole table may have one factor folded in. Rows that only one side has are padding."""
    if mapped.shape[-1] != source.shape[-1]:
        return 0
    factor = None
    for start, stop in mapped.chunks():
        stop = min(stop, source.height - skipped)
        if stop <= start:
            break
        ours = widen(mapped.read(start, stop))
        theirs = widen(source.read(skipped + start, skipped + stop))
        if factor is None and theirs.any():
            factor = np.median(ours[theirs != 0] / theirs[theirs != 0])
        if factor in (1, None):
            right = ours == theirs
        else:
            right = np.isclose(ours, factor * theirs, rtol=SCALED_TOLERANCE, atol=1e-7) & (factor > 0)
        if not right.all() and (wrong := np.argwhere(~right & ~np.isnan(theirs))).size:
            return start + int(wrong[0, 0])
    return None


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=1,
    revision=1,
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: source_rows(subject.source),
    applies=lambda subject: subject.source.model and not subject.source.is_rounded,
)
