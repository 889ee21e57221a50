"""For the Makefile: `python -m ggufpress.cli.set_up` gets the pinned llama.cpp."""

import sys

import click

from ..pipeline.commands.set_up import set_up
from .command import Result, run_action


@click.command()
@click.option("--fetch", "may_fetch", is_flag=True, help="Take the prebuilt release, if it is in reach.")
@click.argument("recipe", required=False)
def main(may_fetch: bool, recipe: str | None) -> None:
    def action() -> Result:
        set_up(recipe, may_fetch=may_fetch)
        return Result({}, lambda: None)

    sys.exit(run_action(action, as_json=False))


if __name__ == "__main__":
    main()
