"""Counting every row of a file, on all cores."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

from ...core.events import step
from ...core.tokenizer import Tokenizer
from ...formats.usage import Counts, Row
from ..chat.render import Renderer
from ..chat.roles import Roles
from ..rows.lines import Line, split_rows
from .batch import Counter, Encode

BATCH_ROWS = 1000
BATCH_CHARACTERS = 1 << 20
# One Python process reads the rows, and it cannot feed more renderers than this.
MAX_RENDERERS = 8


def count_rows(
    text: str,
    name: str,
    tokenizer: Tokenizer,
    roles: Roles,
    *,
    ids: bool = False,
    max_tokens: int | None = None,
    threads: int = 1,
    encode_chats: Encode | None = None,
) -> Counts:
    """`text` is JSON Lines or a JSON array. By default a chat gets no framing, as in transformers."""
    lines = split_rows(text, name)
    batches = list(_batches(lines))
    counter = Counter(tokenizer, roles, encode_chats or tokenizer.encode, ids)
    # With one worker more than cores, a batch is ready for the tokenizer whenever it finishes one.
    workers = min(len(batches), threads + 1, MAX_RENDERERS)
    idle: SimpleQueue[Renderer] = SimpleQueue()

    def count(batch: Sequence[Line]) -> list[Row]:
        renderer = idle.get()
        try:
            return counter.count(batch, renderer)
        finally:
            idle.put(renderer)

    rows: list[Row] = []
    with ExitStack() as stack, step("Counting", len(lines)) as advance:
        for _ in range(workers):
            idle.put(stack.enter_context(Renderer(tokenizer.templates, tokenizer.special_tokens)))
        pool = ThreadPoolExecutor(workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        for counted in pool.map(count, batches):
            rows += counted
            advance(len(counted))
    return Counts.of(rows, max_tokens)


def _batches(lines: Sequence[Line]) -> Iterator[Sequence[Line]]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line.text)
        if end - start == BATCH_ROWS or size >= BATCH_CHARACTERS or end == len(lines):
            yield lines[start:end]
            start, size = end, 0
