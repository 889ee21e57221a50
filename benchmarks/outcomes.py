"""Build each folder of odd or damaged checkpoints, and compare what happens with a table of right outcomes.

    python benchmarks/outcomes.py CHECKPOINTS OUTCOMES.toml [NAME...]

The table lists folders under `builds`, `needs_torch` and `overflows_f16`, and maps those under `[refused]` to
a pattern that the message must match.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

COMMAND = "from ggufpress.cli.main import main; main()"
HIDE_TORCH = "import sys; sys.modules['torch'] = None; "
SIGNS_OF_TROUBLE = ("Traceback", "REPO CODE RAN")


@dataclass(frozen=True)
class Case:
    """A case without a `refusal` must pass the whole gate."""

    name: str
    quant: str = "Q8_0"
    refusal: str | None = None
    with_torch: bool = True


def read_cases(path: Path) -> Iterator[Case]:
    table = tomllib.loads(path.read_text(encoding="utf-8"))
    yield from (Case(name) for name in (*table["builds"], *table["needs_torch"]))
    yield from (Case(name, refusal="reference", with_torch=False) for name in table["needs_torch"])
    for name in table["overflows_f16"]:
        yield from (Case(name, "BF16"), Case(name, "F16", r"layers\.\d+\."))
    yield from (Case(name, refusal=pattern) for name, pattern in table["refused"].items())


def fault_of(case: Case, checkpoints: Path) -> str | None:
    with tempfile.TemporaryDirectory() as out:
        program = COMMAND if case.with_torch else HIDE_TORCH + COMMAND
        arguments = [
            "build",
            str(checkpoints / case.name),
            "--quant",
            case.quant,
            "--out",
            out,
            "--threads",
            "1",
        ]
        result = subprocess.run(
            [sys.executable, "-P", "-c", program, *arguments], capture_output=True, text=True
        )
        written = any(Path(out).glob("*.gguf"))
    # The folder's own name must not be what matches.
    error = result.stderr.partition("Error:")[2].replace(case.name, "")
    if case.refusal:
        right = result.returncode == 3 and not written and re.search(case.refusal, error, re.IGNORECASE)
    else:
        right = result.returncode == 0 and written and re.search(r"passed +source_outputs", result.stdout)
    if right and not any(sign in result.stdout + result.stderr for sign in SIGNS_OF_TROUBLE):
        return None
    return f"exit {result.returncode}\n{result.stderr[-1500:]}"


def main(checkpoints: str, outcomes: str, *names: str) -> int:
    cases = [case for case in read_cases(Path(outcomes)) if case.name in names or not names]
    wrong = 0
    with ThreadPoolExecutor(2) as pool:
        for case, fault in zip(cases, pool.map(lambda c: fault_of(c, Path(checkpoints)), cases), strict=True):
            wrong += fault is not None
            print(f"{'WRONG' if fault else 'right'}  {case.name} ({case.quant}) {fault or ''}", flush=True)
    print(f"{len(cases) - wrong} passed, {wrong} failed")
    return int(wrong > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
