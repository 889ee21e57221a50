"""How two headers differ, short enough to show side by side."""

from collections.abc import Sequence
from typing import Any

from ..core.visible import encodable
from .header import Metadata, Value
from .outcomes import KeyChange

SHOWN_CHARACTERS = 100
CONTEXT_CHARACTERS = 20
SHOWN_ITEMS = 3


def key_changes(old: Metadata, new: Metadata) -> tuple[KeyChange, ...]:
    return tuple(
        KeyChange(
            key=encodable(key), old=_show(old.get(key), new.get(key)), new=_show(new.get(key), old.get(key))
        )
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    )


def _show(value: Value | None, other: Value | None) -> str | None:
    """The part of `value` where it parts from `other`."""
    if value is None:
        return None
    data = value.data
    if not isinstance(data, str | tuple):
        return f"{data:.7g}" if isinstance(data, float) else str(data).lower()
    places = _differing(data, other.data if other and type(other.data) is type(data) else ())
    if isinstance(data, tuple):
        items = "".join(f", [{place}] = {data[place]!r:.40}" for place in places[:SHOWN_ITEMS])
        more = f" and {len(places) - SHOWN_ITEMS:,} more" if len(places) > SHOWN_ITEMS else ""
        return f"{len(data):,} items{items}{more}"
    start = (
        max(0, (places[0] if places else len(data)) - CONTEXT_CHARACTERS)
        if len(data) > SHOWN_CHARACTERS
        else 0
    )
    end = start + SHOWN_CHARACTERS
    return encodable(f"{'…' if start else ''}{data[start:end]}{'…' if end < len(data) else ''}")


def _differing(ours: Sequence[Any], theirs: Sequence[Any]) -> list[int]:
    return [place for place, item in enumerate(ours) if place >= len(theirs) or item != theirs[place]]
