"""A vision projector is loaded beside its text model. What it computes is not judged."""

from pathlib import Path

from ..formats.output import Output
from ..formats.report import Check
from ..runtime.server import PROGRAM, ServerFailed, find_server, running_server, server_version

NAME = "projector_loads"
UNJUDGED = "Its weights and its results on images were not compared with the source's."


def check_projector(projector: Path, model: Output) -> Check:
    # The pinned library is built without llama.cpp's multimodal part, so the server does the loading.
    check = Check(name=NAME, status="not_run", summary="", files=(projector.name,))
    if not (program := find_server()):
        return check.model_copy(update={"summary": f"{PROGRAM} is not on PATH.", "needs": PROGRAM})
    server = f"{PROGRAM} {server_version(program)}"
    if not (failure := _failure(program, model, "--mmproj", str(projector.absolute()))):
        status, summary = "passed", f"{server} loaded it beside the {model.quant} file. {UNJUDGED}"
    elif _failure(program, model):
        status, summary = "not_run", f"{server} does not run the text model, even alone: {failure}"
    else:
        status, summary = "failed", f"{server} did not load it beside the {model.quant} file: {failure}"
    return check.model_copy(update={"status": status, "summary": summary})


def _failure(program: str, model: Output, *options: str) -> str | None:
    try:
        with running_server(program, model.paths[0], "--ctx-size", "512", *options):
            return None
    except ServerFailed as failure:
        return failure.cause
