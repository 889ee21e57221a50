"""What `compare` returns, and how the terminal and the page both show it."""

from collections.abc import Mapping
from typing import Literal

from ..core.sizes import human_size
from .findings import Quality, quality_columns
from .outcomes import Advice
from .report import Record

Standing = Literal["ranked", "another model", "another vocabulary", "failed"]
Verdict = Literal["better", "worse", "no clear difference", "closer, but larger", "smaller, but further"]
SHOWN_MEASURES = ("kl", "kl_standard_error", "top1", "cosine", "score_difference")


class Pairing(Record):
    """A file's distance from the baseline, less that of the best `other` file of about its size."""

    other: str
    difference: float
    standard_error: float
    verdict: Verdict


class ComparedFile(Record):
    """Only a ranked file has figures; for any other, `reason` says why. Speeds are tokens a second.

    `same_calls` counts the baseline's tool calls that the file makes too, with the same arguments.
    """

    path: str
    size: int
    standing: Standing = "ranked"
    reason: str = ""
    measures: Mapping[str, float] = {}
    by_text: Mapping[str, Mapping[str, float]] = {}
    pairing: Pairing | None = None
    same_calls: int | None = None
    prompt_speed: float | None = None
    generation_speed: float | None = None
    audit: Advice = "unknown"
    audit_reason: str = ""


class Comparison(Record):
    """The ranked `files` come first, from the largest. `calls` counts the baseline's tool calls."""

    source: str
    baseline: str
    runtime: str
    threads: int
    scored_tokens: int
    calls: int | None = None
    files: tuple[ComparedFile, ...]
    notes: tuple[str, ...] = ()

    @property
    def ranked(self) -> dict[str, ComparedFile]:
        """By the numbers that stand for them in the table and the plot."""
        files = (file for file in self.files if file.standing == "ranked")
        return {f"#{number}": file for number, file in enumerate(files, 1)}

    @property
    def unranked(self) -> list[ComparedFile]:
        return [file for file in self.files if file.standing != "ranked"]

    @property
    def qualities(self) -> list[Quality]:
        return [
            Quality(number, file.size, self.baseline, _shown(file.measures), self.scored_tokens, file.by_text)
            for number, file in self.ranked.items()
        ]

    @property
    def method(self) -> str:
        return (
            f"Each file was compared with {self.baseline} on the same {self.scored_tokens:,} tokens, in "
            f"{self.runtime}. Speeds are tokens a second on {self.threads} of this machine's threads."
        )

    def columns(self) -> dict[str, dict[str, str]]:
        """For each title, each ranked file's cell by its number."""
        numbers = {file.path: number for number, file in self.ranked.items()}
        columns = {"Size": {number: human_size(file.size) for number, file in self.ranked.items()}}
        columns |= quality_columns(self.qualities)
        for number, file in self.ranked.items():
            pair = file.pairing
            cells = {
                "Against the best of its size": f"{pair.verdict}: {pair.difference:+.2g} ± "
                f"{pair.standard_error:.1g} from {numbers[pair.other]}"
                if pair
                else "no other of its size",
                "Same tool calls": self.calls and f"{file.same_calls} of {self.calls}",
                "Prompt speed": file.prompt_speed and f"{file.prompt_speed:,.0f}",
                "Generation speed": file.generation_speed and f"{file.generation_speed:,.1f}",
                "Audit": file.audit,
            }
            for title, cell in cells.items():
                if cell:
                    columns.setdefault(title, {})[number] = str(cell)
        return columns

    def columns_by_text(self) -> dict[str, dict[str, str]]:
        """For each text, if there are several, each ranked file's main figure with any error."""
        columns: dict[str, dict[str, str]] = {}
        for number, file in self.ranked.items():
            for text, measures in file.by_text.items():
                cells = quality_columns([Quality(number, file.size, self.baseline, _shown(measures))])
                columns.setdefault(text, {})[number] = " ± ".join(c[number] for c in [*cells.values()][:2])
        return columns if len(columns) > 1 else {}


def _shown(measures: Mapping[str, float]) -> dict[str, float]:
    return {name: measures[name] for name in SHOWN_MEASURES if name in measures}
