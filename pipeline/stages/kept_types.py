"""The types that an earlier search chose for a fitted quant, where they are still right."""

from collections.abc import Mapping

from ..release.artifact import Artifact
from ..release.inputs import file_inputs
from ..release.reuse import StoredMatrix, derivations, is_made_alike
from .find_work import Work
from .headers import file_sizes, quant_headers
from .model import Model

# The search is not run again for a header that has shrunk by less than this share of the file.
UNUSED_SHARE = 0.01


def kept_types(
    work: Work, model: Model, matrix: StoredMatrix, artifact: Artifact
) -> Mapping[str, str] | None:
    """They were chosen for the same tensors, matrix, rounding and size, and the header leaves them room."""
    assert artifact.mix
    request, allowed = work.request, artifact.mix.size
    mix_input = file_inputs(request, artifact)["mix"]
    for release in reversed(work.releases):
        entries = release.manifest.of_quant(artifact.label)
        types = release.manifest.fitted.get(artifact.label)
        if not entries or not types or not is_made_alike(entries[0], request, artifact, matrix):
            continue
        has_same_size = entries[0].inputs.get("mix") == mix_input
        if not has_same_size or release.manifest.derivations != derivations(model.mapped):
            continue
        if not isinstance(allowed, int):  # The size of another mix does not count the header.
            return types
        headers = quant_headers(request, model, [artifact], matrix.matrix, {artifact.label: types})
        size = sum(file_sizes(headers).values())
        size_before = sum(entry.size for entry in entries)
        if size_before - UNUSED_SHARE * allowed <= size <= allowed:
            return types
    return None
