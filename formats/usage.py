"""Token counts in the fields of OpenAI's `usage`: the document that `ggufpress count --json` prints."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field

from .report import Record


def _optional() -> Any:
    return Field(None, exclude_if=lambda value: value is None)


class CompletionDetails(Record):
    reasoning_tokens: int


class Row(Record):
    """A row has either counts or an `error`. A model without reasoning tags has no details."""

    line: int
    prompt_tokens: int | None = _optional()
    completion_tokens: int | None = _optional()
    total_tokens: int | None = _optional()
    completion_tokens_details: CompletionDetails | None = _optional()
    prompt_ids: tuple[int, ...] | None = _optional()
    warnings: tuple[str, ...] = Field((), exclude_if=lambda value: not value)
    error: str | None = _optional()


class Spread(Record):
    """A percentile is the least count that so many rows in a hundred do not exceed."""

    min: int
    mean: float
    p50: int
    p90: int
    p99: int
    max: int
    sum: int

    @classmethod
    def of(cls, counts: Sequence[int | None]) -> Self | None:
        ranked = sorted(count for count in counts if count is not None)
        if not ranked:
            return None
        p50, p90, p99 = (ranked[(len(ranked) * percent - 1) // 100] for percent in (50, 90, 99))
        total = sum(ranked)
        return cls(
            min=ranked[0], mean=total / len(ranked), p50=p50, p90=p90, p99=p99, max=ranked[-1], sum=total
        )


class Summary(Record):
    """The spreads cover the rows without an error. `over_max_tokens` holds line numbers."""

    rows: int
    errors: int
    prompt_tokens: Spread | None = _optional()
    completion_tokens: Spread | None = _optional()
    total_tokens: Spread | None = _optional()
    reasoning_tokens: Spread | None = _optional()
    max_tokens: int | None = _optional()
    over_max_tokens: tuple[int, ...] | None = _optional()


class Counts(Record):
    rows: tuple[Row, ...]
    summary: Summary

    @classmethod
    def of(cls, rows: Sequence[Row], max_tokens: int | None = None) -> Self:
        details = [row.completion_tokens_details for row in rows]
        summary = Summary(
            rows=len(rows),
            errors=sum(row.error is not None for row in rows),
            prompt_tokens=Spread.of([row.prompt_tokens for row in rows]),
            completion_tokens=Spread.of([row.completion_tokens for row in rows]),
            total_tokens=Spread.of([row.total_tokens for row in rows]),
            reasoning_tokens=Spread.of([each.reasoning_tokens for each in details if each]),
            max_tokens=max_tokens,
            over_max_tokens=None
            if max_tokens is None
            else tuple(row.line for row in _over(rows, max_tokens)),
        )
        return cls(rows=tuple(rows), summary=summary)

    @property
    def errors(self) -> tuple[Row, ...]:
        return tuple(row for row in self.rows if row.error is not None)

    @property
    def over_max(self) -> tuple[Row, ...]:
        """The rows whose `total_tokens` exceed `summary.max_tokens`."""
        if self.summary.max_tokens is None:
            return ()
        return _over(self.rows, self.summary.max_tokens)


def _over(rows: Sequence[Row], max_tokens: int) -> tuple[Row, ...]:
    return tuple(row for row in rows if (row.total_tokens or 0) > max_tokens)
