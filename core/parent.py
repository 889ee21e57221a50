"""How a function that runs in a `Child` gets data from the process that started it."""

from collections.abc import Callable
from typing import Any

QUESTION = "question"

# A child's main loop sets this.
exchange: Callable[..., Any] | None = None


def ask_parent(*question: object) -> Any:
    """What the `Child`'s `answer` returns for these arguments. Only one thread may ask at a time."""
    assert exchange
    return exchange(*question)
