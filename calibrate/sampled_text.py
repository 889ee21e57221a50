"""A calibration text that the model writes itself: free text, chats, other languages and code."""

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
from .conversations import CONVERSATIONS

TEXT_TOKENS = 128
# Of a long default system prompt only the end is kept, or it would be most of the calibration.
MOST_PROMPT_TOKENS = 48
QUESTION, PROSE, OTHER_LANGUAGES = "A question", "prose", "prose in other languages"
# Whole conversations take at most this share of the text.
CONVERSATION_SHARE, MOST_CONVERSATION_TOKENS = 0.25, 768
USUAL_TOKENS = 16384
# The second moments of longer rows are still noisy after the usual number of tokens.
WIDE_ROWS = 2048
# Those of short rows settle sooner.
TOKENS_A_COLUMN, FEWEST_TOKENS = 12, 2048
# These do not follow the machine's memory, since the batches decide what text is sampled.
MOST_SIDE_BY_SIDE, MOST_CACHE_BYTES = 64, 2 << 30
# libllama rounds each sequence's cache up to a multiple of so many tokens.
CACHE_PADDING = 256

Prompts = Sequence[Sequence[int]]


def default_tokens(model: MappedModel, *, for_moments: bool) -> int:
    widest = max(tensor.shape[-1] for tensor in model.tensors if len(tensor.shape) > 1)
    if for_moments and widest > WIDE_ROWS:
        return 2 * USUAL_TOKENS
    return min(USUAL_TOKENS, max(FEWEST_TOKENS, TOKENS_A_COLUMN * widest))


def builtin_text() -> str:
    return "\n\n".join(natural_texts().values())


def sample_text(
    model: MappedModel, vocab: Metadata, tokenizer: Tokenizer, tokens: int, *, scratch: Path, threads: int
) -> str:
    """About so many tokens, the same in every run. A model that cannot sample gets the built-in texts."""
    if model.kind != "causal":
        return builtin_text()
    choices = min(model.embedding_rows, len(tokenizer.definition.tokens))
    count = min(TEXT_TOKENS, model.setting("context_length") // 2)
    longest = min(MOST_CONVERSATION_TOKENS, model.setting("context_length") - count)
    conversations = _conversations(tokenizer, int(CONVERSATION_SHARE * tokens), count, longest)
    tokens -= sum(len(prompt) + count for prompt in conversations)
    prompts = _prompts(tokenizer, choices, tokens, count)
    # Each text of a batch gets as large a cache as the longest, so the conversations go apart.
    batches = [*in_batches(model, prompts, count), *in_batches(model, conversations, count)]
    sampled: list[list[int]] = []
    with scratch_folder(scratch) as folder, runtime_child(may_use_gpu=True) as child:
        write_scratch_model(model, vocab, "Q8_0", folder / "sampled.gguf", threads)
        child.call(sampling.load, folder / "sampled.gguf")
        with step("Sampling a calibration text from the model", len(prompts) + len(conversations)) as advance:
            for batch in batches:
                sampled += child.call(sampling.continuations, batch, count, choices, len(sampled), threads)
                advance(len(batch))
    texts = sampled[: len(prompts)]
    for number, ids in enumerate(sampled[len(prompts) :]):  # Spread out, so that any part has all kinds.
        texts.insert(number * len(sampled) // len(conversations), ids)
    end = tokenizer.special_tokens.get("eos_token", "\n\n")
    text = "".join(b"".join(map(tokenizer.token_bytes, ids)).decode(errors="ignore") + end for ids in texts)
    return text.replace("\r", "").replace("\0", "")  # Read back from its file, the text must be the same.


def in_batches(model: MappedModel, prompts: Prompts, count: int) -> list[Prompts]:
    """As many go side by side as have room for `count` more tokens each in a cache of bounded size."""
    longest = count + max(map(len, prompts), default=0)
    cache = model.cache_bytes(math.ceil(longest / CACHE_PADDING) * CACHE_PADDING)
    size = max(1, min(MOST_SIDE_BY_SIDE, MOST_CACHE_BYTES // max(1, cache)))
    return [prompts[first : first + size] for first in range(0, len(prompts), size)]


def _conversations(tokenizer: Tokenizer, tokens: int, count: int, longest: int) -> list[Sequence[int]]:
    """Those that the model's template can write, each up to the answer's start."""
    if not tokenizer.templates:
        return []
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        renderings = renderer.render(CONVERSATIONS, strict=False)
    prompts: list[Sequence[int]] = []
    for chat, text in zip(CONVERSATIONS, renderings, strict=True):
        tool_names = [tool["function"]["name"] for tool in chat.tools or ()]
        if not isinstance(text, str) or any(name not in text for name in tool_names):
            continue
        [ids] = tokenizer.encode([text])
        if 0 < len(ids) <= min(longest, tokens - count):
            prompts.append(ids)
            tokens -= len(ids) + count
    return prompts


def _prompts(tokenizer: Tokenizer, choices: int, tokens: int, count: int) -> list[Sequence[int]]:
    """Left to itself a model hardly leaves English prose, and all else would then lose by the rounding."""
    random = Random(0)
    added = {token.id for token in tokenizer.added_tokens}
    plain = [token for token in range(choices) if token not in added]
    start = tokenizer.framing[0]
    longest = min(MOST_PROMPT_TOKENS, count)
    opening = _opened_turn(tokenizer)[-longest:]
    sentences = list(filter(None, natural_texts()[OTHER_LANGUAGES].splitlines()))
    programs = [text for kind, text in natural_texts().items() if kind not in (PROSE, OTHER_LANGUAGES)]
    snippets = [snippet for text in programs for snippet in text.split("\n\n")]
    random.shuffle(snippets)
    beginnings = {"foreign": cycle(tokenizer.encode(sentences)), "code": cycle(tokenizer.encode(snippets))}
    prompts: list[Sequence[int]] = []
    for kind in cycle(("free", "chat", "foreign", "code")):
        if kind in beginnings:
            prompts.append([*start, *next(beginnings[kind])][:longest] or [random.choice(plain)])
        else:
            prompts.append(opening if kind == "chat" and opening else [*start, random.choice(plain)])
        tokens = tokens - len(prompts[-1]) - count
        if tokens <= 0:
            break
    return prompts


def _opened_turn(tokenizer: Tokenizer) -> Sequence[int]:
    if not tokenizer.templates:
        return []
    with Renderer(tokenizer.templates, tokenizer.special_tokens) as renderer:
        before, found, _ = renderer.text(Chat([user(QUESTION)])).partition(QUESTION)
    return tokenizer.encode([before])[0] if found else []
