"""The gate's checks in their order: the vocabulary, the mapping, then each file."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import UsageError, did_you_mean
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..formats.header import Header, Metadata, encode_header
from ..formats.mapped import MappedModel
from ..formats.output import Output
from ..formats.report import Check, apply_waivers
from ..recipes.schema import Recipe
from ..text.chat.roles import Roles
from .chat import checks as chat
from .mapping import checks as mapping
from .projector import NAME as PROJECTOR_LOADS
from .quants import checks as quants
from .same_vocabulary import NAME as SAME_VOCABULARY
from .vocab import checks as vocab
from .vocab.probes import ProbeOptions

PROOF = "source_outputs"
WEIGHT_CHECKS = (*mapping.CHECK_NAMES, *quants.CHECK_NAMES)
CHECK_NAMES = (*vocab.CHECK_NAMES, *chat.CHECK_NAMES, SAME_VOCABULARY, *WEIGHT_CHECKS, PROJECTOR_LOADS)


@dataclass(frozen=True)
class Gate:
    """A source to judge files against. Every result has the recipe's waivers applied."""

    files: SourceFiles
    tokenizer: Tokenizer
    roles: Roles
    recipe: Recipe
    probes: ProbeOptions
    scratch: Path
    memory: int

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.tokenizer.notes, *self.roles.notes)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], add_special=True)[0]

    def waived(self, checks: Iterable[Check]) -> tuple[Check, ...]:
        return apply_waivers(checks, self.recipe.waivers)

    def judge_vocabulary(self, path: Path) -> tuple[Check, ...]:
        """Needs no tensor, so it can refuse a source before its weights are downloaded."""
        table = self.recipe.tokenizer
        ids = vocab.vocab_checks(path, self.tokenizer, table, roles=self.roles.tokens, options=self.probes)
        chats = chat.chat_checks(
            path, self.tokenizer, table, self.roles, options=self.probes, scratch=self.scratch
        )
        return self.waived([*ids, *chats])

    def judge_header(self, metadata: Metadata) -> tuple[Check, ...]:
        """`judge_vocabulary` on a file that holds these keys alone."""
        path = self.scratch / "vocabulary.gguf"
        path.write_bytes(
            encode_header(Header({k: v for k, v in metadata.items() if not k.startswith("split.")}))
        )
        try:
            return self.judge_vocabulary(path)
        finally:
            path.unlink()

    def judge_mapping(self, model: MappedModel, keys: Metadata) -> tuple[Check, ...]:
        checks = mapping.mapping_checks(
            model,
            self.files,
            (),
            vocab=keys,
            encode=self.encode,
            scratch=self.scratch,
            threads=self.probes.threads,
            memory=self.memory,
        )
        return self.waived(check for check in checks if check.name == PROOF)

    def judge_outputs(
        self,
        model: MappedModel | None,
        keys: Metadata,
        outputs: Sequence[Output],
        known: Sequence[Check] = (),
    ) -> tuple[Check, ...]:
        """`known` are checks of quants judged earlier, which these are compared with."""
        checks = [self.judge_layout(model, output) for output in outputs] if model else []
        checks += quants.quant_checks(
            model,
            outputs,
            vocab=keys,
            encode=self.encode,
            quality=self.recipe.quality,
            scratch=self.scratch,
            threads=self.probes.threads,
            memory=self.memory,
            known=[check for check in known if check.name == "quality"],
        )
        return self.waived(checks)

    def judge_layout(self, model: MappedModel, output: Output) -> Check:
        check = mapping.compare_layout(model, output.headers(), output.names)
        return check.model_copy(update={"files": output.names})

    def judge_stopping(self, outputs: Sequence[Output], checks: Sequence[Check]) -> tuple[Check, ...]:
        """One greedy chat, in the largest sound file that fits in memory."""
        broken = {name for check in checks if check.status == "failed" for name in check.files}
        sound = sorted((o for o in outputs if broken.isdisjoint(o.names)), key=lambda output: output.size)
        fitting = [output for output in sound if output.size <= self.memory]
        if not fitting:
            reason = "No sound file fits in the memory allowed."
            return self.waived(not_run(["chat_stops"], reason) if self.tokenizer.templates else ())
        check = chat.check_chat_stops(
            fitting[-1],
            self.tokenizer,
            self.roles,
            trained=quants.is_trained(checks),
            threads=self.probes.threads,
        )
        return self.waived([check.model_copy(update={"files": ()})] if check else [])


def not_run(names: Iterable[str], reason: str) -> list[Check]:
    return [Check(name=name, status="not_run", summary=reason) for name in names]


def is_installed(part: str) -> bool:
    """Whether the thing that a check `needs` is here."""
    return bool(find_spec(part) if part == "torch" else shutil.which(part))


def check_waivers(waivers: Mapping[str, str]) -> None:
    for name in waivers:
        if name not in CHECK_NAMES:
            raise UsageError(
                f"There is no check named {name} to waive.",
                f"{did_you_mean(name, CHECK_NAMES)}The checks are {', '.join(CHECK_NAMES)}.",
            )
