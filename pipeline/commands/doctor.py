"""`doctor`: what is installed, which checks can run, and the command for each that cannot."""

import shutil
from collections.abc import Sequence
from importlib.metadata import version

from huggingface_hub import get_token

from ...core.errors import GgufpressError
from ...formats.outcomes import Diagnosis, Part
from ...formats.report import Dependency
from ...runtime.choice import choose_runtimes, using
from ...runtime.server import find_server
from ...validate.gate import CHECKS, is_installed

FROM_EXTRA = "pip install 'ggufpress[reference]'"
COMMANDS: dict[Dependency, str] = {
    "torch": FROM_EXTRA,
    "peft": FROM_EXTRA,
    "sentence_transformers": FROM_EXTRA,
    "llama-server": "conda install -c conda-forge llama.cpp",
    "ollama": "conda install -c conda-forge ollama",
}


def doctor(runtime: Sequence[str] = ()) -> Diagnosis:
    try:
        chosen = choose_runtimes(runtime, ())[0]
    except GgufpressError as error:
        fault = Part(name="llama.cpp", remedy=f"{error.cause} {error.advice}".strip(), checks=tuple(CHECKS))
        return Diagnosis(parts=(fault,), can_run=())
    with using(chosen):
        optional = [_optional_part(dependency) for dependency in COMMANDS]
    token = (
        Part(name="Hub token", found="yes") if get_token() else Part(name="Hub token", remedy="hf auth login")
    )
    parts = (
        *(Part(name=package, found=version(package)) for package in ("ggufpress", "transformers")),
        Part(name="llama.cpp", found=chosen.name),
        *optional,
        token,
    )
    blocked = {check for part in parts if part.remedy for check in part.checks}
    return Diagnosis(parts=parts, can_run=tuple(name for name in CHECKS if name not in blocked))


def _optional_part(dependency: Dependency) -> Part:
    checks = tuple(name for name, check in CHECKS.items() if dependency in (*check.needs, *check.also_needs))
    if not is_installed(dependency):
        return Part(name=dependency, remedy=COMMANDS[dependency], checks=checks)
    program = {"llama-server": find_server(), "ollama": shutil.which("ollama")}.get(dependency)
    return Part(name=dependency, found=program or version(dependency), checks=checks)
