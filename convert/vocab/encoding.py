"""One way to write a vocabulary: the switches of llama.cpp's tokenizers, and where a trial starts."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any

from ...core.errors import UsageError
from ...core.tokenizer import Definition, Tokenizer
from ...recipes.tokenizer_table import TokenizerTable
from ...text.engines.sentence_piece import COLLAPSE_SPACES

# GGUF has no keys for lstrip and rstrip. llama.cpp turns them on where it finds one of these words.
RSTRIP_IN_NAME = "phi-3"  # every special token but three
LSTRIP_IN_NAME = "modern-bert"  # [MASK]
LSTRIP_IN_PRE = "jina-v2-code"  # <mask>
# Ollama takes a file of this architecture with the tokenizer `llama` for one of its own, and breaks it.
GEMMA4 = "gemma4"
FIRST_HIGH_BYTE = "<0x80>"
TRIGGERS = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)


@dataclass(frozen=True)
class Encoding:
    """`strip` is one of the words above, or empty. The other fields are named as a recipe names them."""

    pre: str | None = None
    strip: str = ""
    add_sep: bool = False
    add_space_prefix: bool = False
    lowercase: bool = False
    strip_accents: bool = False
    nfc: bool = False
    remove_extra_whitespaces: bool = False
    clean_spaces: bool = False


FILE_OVERRIDES = (
    *(field.name for field in fields(Encoding) if field.name != "strip"),
    "ignore_merges",
    "lstrip",
    "rstrip",
)


def first_encoding(tokenizer: Tokenizer, table: TokenizerTable, architecture: str) -> Encoding:
    """What the source's structure suggests, under the recipe's overrides."""
    definition = tokenizer.definition
    bert = definition.normalizer("BertNormalizer") or {}
    lowercase = bool(bert.get("lowercase") or definition.normalizer("Lowercase"))
    strip_accents = bert.get("lowercase") if bert.get("strip_accents") is None else bert["strip_accents"]
    wordpiece = definition.kind == "wordpiece"
    suggested = Encoding(
        pre=_pre_for_pieces(tokenizer, architecture),
        strip=_strip_switch(definition, table),
        add_sep=wordpiece or all(tokenizer.framing),
        # For WordPiece this only keeps a space from the start of decoded text.
        add_space_prefix=wordpiece or (definition.space_prefix != "never" and definition.kind != "byte_bpe"),
        lowercase=lowercase,
        strip_accents=bool(strip_accents or definition.normalizer("StripAccents")),
        nfc=bool(definition.normalizer("NFC")),
        remove_extra_whitespaces=collapses_spaces(definition),
        clean_spaces=wordpiece,
    )
    chosen: dict[str, Any] = table.model_dump(
        include={field.name for field in fields(Encoding)}, exclude_none=True
    )
    return replace(suggested, **chosen)


def lacks_bytes(definition: Definition) -> bool:
    return definition.kind == "spm_bpe" and FIRST_HIGH_BYTE not in definition.ids


def _pre_for_pieces(tokenizer: Tokenizer, architecture: str) -> str | None:
    """A name that has llama.cpp's BPE tokenizer run a SentencePiece vocabulary, where its SPM must not."""
    if architecture == GEMMA4 and tokenizer.definition.kind == "spm_bpe":
        # Both split alike. Under its own name llama.cpp always adds BOS, which the chat models do not.
        return GEMMA4 if tokenizer.framing[0] else "sarvam-moe"
    # Without byte tokens, SPM crashes on the first character that it does not know.
    return "sarvam-moe" if lacks_bytes(tokenizer.definition) else None


def other_flags(encoding: Encoding, definition: Definition, table: TokenizerTable) -> list[dict[str, Any]]:
    """Changes worth a trial, each on its own: the structure does not settle these flags."""
    open_flags = {"unigram": ["remove_extra_whitespaces"], "wordpiece": ["clean_spaces"]}.get(
        definition.kind, []
    )
    changes: list[dict[str, Any]] = [
        {flag: not getattr(encoding, flag)} for flag in open_flags if getattr(table, flag) is None
    ]
    return changes + [{"strip": ""}] * bool(encoding.strip and not (table.lstrip or table.rstrip))


def collapses_spaces(definition: Definition) -> bool:
    runs = (step.get("pattern") == COLLAPSE_SPACES["pattern"] for step in definition.normalizers)
    return any(runs) or any(step["type"] == "WhitespaceSplit" for step in definition.splitters)


def name_for(name: str, strip: str) -> str:
    """The model's name with the word that turns this strip on, and with no other such word."""
    found = [match[0].lower().replace("phi3", "phi-3") for match in TRIGGERS.finditer(name)]
    if strip in (RSTRIP_IN_NAME, LSTRIP_IN_NAME) and set(found) == {strip}:
        return name
    plain = TRIGGERS.sub(lambda match: " ".join(filter(None, match.groups())), name)
    if strip in (RSTRIP_IN_NAME, LSTRIP_IN_NAME):
        return f"{plain} ({strip} tokenizer)"
    return plain


def _strip_switch(definition: Definition, table: TokenizerTable) -> str:
    # WordPiece drops all white space anyway.
    added = () if definition.kind == "wordpiece" else definition.added
    rstrips = table.rstrip or (table.rstrip is None and any(token.rstrip for token in added))
    # Without all four of these, a file with the word in its name does not load.
    if rstrips and all(text in definition.ids for text in ("<unk>", "<s>", "</s>", "<|endoftext|>")):
        return RSTRIP_IN_NAME
    lstripped = {token.text for token in added if table.lstrip or (table.lstrip is None and token.lstrip)}
    for mask, switch in (("[MASK]", LSTRIP_IN_NAME), ("<mask>", LSTRIP_IN_PRE)):
        if mask in lstripped:
            return switch
    if table.lstrip or table.rstrip:
        raise UsageError(
            f"tokenizer.{'lstrip' if table.lstrip else 'rstrip'} is set, but llama.cpp has no switch "
            "that strips beside this vocabulary's tokens.",
            "Remove it from the recipe.",
        )
    return ""
