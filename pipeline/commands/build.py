"""`build` and `convert`: bring a build folder up to date."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import system_errors_explained
from ...formats.manifest import Manifest
from ...formats.report import Report
from ...recipes.options import PathLike, parse_options
from ..request import resolve
from ..stages.commit import Committed
from ..stages.run import run


@system_errors_explained()
def build(source: PathLike, **options: Any) -> Report:
    """Check, download, convert and validate. A failed gate raises `GateError`, with the report."""
    report = update_build(source, options).manifest.report
    assert report
    return report


@system_errors_explained()
def convert(source: PathLike, **options: Any) -> Manifest:
    """`build` without the gate. The files cannot be published until they have passed it."""
    return update_build(source, options, gated=False).manifest


def update_build(source: PathLike, options: Mapping[str, Any], *, gated: bool = True) -> Committed:
    return run(resolve(source, parse_options(options, "build")), gated=gated)
