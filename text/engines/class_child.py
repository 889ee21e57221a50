"""The child's side of `classes`: load a tokenizer class, describe it and answer for it, all in JSON."""

import base64
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import tiktoken
import tokenizers

from ..settings import TOKEN_FLAGS
from .engine import framing_of
from .older_classes import restore_version_4

PACKAGE = "repository_code"

_loaded: list[Any] = []


def hide_torch() -> None:
    """transformers would spend seconds on importing it."""
    sys.modules["torch"] = None  # type: ignore[assignment]


def load_stock(folder: str, class_name: str, model_type: str, fallback: str) -> tuple[str, str]:
    """The class's name, and its pipeline in the notation of tokenizer.json."""
    name, tokenizer = _stock(folder, class_name, model_type, fallback)
    return name, tokenizer.backend_tokenizer.to_str()


def stock_framing(folder: str, class_name: str, model_type: str) -> tuple[list[str], list[str]]:
    """The spellings of the tokens that the class puts before and after a text."""
    _, tokenizer = _stock(folder, class_name, model_type, "")
    before, after = framing_of(tokenizer.encode(""), tokenizer.encode("a"))
    return tokenizer.convert_ids_to_tokens(list(before)), tokenizer.convert_ids_to_tokens(list(after))


def _stock(folder: str, class_name: str, model_type: str, fallback: str) -> tuple[str, Any]:
    hide_torch()
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    names = [
        class_name.removesuffix("Fast"),
        TOKENIZER_MAPPING_NAMES.get(model_type) or "",
        fallback,
        "AutoTokenizer",
    ]
    name = next(name for name in names if name.endswith("Tokenizer") and name != "PreTrainedTokenizer")
    if not hasattr(transformers, name):
        raise LookupError(f"it has no class {name}, and no auto_map names the code for one")
    return name, getattr(transformers, name).from_pretrained(folder)


def load_own(folder: str, module: str, name: str) -> dict[str, Any]:
    import transformers

    restore_version_4()
    package = sys.modules[PACKAGE] = ModuleType(PACKAGE)
    package.__path__ = [folder]
    tokenizer = getattr(importlib.import_module(f"{PACKAGE}.{module}"), name).from_pretrained(folder)
    _loaded.append(tokenizer)
    empty, sample = encode(["", "a"])
    stock_chat = transformers.PreTrainedTokenizerBase.apply_chat_template
    return {
        "empty": empty,
        "sample": sample,
        "overrides_chat": type(tokenizer).apply_chat_template is not stock_chat,
        **_parts(tokenizer),
    }


def encode(texts: list[str]) -> list[list[int]]:
    # Kimi's class takes another path as soon as it is given a keyword.
    return [[int(token) for token in _loaded[-1].encode(text)] for text in texts]


def render(chats: list[Mapping[str, Any]]) -> list[str | None]:
    return [_render(chat) for chat in chats]


def _render(chat: Mapping[str, Any]) -> str | None:
    options = {key: value for key, value in chat.items() if key != "conversation"}
    try:
        return str(_loaded[-1].apply_chat_template(chat["conversation"], **options | {"tokenize": False}))
    except Exception:
        return None


def _parts(tokenizer: Any) -> dict[str, Any]:
    """What the class is made of. Its parts are known by their types, as classes name them freely."""
    added = {
        token_id: {"id": token_id, "content": token.content} | {f: getattr(token, f) for f in TOKEN_FLAGS}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    parts = list(vars(tokenizer).values())
    # Some classes wrap the real tokenizer in an object of their own.
    parts += [
        inner for part in parts if type(part).__module__.startswith(PACKAGE) for inner in vars(part).values()
    ]
    for part in parts:
        if isinstance(part, tiktoken.Encoding):
            return _ranks(part, added)
        if hasattr(part, "serialized_model_proto"):
            return {
                "proto": base64.b64encode(part.serialized_model_proto()).decode(),
                "added": [*added.values()],
            }
        if isinstance(part, tokenizers.Tokenizer):
            return {"json": part.to_str(), "added": []}
    rebuilt = _rebuild(tokenizer)
    if rebuilt is None:
        return {"added": []}
    rebuilt.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    return {"json": rebuilt.to_str(), "added": []}


def _ranks(encoding: tiktoken.Encoding, added: dict[int, dict[str, Any]]) -> dict[str, Any]:
    own = {n: {"id": n, "content": text, "special": True} for text, n in encoding._special_tokens.items()}
    # transformers adds tokens of its own accord, which a class that overrides `encode` never gives.
    reached = {n: token for n, token in added.items() if n not in own and n in encode([token["content"]])[0]}
    ranks = {token.hex(): rank for token, rank in encoding._mergeable_ranks.items()}
    return {"ranks": ranks, "pattern": encoding._pat_str, "added": [*(own | reached).values()]}


def _rebuild(tokenizer: Any) -> Any:
    """Pure-Python classes descend, by copying, from those of GPT-2 and BERT, and keep their attributes."""
    steps = tokenizers.pre_tokenizers
    if hasattr(tokenizer, "bpe_ranks") and hasattr(tokenizer, "pat"):
        merges = [pair for pair in sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.get) if len(pair) == 2]
        rebuilt = tokenizers.Tokenizer(tokenizers.models.BPE(tokenizer.encoder, merges))
        split = steps.Split(tokenizers.Regex(tokenizer.pat.pattern), "isolated")
        rebuilt.pre_tokenizer = steps.Sequence(
            [split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        rebuilt.decoder = tokenizers.decoders.ByteLevel()
        return rebuilt
    if hasattr(tokenizer, "wordpiece_tokenizer") and hasattr(tokenizer, "basic_tokenizer"):
        model = tokenizers.models.WordPiece(dict(tokenizer.vocab), unk_token=str(tokenizer.unk_token))
        rebuilt = tokenizers.Tokenizer(model)
        basic = tokenizer.basic_tokenizer
        forms = tokenizers.normalizers
        bert = forms.BertNormalizer(lowercase=basic.do_lower_case, strip_accents=basic.strip_accents)
        composes = basic.tokenize("\uf900") == ["\u8c48"]  # Later copies of the class apply NFC.
        rebuilt.normalizer = forms.Sequence([forms.NFC(), bert]) if composes else bert
        rebuilt.pre_tokenizer = steps.BertPreTokenizer()
        rebuilt.decoder = tokenizers.decoders.WordPiece()
        return rebuilt
    return None
