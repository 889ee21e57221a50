"""Jinja as transformers sets it up, under limits on time, memory and output. Runs in a child process.

transformers' own renderer takes a second to import, reads the clock and has no limits, so the environment is
built here. A test holds the two to the same output.
"""

import json
import resource
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_CPU_SECONDS = 2
# Compiling gets one more second for each of these. Real templates reach 150,000 characters.
COMPILED_CHARACTERS_A_SECOND = 25_000
MAX_MEMORY_BYTES = 1 << 30
MAX_TEMPLATE_CHARACTERS = 1 << 20
# Output may be this long, plus `MAX_GROWTH` times the length of the chat as JSON.
MAX_OUTPUT_CHARACTERS = 1 << 18
MAX_GROWTH = 16

# Templates that print the date get this one, so that the same inputs give the same report.
TODAY = datetime(2025, 1, 15, 12)

DICT_ATTRIBUTES = frozenset(dir(dict))


class LimitExceeded(BaseException):
    """The template passed a limit. Jinja swallows ordinary exceptions in places, so this is not one."""


class Refusal(TemplateError):
    """The template called `raise_exception`."""


class _OutOfTime(LimitExceeded):
    pass


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Python would find special methods among a namespace's attributes, so none may start with `_`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most of a template's time goes into `message.role` and `loop.last`, which need no scrutiny.
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        if attribute.startswith("__"):
            raise LimitExceeded(f"it reaches for Python's {attribute}")
        return super().unsafe_undefined(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _out_of_time(*_: object) -> NoReturn:
    raise _OutOfTime(f"it ran for more than {MAX_CPU_SECONDS} s")


@cache
def environment() -> _Sandbox:
    signal.signal(signal.SIGPROF, _out_of_time)
    with suppress(ValueError):  # macOS has no such limit, so the parent watches too.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: TODAY.strftime(layout),
        "namespace": _Namespace,
    }
    return sandbox


@contextmanager
def _limits() -> Iterator[None]:
    environment()
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    except MemoryError:
        raise LimitExceeded(f"it needs more than {MAX_MEMORY_BYTES >> 20} MiB of memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def time_to_compile(template: str) -> Iterator[None]:
    """Inside `_limits`, whose time starts anew afterwards."""
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise LimitExceeded(f"it has more than {MAX_TEMPLATE_CHARACTERS:,} characters")
    seconds = MAX_CPU_SECONDS + len(template) // COMPILED_CHARACTERS_A_SECOND
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except _OutOfTime:
        raise LimitExceeded(f"it took more than {seconds} s to compile") from None
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)


@cache
def _compiled(template: str) -> Template:
    with time_to_compile(template):
        return environment().from_string(template)


def attempt(work: Callable[..., Any], *args: Any) -> Any:
    """The result, or why there is none and whether a limit was passed."""
    try:
        with _limits():
            return work(*args)
    except LimitExceeded as error:
        return {"reason": str(error), "exceeded_limit": True}
    except TemplateSyntaxError as error:
        return {"reason": f"line {error.lineno}: {error.message}"[:300]}
    except Exception as error:
        return {"reason": (str(error) or type(error).__name__)[:300]}


def _inputs(template: str) -> list[str]:
    _compiled(template)
    with time_to_compile(template):
        return sorted(meta.find_undeclared_variables(environment().parse(template)))


def _render(template: str, variables: Mapping[str, Any]) -> str:
    text = _compiled(template).render(variables)
    excess = len(text) - MAX_OUTPUT_CHARACTERS
    if excess > 0 and excess > MAX_GROWTH * len(json.dumps(variables)):
        raise LimitExceeded(f"it wrote {len(text):,} characters, far more than the chat holds")
    return text


def parse(template: str) -> Any:
    """The names that the template reads from outside, or a fault."""
    return attempt(_inputs, template)


def render(jobs: Sequence[tuple[str, Mapping[str, Any]]], stop_at_limit: bool) -> list[Any]:
    """The text or the fault of each template with its variables."""
    results = []
    for job in jobs:
        results.append(result := attempt(_render, *job))
        if stop_at_limit and isinstance(result, dict) and result.get("exceeded_limit"):
            break
    return results
