"""`make docs`: write the manual's tables of options and of recipe keys, from their declarations."""

import ast
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic import ByteSize

from ggufpress.cli.main import main
from ggufpress.recipes.options import BUILDING, OPTIONS
from ggufpress.recipes.schema import Recipe
from ggufpress.recipes.table import Table

REFERENCE = Path(__file__).parent / "reference"
GENERATED = re.compile(r"(?<=<!-- make docs: begin -->\n).*(?=<!-- make docs: end -->)", re.DOTALL)
PLAIN_TYPES = {
    str: "text",
    bool: "true or false",
    int: "whole number",
    float: "number",
    Path: "path",
    ByteSize: "size",
}


def table(titles: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [titles, ["---"] * len(titles), *rows])


def options_table() -> str:
    rows = []
    for option in OPTIONS:
        value = ", ".join(f"`{choice}`" for choice in option.choices) or option.value or "switch"
        if option.repeats:
            value += ", repeatable"
        meaning = option.help_for("")
        if not isinstance(option.help, str):
            meaning += "".join(f" For `{name}`: {text}" for name, text in option.help.items() if name)
        if option.key:
            meaning += f" In a recipe this is `{option.key}`."
        default = option.when_absent or ("none" if option.value or option.choices else "off")
        rows.append([f"`{option.flag}`", value, default, commands_in_words(option.commands), meaning])
    rows += own_options()
    return table(["Option", "Value", "Default", "Commands", "Meaning"], rows)


def own_options() -> Iterator[list[str]]:
    """Those that a command declares by itself, since only its own function reads them."""
    for name, command in main.commands.items():
        shared = {option.flag for option in OPTIONS if name in option.commands}
        for each in command.params:
            if isinstance(each, click.Option) and each.opts[0] not in (*shared, "--json"):
                meaning, _, default = (each.help or "").removesuffix("]").partition("  [default: ")
                if each.required:
                    default = "required"
                elif not default:
                    default = "off" if each.is_flag else "none"
                yield [f"`{each.opts[0]}`", each.metavar or "switch", default, name, meaning]


def commands_in_words(commands: Any) -> str:
    others = [name for name in commands if name not in BUILDING]
    if set(BUILDING) <= set(commands):
        return ", ".join(["building", *others])
    return ", ".join(commands)


def recipe_tables(model: type[Table] = Recipe, heading: str = "Keys at the top") -> str:
    meanings, rows, inner_tables = docstrings_of(model), [], ""
    for name, field in model.model_fields.items():
        inner = [each for each in (field.annotation, *get_args(field.annotation)) if is_table(each)]
        if inner:
            by_container = {tuple: f"[[{name}]]", dict: f"[{name}.NAME]"}
            inner_heading = by_container.get(get_origin(field.annotation), f"[{name}]")
            inner_tables += recipe_tables(inner[0], f"`{inner_heading}`")
            continue
        default = "none"
        if field.is_required():
            default = "required"
        elif field.default not in (None, "", (), {}):
            default = f"`{json.dumps(field.default)}`"
        rows.append([f"`{name}`", type_in_words(field.annotation), default, meanings[name]])
    return f"\n### {heading}\n\n{table(['Key', 'Type', 'Default', 'Meaning'], rows)}{inner_tables}"


def is_table(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Table)


def docstrings_of(model: type[Table]) -> dict[str, str]:
    [declared] = ast.parse(inspect.getsource(model)).body
    assert isinstance(declared, ast.ClassDef)
    found = {}
    for key, after in pairwise(declared.body):
        if isinstance(key, ast.AnnAssign) and isinstance(after, ast.Expr):
            found[ast.unparse(key.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def type_in_words(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_in_words(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(type_in_words(each) for each in arguments if each is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(each)}`" for each in arguments)
    if origin is tuple:
        return f"{'list' if arguments[-1] is ... else 'pair'} of {type_in_words(arguments[0])}"
    if origin in (dict, Mapping):
        return f"table of {type_in_words(arguments[1])}"
    return PLAIN_TYPES[annotation]


def current_pages() -> dict[Path, str]:
    pages = {}
    for name, generated in (("commands.md", options_table()), ("recipes.md", recipe_tables())):
        path = REFERENCE / name
        before, after = GENERATED.split(path.read_text(encoding="utf-8"))
        pages[path] = before + generated + after
    return pages


if __name__ == "__main__":
    for path, text in current_pages().items():
        path.write_text(text, encoding="utf-8")
