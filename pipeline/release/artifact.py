"""Anything that a release holds: a quant, a lone vocabulary, a projector, a matrix or a document."""

from dataclasses import dataclass, field

from ...convert.checkpoint.adapter import AdaptedFiles
from ...convert.quantize.plan import LOW_BIT_TYPES, Mix
from ...formats.manifest import FileEntry, Hashes, Role
from ...formats.quants import (
    FILE_TYPES,
    FITTED,
    LARGE_MIX_TYPES,
    LARGE_MIXES,
    NEED_IMATRIX,
    UNQUANTIZED,
    Rounding,
)
from ...recipes.quant_tables import fitted_size
from ...recipes.schema import Recipe
from ..source import Source

# ggml's quantizers for these take no notice of an importance matrix.
WITHOUT_IMPORTANCE = (*UNQUANTIZED, "Q8_0")


@dataclass(frozen=True)
class Artifact:
    """`label` names it in messages, and in the manifest's `quant`. Only the role `model` has a `mix`."""

    role: Role
    label: str = ""
    mix: Mix | None = field(default=None, compare=False)
    uses_imatrix: bool = False
    rounding: Rounding = "ggml"

    def entry(
        self, name: str, size: int, sha256: str, inputs: Hashes | None = None, basis: str | None = None
    ) -> FileEntry:
        """One of its files, as the manifest lists it."""
        quant, inputs = self.label or None, inputs or {}
        return FileEntry(
            name=name,
            role=self.role,
            size=size,
            sha256=sha256,
            quant=quant,
            inputs=inputs,
            basis=basis,
            rounding=self.rounding,
        )


VOCABULARY = Artifact("vocab", "vocab")
PROJECTOR = Artifact("projector", "mmproj")
LORA = Artifact("adapter", "LoRA")
IMATRIX = Artifact("imatrix")
DOCUMENT = Artifact("document")


def wanted_artifacts(source: Source) -> tuple[Artifact, ...]:
    """What the command asks for. The importance matrix and the documents follow from these."""
    if source.options.vocab_only:
        return (VOCABULARY,)
    if source.options.adapter_only:
        return (LORA,)
    quants = tuple(_quant(source.recipe, name) for name in source.recipe.quant_names())
    return (*quants, PROJECTOR) if source.wants_projector else quants


def find_artifact(source: Source, label: str) -> Artifact | None:
    """What a label in a manifest stands for, unless the recipe no longer says how to make that."""
    if label in FILE_TYPES or label in LARGE_MIXES or FITTED.fullmatch(label) or label in source.recipe.mixes:
        return _quant(source.recipe, label)
    if label == LORA.label and isinstance(source.files, AdaptedFiles):
        return LORA
    return next((artifact for artifact in wanted_artifacts(source) if artifact.label == label), None)


def _quant(recipe: Recipe, name: str) -> Artifact:
    mix = _mix(recipe, name)
    table = recipe.imatrix
    asked = table.file or table.calibration or table.sample or recipe.rounding == "compensated"
    needed = mix.size or mix.base in NEED_IMATRIX or any(kind in LOW_BIT_TYPES for kind in mix.types.values())
    if needed or (asked and (mix.types or mix.base not in WITHOUT_IMPORTANCE)):
        return Artifact("model", name, mix, uses_imatrix=True, rounding=recipe.rounding)
    return Artifact("model", name, mix)


def _mix(recipe: Recipe, name: str) -> Mix:
    if own := recipe.mixes.get(name):
        return Mix(name, own.base, own.types, own.size)
    if fitted := FITTED.fullmatch(name):
        size = fitted[1] if fitted[1] in FILE_TYPES else fitted[1].replace("_", ".")
        return Mix(name, "", size=fitted_size(size))
    return Mix(name, LARGE_MIXES[name], LARGE_MIX_TYPES) if name in LARGE_MIXES else Mix(name, name)
