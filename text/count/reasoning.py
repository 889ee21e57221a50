"""Which tokens of a completion are reasoning."""

from collections.abc import Iterator, Sequence

from ..chat.reasoning import Reasoning


def reasoning_tokens(
    pieces: Sequence[bytes], tags: Reasoning, tool_tags: Sequence[str], *, opened: bool
) -> int:
    """`pieces` are the bytes of each token, without the end token. The prompt may have `opened` a block.

    Tags are found in the text, so it does not matter how they are split over tokens.
    """
    text = b"".join(pieces)
    inside = bytearray(len(text))
    for start, end in _blocks(text, tags, tool_tags, opened):
        inside[start:end] = b"\1" * (end - start)
    count = end = 0
    for piece in pieces:
        start = end
        end = end + len(piece)
        last_inside = inside.rfind(1, start, end)
        # A token that runs on from the closing tag into the answer belongs to the answer.
        count += last_inside >= 0 and not text[last_inside + 1 : end].strip()
    return count


def _blocks(
    text: bytes, tags: Reasoning, tool_tags: Sequence[str], opened: bool
) -> Iterator[tuple[int, int]]:
    opening = tags.opening.encode()
    closing = tags.closing.encode()
    start = 0 if opened else text.find(opening)
    while start >= 0:
        thought = start + len(opening) if text.startswith(opening, start) else start
        close = text.find(closing, thought)
        if close < 0:
            # The thought was cut off, or the model went straight into a tool call.
            calls = [text.find(tag.encode(), thought) for tag in tool_tags]
            yield start, min((place for place in calls if place >= 0), default=len(text))
            return
        end = close + len(closing)
        yield start, end
        start = text.find(opening, end)
