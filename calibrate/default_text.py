"""The default calibration text: passages that come with ggufpress, and some that the model writes.

Writing a token costs as much as calibrating with it, so the model writes only a part. That part stands for
whatever it was trained on that the passages lack.
"""

import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from random import Random

from ..core.events import step
from ..core.files import scratch_folder
from ..core.tokenizer import Tokenizer
from ..formats.header import Metadata
from ..formats.mapped import MappedModel
from ..measure.scratch_model import write_scratch_model
from ..runtime import sampling
from ..runtime.library import runtime_child
from ..text.chat.conversations import user
from ..text.chat.render import Chat, Renderer
from ..text.samples import natural_texts
from .passages import interleaved, opened_answers, plain_passages, written_passages

TEXT_TOKENS = 128
# Of a long default system prompt only the end is kept, or it would be most of the calibration.
MOST_PROMPT_TOKENS = 48
# So much of a passage is given for the model to go on from.
BEGINNING_TOKENS = 16
QUESTION = "A question"
USUAL_TOKENS, LEAST_SAMPLED_SHARE = 14336, 1 / 8
# The second moments of short rows settle sooner.
TOKENS_A_COLUMN, FEWEST_TOKENS = 12, 2048
# These do not follow the machine's memory, since the batches decide what text is sampled.
MOST_SIDE_BY_SIDE, MOST_CACHE_BYTES = 32, 2 << 30
# libllama rounds each sequence's cache up to a multiple of so many tokens.
CACHE_PADDING = 256

Prompts = Sequence[Sequence[int]]


def default_tokens(model: MappedModel) -> int:
    widest = max(tensor.shape[-1] for tensor in model.tensors if len(tensor.shape) > 1)
    return min(USUAL_TOKENS, max(FEWEST_TOKENS, TOKENS_A_COLUMN * widest))


def sampled_part(tokens: int) -> int:
    """About how many of so many tokens the model writes."""
    return tokens - int((1 - LEAST_SAMPLED_SHARE) * min(tokens, USUAL_TOKENS))


def builtin_text() -> str:
    return "\n\n".join(natural_texts().values())


def default_text(
    model: MappedModel, vocab: Metadata, tokenizer: Tokenizer, tokens: int, *, scratch: Path, threads: int
) -> str:
    """About so many tokens, the same in every run. A model that cannot write gets a built-in text."""
    if model.kind != "causal":
        return builtin_text()
    written, room = [], int((1 - LEAST_SAMPLED_SHARE) * tokens)
    passages = written_passages(tokenizer)
    for passage, ids in zip(passages, tokenizer.encode(passages), strict=True):
        if len(ids) <= room:
            written.append(passage)
            room, tokens = room - len(ids), tokens - len(ids)
    sampled = _sampled_passages(model, vocab, tokenizer, tokens, scratch, threads)
    text = "".join(interleaved([written, sampled]))
    return text.replace("\r", "").replace("\0", "")  # Read back from its file, the text must be the same.


def _sampled_passages(
    model: MappedModel, vocab: Metadata, tokenizer: Tokenizer, tokens: int, scratch: Path, threads: int
) -> list[str]:
    choices = min(model.embedding_rows, len(tokenizer.definition.tokens))
    count = min(TEXT_TOKENS, model.setting("context_length") // 2)
    prompts = _prompts(tokenizer, choices, tokens, count)
    sampled: list[list[int]] = []
    with scratch_folder(scratch) as folder, runtime_child(gpu="layers") as child:
        write_scratch_model(model, vocab, "Q8_0", folder / "sampled.gguf", threads)
        child.call(sampling.load, folder / "sampled.gguf")
        with step("Sampling a calibration text from the model", len(prompts) * count) as advance:
            for batch in in_batches(model, prompts, count):
                child.call(sampling.start, batch, count, choices, len(sampled), threads)
                texts = [list(prompt) for prompt in batch]
                for _ in range(count):
                    for ids, token in zip(texts, child.call(sampling.next_tokens), strict=True):
                        ids.append(token)
                    advance(len(batch))
                sampled += texts
    end = tokenizer.special_tokens.get("eos_token", "\n\n")
    return [b"".join(map(tokenizer.token_bytes, ids)).decode(errors="ignore") + end for ids in sampled]


def in_batches(model: MappedModel, prompts: Prompts, count: int) -> list[Prompts]:
    """As many go side by side as have room for `count` more tokens each in a cache of bounded size."""
    longest = count + max(map(len, prompts), default=0)
    cache = model.cache_bytes(math.ceil(longest / CACHE_PADDING) * CACHE_PADDING)
    size = max(1, min(MOST_SIDE_BY_SIDE, MOST_CACHE_BYTES // max(1, cache)))
    return [prompts[first : first + size] for first in range(0, len(prompts), size)]


def _prompts(tokenizer: Tokenizer, choices: int, tokens: int, count: int) -> list[Sequence[int]]:
    """In turn: a random token, an opened turn, a question to reason on, and the start of a passage."""
    random = Random(0)
    added = {token.id for token in tokenizer.added_tokens}
    plain = [token for token in range(choices) if token not in added]
    start, longest = tokenizer.framing[0], min(MOST_PROMPT_TOKENS, count)
    passages = tokenizer.encode(interleaved(plain_passages()))
    kinds: list[Sequence[Sequence[int]]] = [
        [],
        [_opened_turn(tokenizer)[-longest:]],
        [ids[-longest:] for ids in tokenizer.encode(opened_answers(tokenizer))],
        [[*start, *ids][: min(BEGINNING_TOKENS, count)] for ids in passages],
    ]
    prompts: list[Sequence[int]] = []
    for kind in cycle([cycle(prompts_of_kind) for prompts_of_kind in kinds]):
        prompts.append(next(kind, ()) or [*start, random.choice(plain)])
        tokens -= len(prompts[-1]) + count
        if tokens <= 0:
            break
    return prompts


def _opened_turn(tokenizer: Tokenizer) -> Sequence[int]:
    if not tokenizer.templates:
        return []
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        before, found, _ = renderer.text(Chat([user(QUESTION)])).partition(QUESTION)
    return tokenizer.encode([before])[0] if found else []
