"""A text model's settings, checked as they are read, with a record of which ones were."""

import json
import re
from dataclasses import replace
from typing import Any, NoReturn

from ...core.errors import SourceError
from .defaults import Resolved, resolve_config

LARGEST_CONTEXT = 2**31 - 1
# Several times the largest vocabulary. Tables are built from sizes before any tensor confirms them.
LARGEST_SIZE = 1 << 22
LARGEST_FLOAT = 3e38
# Settings of training, of generation and of bookkeeping.
INERT = re.compile(
    r".*(dropout|pdrop|_token_id|_token_index|initializer|loss|vision|image|audio).*"
    r"|(output|summary|router_aux|router_jitter|lora)_.*"
    r"|architectures|transformers_version|use_cache|return_dict|id2label|label2id|problem_type|pretraining_tp"
    r"|chunk_size_feed_forward|is_encoder_decoder|tie_word_embeddings"
)
# Words by which a key that transformers does not know still shows that it is meant to change the maths.
MATHS = re.compile(
    r"softcap|alibi|rope|rotary|multiplier|scal(e|ing|ar)|clip_qkv|clamp|qk_(layer_?)?norm|sliding"
    r"|parallel_(attn|residual|block)|attention_chunk|position_embedding_type|experts|_bias$"
)


class Config:
    """`written` is what the file says. Everything else answers with transformers' defaults filled in."""

    def __init__(self, config_type: str, written: dict[str, Any], resolved: Resolved | None = None) -> None:
        self.type, self.written = config_type, written
        self._resolved = resolved or resolve_config(config_type, written)
        self._read: set[str] = set()
        self.sizes: dict[str, int] = {}

    def part(self, key: str) -> "Config":
        """A nested config, such as the vision tower's."""
        return Config(self.type, self.written.get(key) or {}, Resolved(self.get(key, {}), {}, {}))

    def spelling(self, key: str) -> str:
        return self._resolved.aliases.get(key, key)

    def also_call(self, aliases: dict[str, str]) -> None:
        """By the names that a shared mapping asks for, this config's own."""
        self._resolved = replace(self._resolved, aliases=self._resolved.aliases | aliases)

    def get(self, key: str, default: Any = None) -> Any:
        self.accept(key)
        value = self._resolved.values.get(self.spelling(key))
        return default if value is None else value

    def accept(self, *keys: str) -> None:
        """These need nothing: they repeat other settings, or do not bear on the converted part."""
        self._read.update(map(self.spelling, keys))

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        size = self.sizes[self.spelling(key)] = whole_number(
            self.spelling(key), self.get(key, default), least
        )
        return size

    def number(self, key: str, default: float | None = None) -> float:
        return positive_number(key, self.get(key, default))

    def per_layer(self, key: str, *allowed: Any) -> list[Any]:
        values = self.get(key)
        layers = self.size("num_hidden_layers")
        if not isinstance(values, list) or len(values) < layers or any(v not in allowed for v in values):
            self.refuse(
                key, f"it needs one of {json.dumps(allowed)} for each of num_hidden_layers ({layers})"
            )
        return values[:layers]

    def require(self, key: str, *allowed: Any) -> Any:
        """A setting that llama.cpp fixes. If it is absent, it has the first allowed value."""
        value = self.get(key, allowed[0])
        if value not in allowed:
            self.refuse(key, f"llama.cpp computes this architecture only with {json.dumps(allowed[0])}")
        return value

    def refuse(self, key: str, reason: str) -> NoReturn:
        refuse_setting(self.spelling(key), self.get(key), reason)

    def refuse_unread(self) -> None:
        """Whatever may change the maths must have been read by now."""
        defaults = self._resolved.defaults
        for key, value in self._resolved.values.items():
            if key in self._read or INERT.fullmatch(key):
                continue
            switched_on = value is True or (bool(value) and value != 1)
            if value != defaults[key] if key in defaults else switched_on and MATHS.search(key):
                # Of a key that transformers ignores too, the proof would show nothing.
                raise (UnmappedSettingError if key in defaults else SourceError)(
                    f"config.json sets {key:.80} to {json.dumps(value):.80}, which ggufpress does not "
                    f"understand for {self.type}.",
                    "If it does not change what the model computes, remove it in a copy of the checkpoint.",
                )


def whole_number(key: str, value: Any, least: int = 1) -> int:
    most = LARGEST_CONTEXT if key.endswith(("position_embeddings", "window")) else LARGEST_SIZE
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        refuse_setting(key, value, f"it must be a whole number from {least} to {most:,}", SourceError)
    return int(value)


def positive_number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 1 / LARGEST_FLOAT < value < LARGEST_FLOAT:
        refuse_setting(key, value, "it must be a positive number", SourceError)
    return float(value)


class UnmappedSettingError(SourceError):
    """A native mapping cannot express this setting. llama.cpp's converter may, which the proof then shows."""


def refuse_setting(
    key: str, value: Any, reason: str, error: type[SourceError] = UnmappedSettingError
) -> NoReturn:
    raise error(
        f"{key} in config.json is {json.dumps(value):.120}, but {reason}.",
        "Check config.json against the model's origin. If it is right, ggufpress cannot convert this model.",
    )
