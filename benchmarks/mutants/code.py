"""Faults in the converter's own code: one number, operator or flag is changed in a function that runs."""

import ast
import copy
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType

from support.parts import ROOT

# What decides the keys and the values of a file.
CONVERTER = (
    "convert/architectures/", "convert/mapping/", "convert/checkpoint/packings/", "convert/checkpoint/grids",
    "convert/checkpoint/scales", "convert/checkpoint/lazy", "convert/checkpoint/merged",
    "convert/checkpoint/adapter",
)  # fmt: skip
OTHER_OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.LShift: ast.RShift,
    ast.RShift: ast.LShift, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.And: ast.Or, ast.Or: ast.And,
}  # fmt: skip


@dataclass(frozen=True)
class CodeFault:
    """`site` counts the nodes of the function, in the order of `ast.walk`."""

    function: FunctionType
    definition: ast.FunctionDef
    site: int
    description: str

    @contextmanager
    def planted(self) -> Iterator[None]:
        """In this process, so that a reference which used the same function would share the fault."""
        definition = copy.deepcopy(self.definition)
        _change(list(ast.walk(definition))[self.site])
        original = self.function.__code__
        compiled = compile(ast.Module([definition], []), original.co_filename, "exec")
        self.function.__code__ = next(
            code
            for code in compiled.co_consts
            if isinstance(code, CodeType) and code.co_name == original.co_name
        )
        try:
            yield
        finally:
            self.function.__code__ = original


def code_faults(convert: Callable[[], object]) -> Iterator[CodeFault]:
    for function in _functions_called(convert):
        code = function.__code__
        path = Path(code.co_filename).resolve()
        for definition in ast.walk(ast.parse(path.read_text())):
            is_it = isinstance(definition, ast.FunctionDef) and definition.name == code.co_name
            if not is_it or not 0 <= definition.lineno - code.co_firstlineno <= len(
                definition.decorator_list
            ):
                continue
            in_body = {id(node) for statement in definition.body for node in ast.walk(statement)}
            for site, node in enumerate(ast.walk(definition)):
                changed = copy.deepcopy(node)
                if id(node) in in_body and _change(changed):
                    place = f"{path.relative_to(ROOT)}:{node.lineno}:{node.col_offset}"
                    yield CodeFault(function, definition, site, f"{place} has {ast.unparse(changed):.60}")


def _functions_called(convert: Callable[[], object]) -> list[FunctionType]:
    """Without closures, whose code is changed as a part of the function around them."""
    called: set[CodeType] = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code))
    try:
        convert()
    finally:
        sys.setprofile(None)
    ours = {code for code in called if any(part in code.co_filename for part in CONVERTER)}
    ours = {code for code in ours if "<" not in code.co_qualname and not code.co_freevars}
    found = [each for each in gc.get_objects() if type(each) is FunctionType and each.__code__ in ours]
    return sorted(found, key=lambda function: (function.__module__, function.__qualname__))


def _change(node: ast.AST) -> bool:
    """In place. False if this is no node to change."""
    match node:
        case ast.Constant(bool(value)):
            node.value = not value
        case ast.Constant(int(value) | float(value)):
            node.value = 0 if value == 1 else value + 1
        case ast.BinOp(op=operator) | ast.BoolOp(op=operator) | ast.AugAssign(op=operator) if (
            type(operator) in OTHER_OPERATORS
        ):
            node.op = OTHER_OPERATORS[type(operator)]()
        case ast.Compare(ops=[operator]) if type(operator) in OTHER_OPERATORS:
            node.ops = [OTHER_OPERATORS[type(operator)]()]
        case ast.IfExp():
            node.body, node.orelse = node.orelse, node.body
        case _:
            return False
    return True
