"""Fill-in-the-middle: a model's tokens for it, and the prompt that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..core.errors import UsageError
from ..core.tokenizer import Ids, Tokenizer
from ..recipes.chat_tables import InfillTable
from .naming import recipe_token

Order = Literal["prefix-first", "suffix-first"]

ORDER_KEY = "ggufpress.infill.order"

# Prefix, suffix and middle, which count only as a whole set.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
)
SUFFIX_FIRST = ("<[fim-prefix]>",)
# Where a vocabulary has none of these, its EOS ends the middle.
ENDS = ("▁<EOT>", "<EOT>", "<|file_separator|>", "<|endoftext|>", "<｜end▁of▁sentence｜>")
# libllama finds the same spellings by itself, and stops on them.
EXTRAS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
MARKER_SLOTS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
EXTRA_SLOTS = {"fim_pad": "pad", "fim_rep": "repository", "fim_sep": "file_separator"}


@dataclass(frozen=True)
class Infill:
    """`slots` holds the ids by the middle of their `tokenizer.ggml.*_token_id` keys."""

    slots: Mapping[str, int]
    end: int | None
    order: Order

    def prompt(self, start: Sequence[int], prefix: Sequence[int], suffix: Sequence[int]) -> Ids:
        """`start` is the BOS, if the model has one."""
        before, after = [self.slots["fim_pre"], *prefix], [self.slots["fim_suf"], *suffix]
        both = before + after if self.order == "prefix-first" else after + before
        return [*start, *both, self.slots["fim_mid"]]


def infill_prompts(tokenizer: Tokenizer, infill: Infill, gaps: Sequence[tuple[str, str]]) -> list[Ids]:
    """A prefix starts a text, but a suffix carries one on. Special tokens in them are plain text."""
    prefixes = tokenizer.encode([prefix for prefix, _ in gaps], parse_special=False)
    suffixes = tokenizer.encode_continuation([suffix for _, suffix in gaps], parse_special=False)
    return [infill.prompt(tokenizer.framing[0], *pair) for pair in zip(prefixes, suffixes, strict=True)]


def find_infill(tokenizer: Tokenizer, table: InfillTable) -> Infill | None:
    def first(key: str, spellings: Sequence[str]) -> int | None:
        named = getattr(table, key)
        if named:
            return recipe_token(tokenizer.definition, named, f"infill.{key}")
        return next((token for token in map(tokenizer.token_id, spellings) if token is not None), None)

    known = next((m for m in MARKERS if None not in map(tokenizer.token_id, m)), ())
    found = {slot: first(key, known[n : n + 1]) for n, (slot, key) in enumerate(MARKER_SLOTS.items())}
    lacking = [MARKER_SLOTS[slot] for slot, token in found.items() if token is None]
    if lacking:
        if table != InfillTable():
            raise UsageError(
                f"infill: no token is known for {', '.join(lacking)}.", "Name prefix, suffix and middle."
            )
        return None
    if len(set(found.values())) < len(found):
        raise UsageError("infill: prefix, suffix and middle share a token.", "Name three different tokens.")
    found |= {slot: first(key, EXTRAS[slot]) for slot, key in EXTRA_SLOTS.items()}
    end = first("end", ENDS)
    return Infill(
        {slot: token for slot, token in found.items() if token is not None},
        tokenizer.special_ids.get("eos") if end is None else end,
        table.order or ("suffix-first" if known and known[0] in SUFFIX_FIRST else "prefix-first"),
    )
