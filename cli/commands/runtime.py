"""`runtime`."""

import click

from ...core.errors import UsageError
from ..command import Result, command
from ..options import taking


@command("runtime", "", "add latest", "add b9222")
@taking(
    click.argument("action", type=click.Choice(["add"]), required=False, metavar="[add"),
    click.argument("tag", required=False, metavar="TAG]"),
)
def runtime(action: str | None = None, tag: str | None = None) -> Result:
    """List the builds of llama.cpp that are here, or fetch one of its releases."""
    from ...runtime.discovery import installed_runtimes
    from ...runtime.releases import add_runtime
    from ..tables import show_table

    if action and not tag:
        raise UsageError("`runtime add` needs a tag.", "Name one such as b9222, or `latest`.")
    runtimes = dict([add_runtime(tag)]) if tag else installed_runtimes()
    found = [
        {"runtime": place, "name": each.name, "server": bool(each.server), "converter": bool(each.tree)}
        for place, each in runtimes.items()
    ]
    rows = [
        [("yes" if cell else "no") if isinstance(cell, bool) else cell for cell in r.values()] for r in found
    ]
    return Result(
        {"runtimes": found}, lambda: show_table(["--runtime", "Build", "Server", "Converter"], rows)
    )
