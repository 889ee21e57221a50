"""The declarations in llama.cpp's C headers, as ctypes. Only what is asked for is turned into a type.

The layout of libllama's structs changes between builds, so they are read from the headers of the build in
use. No library does that here. ctypesgen and libclang need a C compiler or its headers, which a user of a
prebuilt llama.cpp need not have. cffi and pycparser take only C that has been preprocessed, so the regexes
that deal with macros would stay, and a parser would run in each of a build's child processes. A declaration
that is not understood is an error, and never a guess.
"""

import ast
import ctypes
import operator
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ..core.errors import OldRuntimeError
from .choice import current_runtime

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALARS: dict[str, Any] = {
    "void": None,
    **{name: getattr(ctypes, f"c_{name}") for name in ("bool", "char", "int", "size_t", "float", "double")},
    **{f"{name}_t": getattr(ctypes, f"c_{name}") for name in INTEGERS},
}
OPERATORS = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.LShift: operator.lshift, ast.BitOr: operator.or_,
}  # fmt: skip
# What ggufpress needs a name for, by a part of it.
PURPOSES = {
    "quantize|imatrix|tensor_override": "choose the types of a quant",
    "GGML_TYPE": "read or write that type",
    "embd|embedding|pooling|POOLING|cls": "compute embeddings or scores",
    "cb_eval|ggml_tensor|sched": "compute an importance matrix",
    "vocab|tokeniz": "judge a vocabulary",
    "": "run a model",
}
COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
DEFINES = re.compile(r"^ *# *define +(\w+) +(.+)", re.MULTILINE)
DIRECTIVES = re.compile(r"^ *#.*", re.MULTILINE)
QUALIFIERS = re.compile(r"\b(?:const|GGML_RESTRICT|GGML_NORETURN|GGML_CALL)\b")
ENUMS = re.compile(r"enum \w* ?\{([^}]*)\}")
STRUCTS = re.compile(r"struct (\w+) ?\{([^{}]*)\}")
ALIASES = re.compile(r"typedef ([\w *]+?[ *])(\w+) ?;")
CALLBACKS = re.compile(r"typedef ([\w *]+)\( ?\* ?(\w+) ?\) ?\(([^()]*)\)")
FUNCTIONS = re.compile(r"_API ([\w *]+?[ *])(\w+) ?\(([^()]*)\)")
# A type, its stars, a name that a parameter may lack, and an array's length.
DECLARATOR = re.compile(r"((?:enum |struct )?\w+) ?([* ]*)(\w*) ?(?:\[(.*)\])?")


def _undeclared(name: str) -> OldRuntimeError:
    """The headers lack this name, or declare it in a way that is not understood."""
    purpose = next(purpose for part, purpose in PURPOSES.items() if re.search(part, name))
    return OldRuntimeError(
        f"{current_runtime().name} has no {name}, so it cannot {purpose}.",
        "Choose another build with --runtime; `ggufpress runtime` lists them.",
    )


class _Struct(ctypes.Structure):
    """ctypes would let a field that this build lacks be set, and ignore it."""

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(type(self), name):
            raise _undeclared(f"{type(self).__name__}.{name}")
        super().__setattr__(name, value)


class Declarations:
    def __init__(self, headers: Iterable[Path]) -> None:
        text = "\n".join(header.read_text(encoding="utf-8") for header in headers)
        text = COMMENTS.sub(" ", text).replace("unsigned char", "uint8_t").replace("\\\n", " ")
        self.constants: dict[str, str] = dict(DEFINES.findall(text))
        text = " ".join(QUALIFIERS.sub(" ", DIRECTIVES.sub("", text)).split())
        for body in ENUMS.findall(text):
            self._add_enumerators(body)
        self.functions = {name: (result, given) for result, name, given in FUNCTIONS.findall(text)}
        self._callbacks = {name: (result, given) for result, name, given in CALLBACKS.findall(text)}
        self._aliases: dict[str, str] = {name: meaning for meaning, name in ALIASES.findall(text)}
        self._structs: dict[str, str] = dict(STRUCTS.findall(text))
        self.type = cache(self._type)

    def constant(self, name: str) -> int:
        if name not in self.constants:
            raise _undeclared(name)
        return self._evaluate(self.constants[name])

    def prototype(self, name: str) -> Any:
        """Of a function or a callback. Any pointer may be passed as an address, an array or None."""
        result, given = self.functions.get(name) or self._callbacks[name]
        parameters = [self._declared(text, typed=False)[1] for text in given.split(",") if text.strip()]
        return ctypes.CFUNCTYPE(self._declared(result)[1], *filter(None, parameters))

    def _type(self, name: str) -> Any:
        if name.startswith("enum "):
            return ctypes.c_int
        if name.startswith("struct "):  # One class, however it is named.
            return self.type(name.removeprefix("struct "))
        if name in SCALARS:
            return SCALARS[name]
        if name in self._structs:
            fields = [self._declared(text) for text in self._structs[name].split(";") if text.strip()]
            return type(name, (_Struct,), {"_fields_": fields})
        if name in self._callbacks:
            return self.prototype(name)
        if name in self._aliases and self._aliases[name].split() != ["struct", name]:
            return self._declared(self._aliases[name])[1]
        raise _undeclared(name)

    def _declared(self, text: str, *, typed: bool = True) -> tuple[str, Any]:
        """A name and its type. A `typed` pointer to numbers can be indexed; all others are addresses."""
        parts = DECLARATOR.fullmatch(text.strip())
        if not parts:
            raise _undeclared(text.strip())
        base = parts[1]
        depth = parts[2].count("*")
        name = parts[3]
        length = parts[4]
        kind: Any
        if not depth:
            kind = self.type(base)
        elif base == "char" and depth == 1:
            kind = ctypes.c_char_p
        elif typed and (kind := SCALARS.get(self._aliases.get(base, base).strip())):
            for _ in range(depth):
                kind = ctypes.POINTER(kind)
        else:
            kind = ctypes.c_void_p
        return name, kind * self._evaluate(length) if length else kind

    def _add_enumerators(self, body: str) -> None:
        following = "0"
        for name, _, value in (entry.partition("=") for entry in body.split(",") if entry.strip()):
            self.constants[name.strip()] = value or following
            following = f"{name.strip()} + 1"

    def _evaluate(self, expression: str) -> int:
        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return self.constant(name)
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
                    return int(OPERATORS[type(sign)](value(left), value(right)))
                case ast.Call(ast.Name("sizeof"), [ast.Name(name)]):
                    return ctypes.sizeof(self.type(name))
            raise _undeclared(expression)

        return value(ast.parse(expression.strip(), mode="eval").body)
