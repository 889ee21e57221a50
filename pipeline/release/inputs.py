"""Hashes of everything that a file, a verdict or the card depends on. No weight is downloaded for them."""

import re
from dataclasses import asdict
from pathlib import Path

from ...convert.mapping.vision import image_settings
from ...convert.script.conversion import script_inputs
from ...core.digests import digest_of, file_digest
from ...core.documents import read_user_text
from ...core.errors import UsageError
from ...formats.manifest import FileEntry, Hashes
from ...recipes.schema import Recipe
from ...recipes.table import Stale, Target, declared_keys
from ...text.calibration import ROW_SUFFIXES
from ...validate.gate import gate_revision
from ..overrides import replaced_inputs
from ..source import Source
from .artifact import LORA, PROJECTOR, Artifact
from .licences import licence_files
from .provenance import descriptive_keys

# Raise a stage's number when its output changes. The golden tests fail until that is done.
STAGES = {"header": 4, "tensors": 1, "imatrix": 1, "gate": gate_revision(), "card": 4}
MATRIX_INPUT = re.compile(r"calibration(_format)?|imatrix_stage|recipe\.(imatrix\..*|rounding)")
# The inputs that decide what the model computes.
OF_THE_MODEL = ("weights", "script", "config", "tensors_stage")


def file_inputs(source: Source, artifact: Artifact) -> Hashes:
    recipe = source.recipe
    if artifact == PROJECTOR:
        mix = digest_of(source.projector_type, source.stem)
        if not recipe.llama_cpp.mmproj:
            mix = digest_of(mix, source.config_digest, image_settings(source.files))
        return _weight_inputs(source) | {"mix": mix} | recipe_inputs(recipe, "projector")
    if artifact == LORA:
        return _weight_inputs(source) | _header_inputs(source)
    if not artifact.mix:
        return _header_inputs(source)
    return {
        **_weight_inputs(source),
        **_header_inputs(source),
        "mix": digest_of(artifact.mix.size or artifact.mix.base, list(artifact.mix.types.items())),
        "layout": digest_of(artifact.split_size, recipe.bare_first_shard),
        "tensors_stage": str(STAGES["tensors"]),
        **matrix_inputs(source, artifact),
        **_published_text_input(source, artifact),
    }


def matrix_inputs(source: Source, artifact: Artifact) -> Hashes:
    """The inputs that say how a quant is calibrated and rounded. A quant without a matrix has none."""
    if artifact.kept_matrix:
        return matrix_inputs_of(artifact.kept_matrix)
    if not artifact.uses_imatrix:
        return {}
    return _imatrix_inputs(source.recipe) | recipe_inputs(source.recipe, "tensors")


def matrix_inputs_of(entry: FileEntry) -> Hashes:
    return {name: value for name, value in entry.inputs.items() if MATRIX_INPUT.fullmatch(name)}


def without_rounding(inputs: Hashes) -> Hashes:
    """Quants that agree in these share one importance matrix."""
    return {name: value for name, value in inputs.items() if name != "recipe.rounding"}


def has_same_matrix(entry: FileEntry, source: Source, artifact: Artifact) -> bool:
    """Whether the matrix of this standing file is the one that the artifact would get."""
    if not entry.uses_imatrix or not artifact.uses_imatrix:
        return False
    # A kept matrix outlasts a new template or stop id, since its text is not here to be read again.
    names = OF_THE_MODEL if artifact.kept_matrix else (*OF_THE_MODEL, "tokenizer", "template")
    inputs = file_inputs(source, artifact)
    if any(entry.inputs.get(name) != inputs.get(name) for name in names):
        return False
    return without_rounding(matrix_inputs_of(entry)) == without_rounding(matrix_inputs(source, artifact))


def verdict_inputs(source: Source, artifact: Artifact) -> Hashes:
    recipe, probes, quality = source.recipe, source.probes, source.recipe.quality
    return {
        "file": digest_of(file_inputs(source, artifact)),
        "thresholds": digest_of(quality.bound("kl", artifact.label), _text(quality.text), recipe.memory),
        "depth": str(source.quality_tokens),
        "waivers": digest_of(recipe.waivers),
        "probes": digest_of(probes.seed, probes.deep, probes.corpus),
        "runtime": ", ".join(runtime.name for runtime in source.runtimes),
        **({"gpu_layers": str(source.options.gpu_layers)} if source.options.gpu_layers else {}),
        **({"model_code": "trusted"} if source.options.trust_remote_code and source.native_refusal else {}),
        "gate_stage": str(STAGES["gate"]),
        **recipe_inputs(recipe, "verdict"),
    }


def card_input(source: Source, repo: str | None) -> str:
    more = recipe_inputs(source.recipe, "card").items()
    legal = {name: files.digest(there) for name, (files, there) in licence_files(source).items()}
    return digest_of(asdict(source.card), source.recipe.card.text, repo, STAGES["card"], legal, *more)


def recipe_inputs(recipe: Recipe, target: Target) -> dict[str, str]:
    """One for each key that makes `target` stale, is not at its default, and is in no input above."""
    inputs = {}
    for key, declared, value in declared_keys(recipe):
        if declared == Stale(target) and value is not None:
            inputs[f"recipe.{key}"] = digest_of(_text(value) if isinstance(value, Path) else value)
    return inputs


def _weight_inputs(source: Source) -> dict[str, str]:
    script = {"script": script_inputs(source.script, source.files)} if source.script else {}
    return {"weights": source.weights_digest, **script}


def _header_inputs(source: Source) -> dict[str, str]:
    recipe = source.recipe
    # Only what the recipe says counts, so that a key added in a later release makes nothing stale.
    tables = [
        t.model_dump(exclude_defaults=True, exclude={"template"})
        for t in (recipe.tokenizer, recipe.chat, recipe.infill)
    ]
    described = {key: value.data for key, value in descriptive_keys(source).items()}
    return {
        "config": source.config_digest,
        "tokenizer": digest_of(source.tokenizer_digest, tables),
        "metadata": digest_of(source.name, described),
        "header_stage": str(STAGES["header"]),
        **({"template": digest_of(source.own_template)} if source.own_template else {}),
        **replaced_inputs(source.files, recipe),
        **recipe_inputs(recipe, "header"),
    }


def _imatrix_inputs(recipe: Recipe) -> dict[str, str]:
    table = recipe.imatrix
    if table.file and not table.file.is_file():
        raise UsageError(f"The importance matrix {table.file} is not a file.", "Check the path.")
    origin = file_digest(table.file) if table.file else _text(table.calibration)
    suffix = table.calibration.suffix.lower() if table.calibration else ""
    return {
        "calibration": digest_of(origin, table.chunk_tokens, table.chunks),
        **({"calibration_format": suffix} if suffix in ROW_SUFFIXES else {}),
        "imatrix_stage": str(STAGES["imatrix"]),
        **recipe_inputs(recipe, "imatrix"),
    }


def _published_text_input(source: Source, artifact: Artifact) -> dict[str, str]:
    """What the headers say of the calibration text, unless the model wrote it and it is not published."""
    table, kept = source.recipe.imatrix, artifact.kept_matrix
    if not artifact.uses_imatrix:
        return {}
    if table.publish_text and kept:
        return {name: value for name, value in kept.inputs.items() if name == "published_text"}
    if table.publish_text:
        return {"published_text": digest_of(table.calibration and table.calibration.name)}
    return {"published_text": "none"} if has_users_text(source, artifact) else {}


def has_users_text(source: Source, artifact: Artifact) -> bool:
    """Whether the artifact's matrix comes from a file of the user's."""
    if artifact.kept_matrix and (settings := artifact.kept_matrix.settings):
        return "imatrix.file" in settings.values or "imatrix.calibration" in settings.values
    return bool(source.recipe.imatrix.file or source.recipe.imatrix.calibration)


def _text(path: Path | None) -> str | None:
    return read_user_text(path) if path else None
