"""Stage: download the weights, and meanwhile compile the kernels that will quantize them."""

from ...convert.quantize.coverage import EXEMPT_TENSORS
from ...convert.quantize.precompile import compiling_meanwhile
from ...convert.quantize.write import uses_kernels
from ...formats.mapped import MappedModel
from .plan import Plan


def download_weights(plan: Plan, model: MappedModel) -> None:
    wanted = set()
    if uses_kernels(model, plan.source.options.kernels):
        for artifact, files in plan.files.items():
            for info in (info for header in files.values() for info in header.tensors if artifact.mix):
                # An importance matrix says nothing of the embeddings and the head.
                wanted.add((info.type, artifact.uses_imatrix and info.name not in EXEMPT_TENSORS))
    with compiling_meanwhile(wanted):
        plan.source.fetch_weights(model)
