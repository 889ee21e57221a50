"""What the checks are given: the files under test, and the source that they are held to."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from ..convert.quantize.write import Kernels
from ..core.child import ChildFailed
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.header import Header, Metadata
from ..formats.mapped import MappedModel
from ..formats.output import Output
from ..formats.report import ChatChange, Check
from ..recipes.quant_tables import QUALITY_TOKENS
from ..recipes.schema import Recipe
from ..runtime.install import Runtime
from ..text.chat.roles import Roles
from ..text.trust import Trust
from .vocab.pair import VocabSource
from .vocab.probes import ProbeOptions

T = TypeVar("T")


class SharedWork(ExitStack):
    """What several checks of one stage need. It is made once, and closed when the stage ends."""

    def __init__(self) -> None:
        super().__init__()
        self.done: dict[object, Any] = {}


@dataclass(frozen=True)
class Subject:
    """The fields up to `trust` describe the source and its judges. A command adds the rest."""

    files: SourceFiles
    tokenizer: Tokenizer
    roles: Roles
    recipe: Recipe
    probes: ProbeOptions
    scratch: Path
    memory: int
    quality_tokens: int = QUALITY_TOKENS
    kernels: Kernels = "numba"
    # These judge after the runtime in use.
    other_runtimes: Sequence[Runtime] = ()
    runtime_notes: tuple[str, ...] = ()
    # Where the recipe's template writes otherwise than the source's own.
    changed_chats: tuple[ChatChange, ...] = ()
    # The model that the source was trained from, if that is known.
    base: SourceFiles | None = None
    # Gives the layout of a part of a `scripted` model, with a folder to work in.
    map_excerpt: Callable[[SourceFiles, Path], MappedModel] | None = None
    trust: Trust = field(default_factory=lambda: Trust(False, {}))

    # The header's keys. The vocabulary is loaded from `path`, or else from a file of these keys alone.
    metadata: Metadata = field(default_factory=dict)
    path: Path | None = None
    # Whether `metadata` is what a build meant to write, and not what was read from a file.
    planned: bool = False
    # Set if the disk does not hold the source's weights: how much of it the proof of the mapping may take.
    proof_disk: int | None = None
    # The source's tensors, if they can be mapped.
    model: MappedModel | None = None
    # The headers of each file or split set, by its names. An audit has no more than these.
    headers: Mapping[tuple[str, ...], Sequence[Header]] = field(default_factory=dict)
    outputs: Sequence[Output] = ()
    projector: Path | None = None
    lora: Path | None = None
    # The text of a Modelfile that came with the file. A build writes its own.
    modelfile: str | None = None
    # The checks of quants that were judged before these, in this run or an earlier one.
    earlier: Sequence[Check] = ()

    # The runner sets these two.
    results: Sequence[Check] = ()
    work: SharedWork = field(default_factory=SharedWork)

    @property
    def threads(self) -> int:
        return self.probes.threads

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.tokenizer.notes, *self.roles.notes, *self.runtime_notes)

    @property
    def vocab_source(self) -> VocabSource:
        return VocabSource(self.tokenizer, self.recipe.tokenizer, self.roles.tokens, self.probes)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], add_special=True)[0]

    def with_outputs(self, outputs: Sequence[Output]) -> Self:
        return replace(self, outputs=outputs, headers={output.names: output.headers for output in outputs})

    def result(self, name: str) -> Check | None:
        """The first result of a check that came earlier in the same run."""
        return next((check for check in self.results if check.name == name), None)

    def latest(self, name: str) -> Check | None:
        """The same, or else its last result in an earlier stage of the build."""
        return self.result(name) or next((c for c in reversed(self.earlier) if c.name == name), None)

    def shared(self, make: "Callable[[Subject], T]") -> T:
        """`make(self)`, once in a stage. If libllama failed on it, each caller gets that failure."""
        if make not in self.work.done:
            try:
                self.work.done[make] = make(self)
            except ChildFailed as failure:
                self.work.done[make] = failure
        made = self.work.done[make]
        if isinstance(made, ChildFailed):
            raise made
        return cast(T, made)
