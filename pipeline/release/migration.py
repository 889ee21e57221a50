"""A manifest of version 0.1 records no settings. Those that its hashes give away are filled in on reading."""

from ...core.digests import digest_of
from ...formats.manifest import FileEntry, Manifest, Settings

UNKNOWN = "unknown"
# The input `calibration` of a text that the model wrote, read in chunks of the usual size.
SAMPLED = digest_of(None, 512, None)


def with_settings(manifest: Manifest) -> Manifest:
    files = [
        _with_settings(entry, manifest) if entry.quant and not entry.settings else entry
        for entry in manifest.files
    ]
    return manifest.model_copy(update={"files": tuple(files)})


def _with_settings(entry: FileEntry, manifest: Manifest) -> FileEntry:
    """Each setting may have been an option, and counts as one, so that no later command drops it unasked."""
    inputs = dict(entry.inputs)
    if not entry.uses_imatrix:
        inputs.pop("recipe.rounding", None)  # It never changed such a file.
    values = {name.removeprefix("recipe."): UNKNOWN for name in inputs if name.startswith("recipe.")}
    if "template" in inputs:
        values["chat.template"] = UNKNOWN
    if manifest.name != manifest.source.id.rpartition("/")[2]:
        values["name"] = manifest.name
    if entry.role == "adapter":
        values["adapter_only"] = "true"
    if entry.rounding != "ggml":
        values["rounding"] = entry.rounding
    if entry.uses_imatrix and inputs["calibration"] != SAMPLED:
        values[_matrix_origin(manifest)] = UNKNOWN
    shards = manifest.of_quant(entry.quant or "")
    if len(shards) > 1:
        values["split_size"] = str(max(shard.size for shard in shards))
    settings = Settings(values=values, options=dict.fromkeys(values))
    return entry.model_copy(update={"settings": settings, "inputs": inputs})


def _matrix_origin(manifest: Manifest) -> str:
    """The releases that have a guide published the text of every matrix that they computed."""
    was_supplied = manifest.guide and len(manifest.with_role("imatrix")) == 1
    return "imatrix.file" if was_supplied else "imatrix.calibration"
