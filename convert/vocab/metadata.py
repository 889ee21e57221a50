"""The header keys of a vocabulary in one encoding."""

import base64
import json

from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from ...core.tokenizer import Definition, Tokenizer
from ...formats import vocab as keys
from ...formats.header import Metadata, Value, blob, f32, flag, i32, string, u32
from ...formats.vocab import TokenRoles, id_key
from ...text.chat.embedded import template_keys
from ...text.engines.ranks import merges_of
from .encoding import GEMMA4, LSTRIP_IN_PRE, Encoding, name_for
from .entries import Entries
from .pre_tokenizers import BY_NAME, GPT2_PATTERN

MODELS = {"byte_bpe": "gpt2", "spm_bpe": "llama", "unigram": "t5", "wordpiece": "bert"}

# The flags that each of llama.cpp's tokenizers reads, beyond those that all of them do.
FLAGS = {
    "bert": {"normalizer.lowercase": "lowercase", "normalizer.strip_accents": "strip_accents"},
    "t5": {"normalizer.nfc": "nfc", "remove_extra_whitespaces": "remove_extra_whitespaces"},
}


def vocab_metadata(
    tokenizer: Tokenizer, entries: Entries, encoding: Encoding, roles: TokenRoles, name: str
) -> dict[str, Value]:
    definition = tokenizer.definition
    ids = special_ids(tokenizer, roles)
    return {
        keys.NAME: string(name_for(name, encoding.strip)),
        **_model_keys(definition, entries, encoding),
        **{id_key(role): u32(token) for role, token in ids.items() if token < len(entries.tokens)},
        keys.PREFIX + "add_bos_token": flag(bool(tokenizer.framing[0])),
        keys.PREFIX + "add_eos_token": flag(bool(tokenizer.framing[1]) and definition.kind != "wordpiece"),
        keys.PREFIX + "add_sep_token": flag(encoding.add_sep),
        **template_keys(tokenizer.templates),
        # Some readers of GGUF fail on an empty array.
        **{key: value for key, value in own_keys(definition).items() if value.data != ()},
        **roles.metadata,
    }


def special_ids(tokenizer: Tokenizer, roles: TokenRoles) -> dict[str, int]:
    """By role. llama.cpp frames a text with the ids of these roles, so the framing has the last word."""
    ids = {role: token for role, token in tokenizer.special_ids.items() if role != "cls"}
    before, after = tokenizer.framing
    if before and after:
        ids["sep"] = after[-1]
    # Left out, BPE takes token 11 for both, which is a comma in most vocabularies.
    ends = [*after, *(ids[role] for role in ("eos", "bos") if role in ids)]
    if ends and tokenizer.definition.kind == "byte_bpe":
        ids = {"bos": ends[0], "eos": ends[0]} | ids
    ids |= roles.special_ids
    if before:
        ids["bos"] = before[0]
    if after:
        ids["sep" if tokenizer.definition.kind == "wordpiece" else "eos"] = after[-1]
    return dict(sorted(ids.items()))


def own_keys(definition: Definition) -> dict[str, Value]:
    """What the source does and GGUF has no keys for."""
    # The character map has a key of llama.cpp's, and is too large to repeat.
    normalizers = [
        {"type": "Precompiled"} if s["type"] == "Precompiled" else s for s in definition.normalizers
    ]
    values = {
        "kind": string(definition.kind),
        "normalizers": string(json.dumps(normalizers, ensure_ascii=False)),
        "pre_tokenizers": string(json.dumps(definition.splitters, ensure_ascii=False)),
        "regexes": string(source_patterns(definition)),
        "space_prefix": string(definition.space_prefix),
        "ignore_merges": flag(definition.ignore_merges),
        **{
            f"{rule}_token_ids": u32([token.id for token in definition.added if getattr(token, rule)])
            for rule in ("lstrip", "rstrip", "single_word")
        },
    }
    return {keys.OWN_PREFIX + key: value for key, value in values.items()}


def source_patterns(definition: Definition) -> list[str]:
    """The regexes among the source's splitting steps, in order."""
    if definition.tiktoken_pattern:
        return [definition.tiktoken_pattern]
    found = (
        GPT2_PATTERN if step.get("use_regex") else step.get("pattern", {}).get("Regex")
        for step in definition.splitters
    )
    return [pattern for pattern in found if pattern]


def file_merges(definition: Definition) -> tuple[str, ...]:
    """SentencePiece has scores in place of merges."""
    if definition.merges or not definition.scores:
        return definition.merges
    by_score = sorted(range(len(definition.scores)), key=lambda token: -definition.scores[token])
    return merges_of({definition.tokens[token]: rank for rank, token in enumerate(by_score)})


def charsmap(definition: Definition) -> bytes:
    """The source's own or, for Unigram, SentencePiece's map for the Unicode form that the source names."""
    if (
        definition.kind == "unigram"
        and definition.normalizer("NFKC")
        and not definition.normalizer("Precompiled")
    ):
        proto = ModelProto.FromString(SentencePieceNormalizer(rule_name="nfkc").serialized_model_proto())
        return bytes(proto.normalizer_spec.precompiled_charsmap)
    return base64.b64decode((definition.normalizer("Precompiled") or {}).get("precompiled_charsmap") or "")


def _model_keys(definition: Definition, entries: Entries, encoding: Encoding) -> dict[str, Value]:
    # With a `pre`, a SentencePiece vocabulary is run by llama.cpp's BPE tokenizer.
    spm_as_bpe = definition.kind == "spm_bpe" and encoding.pre not in (None, "default")
    model = "gpt2" if spm_as_bpe else MODELS[definition.kind]
    written = {
        keys.MODEL: string(GEMMA4 if spm_as_bpe and encoding.pre == GEMMA4 else model),
        keys.PRE: string(_pre_name(encoding, model)),
        keys.TOKENS: string(entries.tokens),
        keys.TYPES: i32(entries.types),
    }
    if model == "gpt2":
        written[keys.MERGES] = string(file_merges(definition))
    elif entries.scores:
        written[keys.SCORES] = f32(entries.scores)
    if model == "t5" and (data := charsmap(definition)):
        written[keys.CHARSMAP] = blob(data)
    if spm_as_bpe and encoding.add_space_prefix:
        written[keys.PREFIX + "metaspace.prepend_scheme"] = string("first")
    flags = {key: getattr(encoding, field) for key, field in FLAGS.get(model, {}).items()}
    flags |= {
        "add_space_prefix": encoding.add_space_prefix and not spm_as_bpe,
        "clean_spaces": encoding.clean_spaces,
    }
    return written | {keys.PREFIX + key: flag(value) for key, value in flags.items()}


def _pre_name(encoding: Encoding, model: str) -> str:
    # Only BPE splits by `pre`, so the others can carry the word whatever it means there.
    carries_word = model != "gpt2" or encoding.pre == BY_NAME[LSTRIP_IN_PRE].names[0]
    if encoding.strip == LSTRIP_IN_PRE and carries_word:
        return LSTRIP_IN_PRE
    return encoding.pre or "default"


def pair_keys(vocabulary: Metadata) -> Metadata:
    """For a WordPiece reranker. llama-server ends each of two texts with EOS, and puts SEP only between."""
    if vocabulary[keys.MODEL].data != "bert":
        return {}
    flags = {keys.PREFIX + "add_eos_token": flag(True), keys.PREFIX + "add_sep_token": flag(False)}
    return flags | {id_key("eos"): vocabulary[id_key("sep")]}
