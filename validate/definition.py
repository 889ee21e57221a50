"""How a file in `checks/` declares its check."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ..formats.report import Check, Dependency
from .subject import SharedWork, Subject

# In the order in which they run. The first two need no tensor, and `header` needs no tensor's data.
Stage = Literal[
    "vocabulary",
    "chat",
    "vision",
    "mapping",
    "header",
    "weights",
    "generation",
    "adapter",
    "projector",
    "draft",
]


@dataclass(frozen=True, kw_only=True)
class CheckDefinition:
    name: str
    stage: Stage
    # Its place within the stage.
    order: int
    # Raise it when a verdict could change. Published files then pass the gate again.
    revision: int
    # Calls the check with what it needs. That gives one result, or one for each file, or none if
    # the model has nothing of the kind to judge.
    run: Callable[[Subject, SharedWork], Iterable[Check]]
    applies: Callable[[Subject], object] = lambda subject: True
    # It compares with the maker's own files, which a GGUF source may be without.
    needs_checkpoint: bool = False
    # The optional packages and programs without which it is not run.
    needs: tuple[Dependency, ...] = ()
    # Those that it needs only for some models, or in another form, and looks for by itself.
    also_needs: tuple[Dependency, ...] = ()
    # Whether the result can differ between builds of llama.cpp, so that each one is asked.
    in_each_runtime: bool = True
    # `publish` refuses a release for which this did not run.
    needed_to_publish: bool = False
    # If it proves a part of the model, the option that leaves that part out. A build needs one of the two.
    leave_out: str = ""
    # A report lists this as not run even where the gate never reached it.
    always_listed: bool = False
