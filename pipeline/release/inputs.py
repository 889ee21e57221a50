"""Hashes of everything that a file, a verdict or the card depends on. No weight is downloaded for them."""

import re
from dataclasses import asdict

from ...convert.checkpoint.images import saved_image_settings
from ...convert.script.conversion import script_inputs
from ...core.digests import digest_of, file_digest
from ...core.errors import UsageError
from ...core.text_digests import digest_with_texts
from ...formats.manifest import FileEntry, Hashes
from ...recipes.schema import OWN_DRAFT, Recipe
from ...recipes.table import Stale, Target, declared_keys
from ...text.rows.texts import ROW_SUFFIXES
from ...validate.gate import gate_revision
from ..overrides import replaced_inputs
from ..request import Request
from .artifact import LORA, PROJECTOR, Artifact, projector_type
from .drafts import draft_digest, drafts_of
from .licences import licence_files
from .provenance import descriptive_keys

# Raise a stage's number when its output changes. The golden tests fail until that is done.
STAGES = {"header": 4, "tensors": 1, "imatrix": 1, "gate": gate_revision(), "card": 5}
MATRIX_INPUT = re.compile(r"calibration(_format)?|imatrix_stage|recipe\.(imatrix\..*|rounding)")
# The inputs that decide what the model computes.
OF_THE_MODEL = ("weights", "script", "config", "tensors_stage")


def file_inputs(request: Request, artifact: Artifact) -> Hashes:
    recipe = request.recipe
    if artifact == PROJECTOR:
        named = digest_of(projector_type(request), request.stem)
        mix = digest_of(
            named, request.checkpoint.config_digest, saved_image_settings(request.checkpoint.files)
        )
        copied = request.checkpoint.companions.get(PROJECTOR.label)
        if copied:
            mix = digest_of(named, copied.files.digest(copied.names[0]))
        return _weight_inputs(request) | {"mix": mix} | recipe_inputs(recipe, "projector")
    if artifact.role == "draft":
        made_from = draft_digest(drafts_of(request)[artifact.label])
        return _weight_inputs(request) | _header_inputs(request) | {"draft": made_from}
    if artifact == LORA:
        return _weight_inputs(request) | _header_inputs(request)
    if not artifact.mix:
        return _header_inputs(request)
    return {
        **_weight_inputs(request),
        **_header_inputs(request),
        "mix": digest_of(
            artifact.mix.size or artifact.mix.base,
            [*artifact.mix.types.items(), *((tensor.name, tensor.type) for tensor in artifact.mix.copied)],
        ),
        "layout": digest_of(artifact.split_size, recipe.bare_first_shard),
        "tensors_stage": str(STAGES["tensors"]),
        **matrix_inputs(request, artifact),
        **_published_text_input(request, artifact),
    }


def matrix_inputs(request: Request, artifact: Artifact) -> Hashes:
    """The inputs that say how a quant is calibrated and rounded. A quant without a matrix has none."""
    if artifact.kept_matrix:
        return matrix_inputs_of(artifact.kept_matrix)
    if not artifact.uses_imatrix:
        return {}
    inputs = _imatrix_inputs(request.recipe) | recipe_inputs(request.recipe, "tensors")
    if artifact.rounding != "ggml":
        inputs["recipe.rounding"] = digest_with_texts(artifact.rounding)
    return inputs


def matrix_inputs_of(entry: FileEntry) -> Hashes:
    return {name: value for name, value in entry.inputs.items() if MATRIX_INPUT.fullmatch(name)}


def without_rounding(inputs: Hashes) -> Hashes:
    """Quants that agree in these share one importance matrix."""
    return {name: value for name, value in inputs.items() if name != "recipe.rounding"}


def has_same_matrix(entry: FileEntry, request: Request, artifact: Artifact) -> bool:
    """Whether the matrix of this standing file is the one that the artifact would get."""
    if not entry.uses_imatrix or not artifact.uses_imatrix:
        return False
    # A kept matrix outlasts a new template or stop id, since its text is not here to be read again.
    names = OF_THE_MODEL if artifact.kept_matrix else (*OF_THE_MODEL, "tokenizer", "template")
    inputs = file_inputs(request, artifact)
    if any(entry.inputs.get(name) != inputs.get(name) for name in names):
        return False
    return without_rounding(matrix_inputs_of(entry)) == without_rounding(matrix_inputs(request, artifact))


def verdict_inputs(request: Request, artifact: Artifact) -> Hashes:
    recipe, probes, quality = request.recipe, request.gate.probes, request.recipe.quality
    return {
        "file": digest_of(file_inputs(request, artifact)),
        "thresholds": digest_with_texts(quality.bound("kl", artifact.label), quality.text, recipe.memory),
        "depth": str(request.gate.quality_tokens),
        "waivers": digest_of(recipe.waivers),
        "probes": digest_of(probes.seed, probes.deep, probes.corpus),
        "runtime": ", ".join(runtime.name for runtime in request.runtimes),
        **({"gpu_layers": str(request.options.gpu_layers)} if request.options.gpu_layers else {}),
        **(
            {"model_code": "trusted"}
            if request.options.trust_remote_code and request.converter.native_refusal
            else {}
        ),
        "gate_stage": str(STAGES["gate"]),
        **recipe_inputs(recipe, "verdict"),
    }


def card_input(request: Request, repo: str | None) -> str:
    more = recipe_inputs(request.recipe, "card").items()
    legal = {name: files.digest(there) for name, (files, there) in licence_files(request).items()}
    return digest_of(asdict(request.card), request.recipe.card.text, repo, STAGES["card"], legal, *more)


def recipe_inputs(recipe: Recipe, target: Target) -> dict[str, str]:
    """One for each key that makes `target` stale, is not at its default, and is in no input above."""
    inputs = {}
    for key, declared, value in declared_keys(recipe):
        if declared == Stale(target) and value is not None:
            inputs[f"recipe.{key}"] = digest_with_texts(value)
    return inputs


def _weight_inputs(request: Request) -> dict[str, str]:
    script = (
        {"script": script_inputs(request.converter.script, request.checkpoint.files)}
        if request.converter.script
        else {}
    )
    return {"weights": request.checkpoint.weights_digest, **script}


def _header_inputs(request: Request) -> dict[str, str]:
    recipe = request.recipe
    # Only what the recipe says counts, so that a key added in a later release makes nothing stale.
    tables = [
        t.model_dump(exclude_defaults=True, exclude={"template"})
        for t in (recipe.tokenizer, recipe.chat, recipe.infill)
    ]
    described = {key: value.data for key, value in descriptive_keys(request).items()}
    return {
        "config": request.checkpoint.config_digest,
        "tokenizer": digest_of(request.checkpoint.tokenizer_digest, tables),
        "metadata": digest_of(request.name, described),
        "header_stage": str(STAGES["header"]),
        **({"template": digest_of(request.own_template)} if request.own_template else {}),
        **({"prediction_layers": "apart"} if recipe.draft == OWN_DRAFT else {}),
        **replaced_inputs(request.checkpoint.files, recipe),
        **recipe_inputs(recipe, "header"),
    }


def _imatrix_inputs(recipe: Recipe) -> dict[str, str]:
    table = recipe.imatrix
    if table.file and not table.file.is_file():
        raise UsageError(f"The importance matrix {table.file} is not a file.", "Check the path.")
    origin = file_digest(table.file) if table.file else table.calibration
    suffix = table.calibration.suffix.lower() if table.calibration else ""
    return {
        "calibration": digest_with_texts(origin, table.chunk_tokens, table.chunks),
        **({"calibration_format": suffix} if suffix in ROW_SUFFIXES else {}),
        "imatrix_stage": str(STAGES["imatrix"]),
        **recipe_inputs(recipe, "imatrix"),
    }


def _published_text_input(request: Request, artifact: Artifact) -> dict[str, str]:
    """What the headers say of the calibration text, unless the model wrote it and it is not published."""
    table, kept = request.recipe.imatrix, artifact.kept_matrix
    if not artifact.uses_imatrix:
        return {}
    if table.publish_text and kept:
        return {name: value for name, value in kept.inputs.items() if name == "published_text"}
    if table.publish_text:
        return {"published_text": digest_of(table.calibration and table.calibration.name)}
    return {"published_text": "none"} if has_users_text(request, artifact) else {}


def has_users_text(request: Request, artifact: Artifact) -> bool:
    """Whether the artifact's matrix comes from a file of the user's."""
    settings = artifact.kept_matrix.settings if artifact.kept_matrix else None
    if settings:
        return "imatrix.file" in settings.values or "imatrix.calibration" in settings.values
    return bool(request.recipe.imatrix.file or request.recipe.imatrix.calibration)
