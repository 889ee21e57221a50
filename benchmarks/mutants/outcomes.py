"""Which faults are drawn, and what became of each."""

from dataclasses import dataclass
from random import Random
from typing import Literal

Kind = Literal["keys", "tensors", "mapping", "converter's code", "projectors", "templates", "Modelfiles"]


@dataclass(frozen=True)
class Outcome:
    """`caught_by` is None for a fault without effect, and "" for a miss."""

    kind: Kind
    fault: str
    caught_by: str | None


@dataclass(frozen=True)
class Sample:
    share: float
    seed: int

    def draw(self, fault: str) -> Random | None:
        """The same fault gets the same numbers, whichever others are drawn."""
        random = Random(f"{self.seed} {fault}")
        return random if random.random() < self.share else None
