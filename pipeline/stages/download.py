"""Stage: download the weights, and meanwhile compile the kernels that will quantize them.

Where the disk does not hold them, `weights_within` makes each file come when it is read, and go again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ...convert.quantize.coverage import EXEMPT_TENSORS
from ...convert.quantize.precompile import Wanted, compiling_meanwhile
from ...convert.quantize.write import uses_kernels
from ...convert.script.conversion import script_model
from ...core.files import scratch_folder
from ...formats.mapped import MappedModel
from ...hub.files import HubFiles
from ...recipes.schema import OWN_DRAFT
from ..release.artifact import LORA, PROJECTOR
from ..release.reuse import find_earlier, new_tensors, tensors_of
from .disk import missing_weights
from .find_work import Work
from .headers import Headers
from .model import Model
from .parts import as_chosen
from .projector import copied_projector, mapped_projector


def download(work: Work, model: Model, expected: Headers, *, is_proved: bool) -> Model:
    """The model, with tensors that can be read. One that `is_proved` already may need no weights."""
    request, mapped = work.request, model.mapped
    if not mapped:
        return model
    if mapped.scripted and request.converter.script:
        without_weights = mapped.metadata
        whole = script_model(
            request.converter.script, request.checkpoint.files, work.scratch, header_only=False
        )
        mapped = as_chosen(request, whole)
        # The converter copies some small tensors into keys, such as Apertus's, and had none to read before.
        keys = {key: value for key, value in mapped.metadata.items() if value != without_weights.get(key)}
        model = replace(model, metadata={**model.metadata, **keys}, whole=model.whole and whole)
    if PROJECTOR in expected and not copied_projector(request):
        tower = mapped_projector(request)
        if tower:
            request.checkpoint.fetch_weights(tower)
    if _needs_weights(work, mapped, expected, is_proved):
        with compiling_meanwhile(_wanted_kernels(work, mapped, expected)):
            # A proof needs all of the weights. Writing can begin with the first file.
            request.checkpoint.fetch_weights(mapped, waits=work.gated)
    return replace(model, mapped=mapped)


@contextmanager
def weights_within(room: int | None, work: Work, model: Model) -> Iterator[None]:
    """Inside the block, the weights that are not downloaded yet take at most so many bytes of disk."""
    if room is None:
        yield
        return
    names: dict[int, list[str]] = {}
    repositories: dict[int, HubFiles] = {}
    for files, name in missing_weights(work.request, model):
        repositories[id(files)] = files
        names.setdefault(id(files), []).append(name)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder(work.scratch))
        for key, repository in repositories.items():
            stack.enter_context(repository.streaming(names[key], folder, room))
        yield


def _needs_weights(work: Work, mapped: MappedModel, expected: Headers, is_proved: bool) -> bool:
    """Not if nothing is to be proved, and every tensor is copied from an earlier release."""
    recipe = work.request.recipe
    if (work.gated and not is_proved) or LORA in expected or recipe.draft == OWN_DRAFT:
        return True
    for artifact, files in expected.items():
        if not artifact.mix:
            continue
        if artifact.uses_imatrix:
            # A user's chats go through the template, and a fitted size leaves room for the header.
            stands = any(release.manifest.of_quant(artifact.label) for release in work.releases)
            if not (is_proved and stands) or recipe.imatrix.calibration or artifact.mix.size:
                return True
        elif new_tensors(files, find_earlier(work.releases, work.request, artifact, None), mapped):
            return True
    return False


def _wanted_kernels(work: Work, mapped: MappedModel, expected: Headers) -> set[Wanted]:
    wanted: set[Wanted] = set()
    if not uses_kernels(mapped, work.request.options.kernels):
        return wanted
    for artifact, files in expected.items():
        if not artifact.mix:
            continue
        for info in tensors_of(files):
            # An importance matrix says nothing of the embeddings and the head.
            is_weighted = artifact.uses_imatrix and info.name not in EXEMPT_TENSORS
            wanted.add((info.type, is_weighted))
    return wanted
