"""Stage: download the weights, and meanwhile compile the kernels that will quantize them."""

from contextlib import suppress
from functools import partial

from ...convert.quantize.sampled import compile_kernels
from ...convert.quantize.write import uses_kernels
from ...core.background import in_background
from ...core.child import Child
from ...core.errors import GgufpressError
from ...formats.mapped import MappedModel
from .plan import Plan
from .reserve import missing_weights


def download_weights(plan: Plan, model: MappedModel) -> None:
    source = plan.source
    waits = any(not files.is_streamed(name) for files, name in missing_weights(plan))
    if not waits or not uses_kernels(model, source.options.kernels):
        source.fetch_weights(model)
        return
    wanted = set()
    for artifact, files in plan.files.items():
        wanted |= {(info.type, artifact.uses_imatrix) for header in files.values() for info in header.tensors}
    # A process of its own can be stopped in the middle. It leaves the machine code in the cache.
    with Child("The compiler of kernels") as child:
        compiled = in_background(partial(child.call, compile_kernels, sorted(wanted)), threads=2)
        source.fetch_weights(model)
        with suppress(GgufpressError):  # Whatever is wrong shows again when a kernel is needed.
            compiled()
