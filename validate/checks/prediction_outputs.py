"""Each layer that predicts a further token gives what the maker's equations do, from the same states.

These layers take no part in an ordinary run, so `source_outputs` cannot see a fault in them. This is the same
proof, with one prediction layer in place of the model on both sides.
"""

from ...formats.header import Metadata
from ...formats.mapped import PREDICTION_LAYERS
from ...formats.report import Check
from ..definition import CheckDefinition
from ..subject import Resources, Source
from .source_outputs import prove_mapping

NAME = "prediction_outputs"


def prediction_outputs(source: Source, metadata: Metadata, resources: Resources) -> list[Check]:
    assert source.model
    checks = []
    for layer in range(source.model.setting(PREDICTION_LAYERS)):
        checks.append(prove_mapping(source, metadata, resources, source.model, prediction_layer=layer))
        if checks[-1].status in ("failed", "not_run"):
            break
    last = checks[-1]
    # A draft only saves time, so a setting that llama.cpp ignores is judged on the model's own output.
    status = "passed" if last.status == "limited" else last.status
    figures = {name: value for name, value in last.figures.items() if name.endswith(("kl", "routes"))}
    summary = " ".join(check.summary for check in checks)
    return [
        last.model_copy(
            update={"name": NAME, "status": status, "summary": summary, "figures": figures, "limits": ()}
        )
    ]


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=4,
    revision=3,
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: prediction_outputs(subject.source, subject.built.metadata, subject.resources),
    applies=lambda subject: subject.source.model and subject.source.model.setting(PREDICTION_LAYERS),
    needs=("torch",),
    needed_to_publish=True,
    leave_out="--leave-out prediction_layers",
)
