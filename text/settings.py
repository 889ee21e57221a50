"""What a source's JSON files say about its tokenizer. Reading them runs nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..core.documents import read_json
from ..core.errors import SourceError
from ..core.source import SourceFiles
from ..core.tokenizer import AddedToken

CONFIG = "tokenizer_config.json"
TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class Settings:
    """`named` holds `bos_token` and the like; `declared` are the added tokens that come with an id.

    `markup` are all spellings that are named or listed as special, in the order that transformers adds them.
    """

    config: Mapping[str, Any]
    model: Mapping[str, Any]
    named: Mapping[str, str]
    markup: tuple[str, ...]
    declared: tuple[AddedToken, ...]

    @property
    def class_name(self) -> str:
        return str(self.config.get("tokenizer_class") or self.model.get("tokenizer_class") or "")

    @property
    def own_class(self) -> str | None:
        """`module.Class` from `auto_map`: the slow class if there is one, else the fast one."""
        for document in (self.config, self.model):
            auto_map = document.get("auto_map")
            entry = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
            for name in entry if isinstance(entry, list) else [entry]:
                if name:
                    return str(name)
        return None


def read_settings(files: SourceFiles) -> Settings:
    config = read_json(files, CONFIG)
    token_map = read_json(files, "special_tokens_map.json")
    # transformers lets the older file win only where the config is as old, with no added_tokens_decoder.
    merged = token_map | config if "added_tokens_decoder" in config else config | token_map
    extra = merged.get("extra_special_tokens")
    named = {
        key: text
        for key, value in (merged | (extra if isinstance(extra, dict) else {})).items()
        if key.endswith("_token") and (text := _spelling(value))
    }
    lists = [merged[key] for key in TOKEN_LISTS if isinstance(merged.get(key), list)]
    listed = [text for values in lists for text in map(_spelling, values) if text]
    markup = tuple(dict.fromkeys([*named.values(), *listed]))
    declared = sorted(_declared(files, config, markup), key=lambda token: token.id)
    return Settings(config, read_json(files, "config.json"), named, markup, tuple(declared))


def added_token(token_id: int, fields: Mapping[str, Any]) -> AddedToken:
    """From the notation of tokenizer.json and `added_tokens_decoder`."""
    if not isinstance(fields["content"], str) or token_id < 0:
        raise ValueError(f"{token_id} is no token")
    return AddedToken(token_id, fields["content"], **{flag: bool(fields.get(flag)) for flag in TOKEN_FLAGS})


def _spelling(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _declared(files: SourceFiles, config: Mapping[str, Any], markup: tuple[str, ...]) -> Iterator[AddedToken]:
    decoder = config.get("added_tokens_decoder")
    try:
        if decoder:
            yield from (added_token(int(key), fields) for key, fields in decoder.items())
        else:
            for text, token_id in read_json(files, "added_tokens.json").items():
                yield added_token(int(token_id), {"content": text, "special": text in markup})
    except (AttributeError, KeyError, TypeError, ValueError):
        place = f"added_tokens_decoder in {CONFIG}" if decoder else "added_tokens.json"
        raise SourceError(
            f"{place} does not pair token ids with tokens.", "Restore the file from its origin."
        ) from None
