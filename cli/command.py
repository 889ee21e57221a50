"""What all commands share: `--json`, progress on stderr, and one handler for errors."""

import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from ..core.errors import GgufpressError, system_errors_explained
from ..core.system import require_posix
from ..core.visible import visible
from ..recipes.options import options_of
from .options import click_option

INTERRUPTED = 130


@dataclass(frozen=True)
class Result:
    """`document` is a record or plain JSON data. `show` prints the same for people."""

    document: Any
    show: Callable[[], None]
    exit_code: int = 0


def command(name: str, *examples: str) -> Callable[[Callable[..., Result]], click.Command]:
    """The command takes each option that `Options` declares for its name.

    The function gets only those that were given, under their names in the API.
    """

    def decorate(function: Callable[..., Result]) -> click.Command:
        @wraps(function)
        def run(as_json: bool, **values: Any) -> None:
            given = {
                key: value
                for key, value in values.items()
                if value not in (None, (), {}) and value is not False
            }
            sys.exit(run_action(lambda: function(**given), as_json))

        lines = "".join(f"\n  ggufpress {name} {example}".rstrip() for example in examples)
        made = click.command(name, epilog=f"\b\nExample{'s' * (len(examples) > 1)}:{lines}")(run)
        made.params += [click_option(option, name) for option in options_of(name)]
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document."))
        return made

    return decorate


def run_action(action: Callable[[], Result], as_json: bool) -> int:
    from .progress import progress_shown

    # transformers would warn that torch is absent, which is how ggufpress is meant to run.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The stages have thread pools of their own, and numpy's would only spin beside them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # CI cancels a job with SIGTERM. Ending as for Ctrl-C clears the scratch files.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        require_posix()
        with progress_shown(), system_errors_explained():
            result = action()
    except GgufpressError as error:
        _show_error(error, as_json)
        return error.exit_code
    except KeyboardInterrupt:
        click.echo("Interrupted. Each build and release is whole: the old one, or the new.", err=True)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if as_json:
        _print_json(result.document)
    else:
        result.show()
    return result.exit_code


def _show_error(error: GgufpressError, as_json: bool) -> None:
    report = getattr(error, "report", None)
    if report:
        from .report_view import show_report

        show_report(report, stderr=True)
    text = visible(str(error), keep="\n")
    click.echo(f"{click.style('Error:', fg='red', bold=True)} {text}", err=True)
    if as_json:
        _print_json(
            report or {"error": {"cause": error.cause, "advice": error.advice, "exit_code": error.exit_code}}
        )


def _print_json(document: Any) -> None:
    data = document.model_dump(mode="json") if hasattr(document, "model_dump") else document
    click.echo(json.dumps(data, indent=1 if sys.stdout.isatty() else None))
