"""Stage: for each quant that has a size in place of a mix, choose the type of every tensor.

A search runs the model dozens of times, so types that an earlier release chose are kept while they hold.
"""

from ...calibrate.search import TypeSearch
from ...core.files import scratch_folder
from ...formats.vocab import vocabulary_keys
from .calibrate import Statistics
from .find_work import Work
from .headers import FittedTypes, budget_and_base
from .kept_types import kept_types
from .model import Model


def fit(work: Work, model: Model, statistics: Statistics) -> FittedTypes:
    if not model.mapped or not statistics.stored:
        return {}
    options = work.request.options
    fitted = {}
    with scratch_folder(work.scratch) as folder:
        search = TypeSearch(
            model.mapped,
            vocabulary_keys(model.metadata),
            model.text.encode,
            statistics.stored.matrix,
            folder,
            options.thread_count,
            options.kernels,
        )
        for artifact in work.artifacts:
            if not artifact.mix or not artifact.mix.size:
                continue
            types = kept_types(work, model, statistics.stored, artifact)
            if not types:
                budget, base = budget_and_base(work.request, model, artifact)
                compensation = None if artifact.rounding == "ggml" else statistics.compensation
                types = search.best_types(artifact.label, budget, base, compensation)
            fitted[artifact.label] = types
    return fitted
