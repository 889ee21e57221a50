"""What the gate is given: a source, the files that are held to it, and the resources to do that with.

A check is not handed all of this. Its `CHECK` picks the parts that its function names as parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from ..convert.quantize.write import Kernels
from ..convert.script.staging import lossless_type
from ..core.child import ChildFailed
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.gguf_set import GgufSet
from ..formats.header import Header, Metadata
from ..formats.header_reader import read_header
from ..formats.mapped import MappedModel
from ..formats.output import Output
from ..formats.projector import HEARS, SEES
from ..formats.report import Check
from ..recipes.quant_tables import QUALITY_TOKENS
from ..recipes.schema import Recipe
from ..runtime.install import Runtime
from ..text.chat.roles import Roles
from ..text.trust import Trust
from .vocab.pair import VocabSource
from .vocab.probes import ProbeOptions

T = TypeVar("T")

# The headers of each file or split set, by its names.
HeadersByFile = Mapping[tuple[str, ...], Sequence[Header]]


@dataclass(frozen=True)
class Source:
    """The model as its maker saved it, with what the recipe puts in place of parts of it."""

    files: SourceFiles
    tokenizer: Tokenizer
    roles: Roles
    recipe: Recipe
    probes: ProbeOptions
    # Its tensors under GGUF's names, if they can be mapped.
    model: MappedModel | None = None
    # The model that it was trained from, if that is known.
    base: SourceFiles | None = None
    # Otherwise, one that its card names. No more than a sample of that is ever read.
    named_base: SourceFiles | None = None
    trust: Trust = field(default_factory=lambda: Trust(False, {}))
    # The GGUF file that its tensors come from, if any. Without a checkpoint, that is the reference too.
    gguf: GgufSet | None = None
    has_checkpoint: bool = True

    @property
    def is_rounded(self) -> bool:
        """Whether its tensors come from a file that cannot hold the checkpoint's weights as they are."""
        return bool(self.gguf and self.gguf.precision not in ("F32", lossless_type(self.files)))

    @property
    def vocab_source(self) -> VocabSource:
        return VocabSource(self.tokenizer, self.recipe.tokenizer, self.roles.tokens, self.probes)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], add_special=True)[0]


@dataclass(frozen=True)
class Built:
    """The files under test, or as much of them as exists so far."""

    # The header's keys. The vocabulary is loaded from `path`, or else from a file of these keys alone.
    metadata: Metadata = field(default_factory=dict)
    path: Path | None = None
    # Whether `metadata` is what a build meant to write, and not what was read from a file.
    planned: bool = False
    # An audit has no more than the headers.
    headers: HeadersByFile = field(default_factory=dict)
    outputs: Sequence[Output] = ()
    projector: Path | None = None
    lora: Path | None = None
    draft: Path | None = None
    # The text of a Modelfile that came with the file. A build writes its own.
    modelfile: str | None = None

    @property
    def takes_sound(self) -> bool:
        """And no images. A projector for both is judged on those."""
        header = self.projector and read_header(self.projector)
        return bool(header and header.get(HEARS) and not header.get(SEES))

    @property
    def takes_images(self) -> bool:
        return bool(self.projector) and not self.takes_sound


@dataclass(frozen=True)
class Resources:
    """What the checks may use of this machine."""

    scratch: Path
    memory: int
    threads: int
    quality_tokens: int = QUALITY_TOKENS
    kernels: Kernels = "numba"
    # These judge after the runtime in use.
    other_runtimes: Sequence[Runtime] = ()


@dataclass(frozen=True)
class Results:
    """What other checks have found: `earlier` in this build or in a former one, and in `this_run`."""

    earlier: Sequence[Check] = ()
    this_run: Sequence[Check] = ()

    def of_this_run(self, name: str) -> Check | None:
        """The first result of a check that has already run."""
        for check in self.this_run:
            if check.name == name:
                return check
        return None

    def latest(self, name: str) -> Check | None:
        """The same, or else its last result in an earlier stage of the build."""
        for check in (*self.this_run, *reversed(self.earlier)):
            if check.name == name:
                return check
        return None


@dataclass(frozen=True)
class Subject:
    source: Source
    resources: Resources
    built: Built = Built()
    results: Results = Results()

    def with_model(self, model: MappedModel | None) -> Self:
        return replace(self, source=replace(self.source, model=model))

    def with_built(self, **changes: Any) -> Self:
        return replace(self, built=replace(self.built, **changes))

    def with_outputs(self, outputs: Sequence[Output]) -> Self:
        return self.with_built(outputs=outputs, headers={output.names: output.headers for output in outputs})

    def with_earlier(self, checks: Sequence[Check]) -> Self:
        return replace(self, results=Results(earlier=checks))


class SharedWork(ExitStack):
    """What several checks of one stage need, such as a loaded file. It is closed when the stage ends."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject
        self._made: dict[object, Any] = {}

    def get(self, make: "Callable[[Subject, SharedWork], T]") -> T:
        """The result of `make`, which is called once. If libllama failed, each caller gets that failure."""
        if make not in self._made:
            try:
                self._made[make] = make(self._subject, self)
            except ChildFailed as failure:
                self._made[make] = failure
        made = self._made[make]
        if isinstance(made, ChildFailed):
            raise made
        return cast(T, made)
