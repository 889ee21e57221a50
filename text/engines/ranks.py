"""Vocabularies of ranked byte strings, run by tiktoken: rank files and Mistral's tekken.json."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import tiktoken
import tokenizers

from ...core.tokenizer import AddedToken, Definition, Ids
from ..added import AddedTokens
from ..spelling import spell_bytes
from .engine import MAX_TOKENS, Framing, reading, token_list
from .regex_trial import try_regexes

BYTES_ONLY = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
TEXTS_A_THREAD = 512

# A tekken.json older than version 7 does not list its special tokens: Mistral's library holds them.
TEKKEN_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip


def split_step(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


class RankEngine:
    def __init__(
        self,
        ranks: dict[bytes, int],
        pattern: str,
        added: Sequence[AddedToken],
        name: str,
        framing: Framing = ((), ()),
    ) -> None:
        self.framing = framing
        self._name = name
        self._added = AddedTokens(added)
        with reading(name):
            if any(bytes([byte]) not in ranks for byte in range(256)):
                raise ValueError("some single bytes have no rank")
            specials = {token.text: token.id for token in added}
            self._encoding = tiktoken.Encoding(
                name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
            )
            self._split = split_step(_for_tokenizers(pattern))
            try_regexes([self._split], name)
            self._spelled = {spell_bytes(data): rank for data, rank in ranks.items()}
            self._tokens = token_list([*self._spelled.items(), *specials.items()])
        self._pattern = pattern
        self._added_tokens = tuple(sorted(added, key=lambda token: token.id))

    @cached_property
    def definition(self) -> Definition:
        return Definition(
            kind="byte_bpe",
            tokens=self._tokens,
            merges=merges_of(self._spelled),
            added=self._added_tokens,
            splitters=(self._split, BYTES_ONLY),
            tiktoken_pattern=self._pattern,
            ignore_merges=True,
        )

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]:
        return self._added.encode(texts, parse_special, self.encode_bare)

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        # tiktoken's own batches make a task of each text, which costs more than encoding a short one.
        shares = [texts[start : start + TEXTS_A_THREAD] for start in range(0, len(texts), TEXTS_A_THREAD)]
        with reading(self._name), ThreadPoolExecutor(os.cpu_count()) as pool:
            rows = pool.map(lambda share: list(map(self._encoding.encode_ordinary, share)), shares)
            return [ids for share in rows for ids in share]

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return [self._encoding.decode(ids) for ids in batch]


def _for_tokenizers(pattern: str) -> str:
    """There, `{1,3}+` would be a repeat and not possessive, and `$` would end any line."""
    parts = re.compile(r"\\[pP]\{\w+\}|\\.|\[(?:\\.|[^\]])*\]|(\{[\d,]+\})\+|(\$)")
    translated = parts.sub(lambda part: r"\z" if part[2] else part[1] or part[0], pattern)
    tokenizers.Regex(translated)  # Fails here, where the source can be blamed.
    return translated


def merges_of(ranks: Mapping[str, int]) -> tuple[str, ...]:
    """Every way to make a token from two others, best token first: merging by rank allows them all."""
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        cuts = [cut for cut in range(1, len(token)) if token[:cut] in ranks and token[cut:] in ranks]
        if len(cuts) > 1:
            cuts.sort(key=lambda cut: (ranks[token[:cut]], ranks[token[cut:]]))
        merges += [f"{token[:cut]} {token[cut:]}" for cut in cuts]
    return tuple(merges)


def read_ranks(text: str, name: str) -> dict[bytes, int]:
    """Each line holds a token in base 64 and its rank."""
    with reading(name):
        lines = (line.split() for line in text.splitlines() if line.strip())
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def tekken_engine(document: Mapping[str, Any], name: str) -> RankEngine:
    """The special tokens come first, and the ranks are cut to fill the rest of the vocabulary."""
    with reading(name):
        config = document["config"]
        shift, size = config["default_num_special_tokens"], config["default_vocab_size"]
        if not 0 < shift < size <= MAX_TOKENS:
            raise ValueError(f"it claims {shift} special tokens among {size}")
        listed = {entry["rank"]: entry["token_str"] for entry in document.get("special_tokens") or ()}
        names = listed or dict(enumerate(TEKKEN_SPECIALS))
        added = [AddedToken(n, names.get(n, f"<SPECIAL_{n}>"), special=True) for n in range(shift)]
        entries = document["vocab"][: size - shift]
        ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] + shift for entry in entries}
        bos = tuple(token.id for token in added if token.text == "<s>")
        return RankEngine(ranks, config["pattern"], added, name, (bos, ()))
