"""A command's parameters for click, made from the declarations in `recipes/options.py`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from ..recipes.options import Option

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

FILE = click.Path(dir_okay=False)
FOLDER = click.Path(file_okay=False)


def taking(*decorators: Decorator) -> Callable[[F], F]:
    """For a command's arguments, and for those options that only its own function reads."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def flag(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, help=text)


def click_option(option: Option, command: str) -> click.Option:
    text = option.help_for(command)
    if option.repeats:
        text += " Repeat it for more."
    if option.when_absent:
        text += f"  [default: {option.when_absent}]"
    settings: dict[str, Any] = {"help": text, "multiple": option.repeats}
    if option.choices:
        settings["type"] = click.Choice(option.choices)
    elif option.value:
        settings["metavar"] = option.value
        settings |= _handling_of(option)
    else:
        settings["is_flag"] = True
    return click.Option([option.flag, option.name], **settings)


def _handling_of(option: Option) -> dict[str, Any]:
    """How its value is checked and completed."""
    match option.value:
        case "FILE":
            return {"type": FILE}
        case "FOLDER":
            return {"type": FOLDER}
        case "N" if option.least is None:
            return {"type": int}
        case "N":
            return {"type": click.IntRange(min=option.least)}
        case "Q":
            return {"shell_complete": _complete_quant}
        case "SOURCE":
            return {"shell_complete": complete_source}
        case "NAME:REASON":
            return {"callback": _parse_waivers}
    return {}


def complete_source(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    from ..recipes.catalogue import recipe_paths

    names = [CompletionItem(name) for name in recipe_paths() if name.startswith(start.lower())]
    return names or [CompletionItem(start, type="file")]


def _complete_quant(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    from ..formats.quants import FILE_TYPES

    return [name for name in FILE_TYPES if name.startswith(start.upper())]


def _parse_waivers(context: click.Context, _: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    waivers = {}
    for value in values:
        name, _colon, reason = value.partition(":")
        if not reason.strip():
            raise click.BadParameter(
                'a waiver needs a reason, as in --waive "round_trip:the source is lossy too".'
            )
        waivers[name.strip()] = reason.strip()
    return waivers


SOURCE = click.argument("source", shell_complete=complete_source)
NAMES = click.argument("names", metavar="[RECIPE]...", nargs=-1, shell_complete=complete_source)
