"""A vision projector loads beside its text model.

`projector_outputs` proves the projector's numbers beside a text model that has no weights. This check starts
llama-server on the two finished files, as a user would.
"""

from collections.abc import Iterator

from ...formats.output import Output
from ...formats.report import Check, Status
from ...runtime.install import server_version
from ...runtime.server import PROGRAM, ServerFailed, find_server, running_server
from ..definition import CheckDefinition
from ..subject import Built

NAME = "projector_loads"


def projector_loads(built: Built) -> Iterator[Check]:
    projector = built.projector
    model = built.outputs[-1]
    program = find_server()
    assert projector and program
    server = f"{PROGRAM} {server_version(program)}"
    status: Status
    failure = _failure(program, model, "--mmproj", str(projector.absolute()))
    if not failure:
        status, summary = "passed", f"{server} loaded it beside the {model.quant} file."
    elif _failure(program, model):
        status, summary = "not_run", f"{server} does not run the text model, even alone: {failure}"
    else:
        status, summary = "failed", f"{server} did not load it beside the {model.quant} file: {failure}"
    yield Check(name=NAME, status=status, summary=summary, files=(projector.name,))


def _failure(program: str, model: Output, *options: str) -> str | None:
    try:
        with running_server(program, model.paths[0], "--ctx-size", "512", *options):
            return None
    except ServerFailed as failure:
        return failure.cause


CHECK = CheckDefinition(
    name=NAME,
    stage="projector",
    order=1,
    revision=1,
    run=lambda subject, _: projector_loads(subject.built),
    applies=lambda subject: subject.built.projector,
    needs=("llama-server",),
    needed_to_publish=True,
)
