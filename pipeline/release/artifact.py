"""Anything that a release holds: a quant, a lone vocabulary, a projector, a matrix or a document."""

from dataclasses import dataclass, field

from ...convert.checkpoint.parts import sees
from ...convert.mapping.vision import has_audio_projector
from ...convert.quantize.plan import LOW_BIT_TYPES, Mix
from ...convert.quantize.rounding import PLAIN_TYPES
from ...core.overlay import AdaptedFiles
from ...formats.file_names import quant_tag
from ...formats.manifest import FileEntry, Role
from ...formats.projector import SEES
from ...formats.quants import (
    FILE_TYPES,
    FITTED,
    LARGE_MIX_TYPES,
    LARGE_MIXES,
    NEED_IMATRIX,
    UNQUANTIZED,
    Rounding,
)
from ...recipes.schema import Recipe
from ..model_card import takes_sound
from ..request import Request
from .drafts import drafts_of

# ggml's quantizers for these take no notice of an importance matrix.
WITHOUT_IMPORTANCE = (*UNQUANTIZED, "Q8_0")
# These lose next to nothing, or are for models that were trained in them. Calibrating would gain nothing.
UNCALIBRATED_BY_DEFAULT = (*PLAIN_TYPES, "Q8_0", "MXFP4_MOE")


@dataclass(frozen=True)
class Artifact:
    """`label` names it in messages, and in the manifest's `quant`. Only the role `model` has a `mix`.

    With `kept_matrix`, it has the calibration and rounding of that standing file, whatever the command says.
    """

    role: Role
    label: str = ""
    mix: Mix | None = field(default=None, compare=False)
    uses_imatrix: bool = False
    rounding: Rounding = "ggml"
    split_size: int | None = field(default=None, compare=False)
    kept_matrix: FileEntry | None = field(default=None, compare=False)

    @property
    def is_companion(self) -> bool:
        """Whether it is loaded, and so proved, beside a quant."""
        return self.role in ("projector", "draft")

    def entry(self, name: str, size: int, sha256: str, made_from: str | None = None) -> FileEntry:
        """One of its files, as the manifest lists it."""
        return FileEntry(
            name=name,
            role=self.role,
            size=size,
            sha256=sha256,
            quant=self.label or None,
            basis=made_from,
            rounding=self.rounding,
        )


VOCABULARY = Artifact("vocab", "vocab")
PROJECTOR = Artifact("projector", "mmproj")
LORA = Artifact("adapter", "LoRA")
IMATRIX = Artifact("imatrix")
DOCUMENT = Artifact("document")


def wanted_artifacts(request: Request) -> tuple[Artifact, ...]:
    """What the command asks for. The importance matrix and the documents follow from these."""
    if request.options.vocab_only:
        return (VOCABULARY,)
    if request.options.adapter_only:
        return (LORA,)
    quants = [_quant(request, name) for name in request.recipe.quant_names()]
    projectors = [PROJECTOR] if wants_projector(request) else []
    return (*quants, *projectors, *(Artifact("draft", kind) for kind in drafts_of(request)))


def imatrix_name(request: Request) -> str:
    return f"{request.stem}-imatrix.gguf"


def calibration_name(request: Request) -> str:
    return f"{request.stem}-calibration.txt"


def wants_projector(request: Request) -> bool:
    if request.recipe.text_only:
        return False
    copied = request.checkpoint.companions.get(PROJECTOR.label)
    if copied:
        return bool(copied.header.get(SEES)) or "audio" not in request.recipe.leave_out
    if has_audio_projector(request.checkpoint.files):
        return takes_sound(request.checkpoint.files, request.recipe)
    return bool(request.recipe.projector) or sees(request.checkpoint.files)


def projector_type(request: Request) -> str:
    copied = request.checkpoint.companions.get(PROJECTOR.label)
    return request.recipe.projector or (copied and (quant_tag(copied.file_name) or copied.precision)) or "F16"


def find_artifact(request: Request, label: str) -> Artifact | None:
    """What a label in a manifest stands for, unless the recipe no longer says how to make that."""
    if (
        label in FILE_TYPES
        or label in LARGE_MIXES
        or FITTED.fullmatch(label)
        or label in request.recipe.mixes
    ):
        return _quant(request, label)
    if label in drafts_of(request):
        return Artifact("draft", label)
    if label == LORA.label and isinstance(request.checkpoint.files, AdaptedFiles):
        return LORA
    files = request.checkpoint.files
    if label == PROJECTOR.label and (
        wants_projector(request) or request.checkpoint.sees or has_audio_projector(files)
    ):
        return PROJECTOR
    return VOCABULARY if label == VOCABULARY.label else None


def with_ggml_rounding(request: Request, artifact: Artifact) -> Artifact:
    """The quant as this command would make it with `--rounding ggml`."""
    return _quant(request, artifact.label, "ggml")


def _quant(request: Request, name: str, rounding: Rounding | None = None) -> Artifact:
    recipe, mix = request.recipe, _mix(request, name)
    table = recipe.imatrix
    rounding = rounding or recipe.rounding or _default_rounding(recipe, mix)
    asked = table.file or table.calibration or table.sample or rounding != "ggml"
    needed = mix.size or mix.base in NEED_IMATRIX or any(kind in LOW_BIT_TYPES for kind in mix.named_types)
    split_size = int(recipe.split_size) if recipe.split_size else None
    if needed or (asked and (mix.named_types or mix.base not in WITHOUT_IMPORTANCE)):
        return Artifact("model", name, mix, True, rounding, split_size)
    return Artifact("model", name, mix, split_size=split_size)


def _default_rounding(recipe: Recipe, mix: Mix) -> Rounding:
    """A matrix from a file comes without its text, which compensating needs."""
    has_nothing_to_gain = {mix.base, *mix.named_types} <= {*UNCALIBRATED_BY_DEFAULT}
    return "ggml" if recipe.imatrix.file or has_nothing_to_gain else "compensated"


def _mix(request: Request, name: str) -> Mix:
    recipe = request.recipe
    own = recipe.mixes.get(name)
    if own and own.types_file:
        return Mix(name, own.base or "Q8_0", own.types, copied=request.layouts[name])
    if own:
        return Mix(name, own.base, own.types, own.size)
    size = recipe.size_of_mix(name)
    if size:
        return Mix(name, "", size=size)
    if name in LARGE_MIXES:
        return Mix(name, LARGE_MIXES[name], LARGE_MIX_TYPES)
    return Mix(name, name)
