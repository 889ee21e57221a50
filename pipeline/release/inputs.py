"""Hashes of everything that a file, a verdict or the card depends on. No weight is downloaded for them."""

from dataclasses import asdict
from pathlib import Path

from ...convert.mapping.vision import image_settings
from ...convert.script.conversion import script_inputs
from ...core.digests import digest_of, file_digest
from ...core.documents import read_user_text
from ...core.errors import UsageError
from ...formats.manifest import Hashes
from ...recipes.schema import Recipe
from ...recipes.table import Stale, Target, declared_keys
from ...validate.gate import gate_revision
from ..overrides import replaced_inputs
from ..source import Source
from .artifact import LORA, PROJECTOR, Artifact
from .licences import licence_files
from .provenance import descriptive_keys

# Raise a stage's number when its output changes. The golden tests fail until that is done.
STAGES = {"header": 3, "tensors": 1, "imatrix": 1, "gate": gate_revision(), "card": 3}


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
        "layout": digest_of(recipe.split_size, recipe.bare_first_shard),
        "tensors_stage": str(STAGES["tensors"]),
        **recipe_inputs(recipe, "tensors"),
        **(_imatrix_inputs(recipe) if artifact.uses_imatrix else {}),
    }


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


def projector_attempt(source: Source) -> str:
    """While this holds, a default projector that was left out is not tried again."""
    return digest_of(
        file_inputs(source, PROJECTOR), STAGES["gate"], [runtime.name for runtime in source.runtimes]
    )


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
    return {
        "calibration": digest_of(origin, table.chunk_tokens, table.chunks),
        "imatrix_stage": str(STAGES["imatrix"]),
        **recipe_inputs(recipe, "imatrix"),
    }


def _text(path: Path | None) -> str | None:
    return read_user_text(path) if path else None
