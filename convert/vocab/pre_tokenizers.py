"""What each value of `tokenizer.ggml.pre` does to byte-level text. No API of llama.cpp lists them.

The patterns only rank candidates and explain differences: libllama has the last word. Names with one
behaviour share an entry, and the first is the one written. Of entries that may tie, the older comes first.
"""

from dataclasses import dataclass

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_HAN_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PHRASES = " ?[^(\\s|.,!?…。，、।۔،)]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK = rf"{_DEEPSEEK_WORDS}[\r\n]*|{_SPACES}"
_SPACES_IN_POWERS = "".join(rf"\s{{{2**n}}}(?!\S)|" for n in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"


def _gpt4(
    digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS + r"[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_ENDINGS}|{_LEAD}{letters}|{digits}|{symbols}|{spaces}"


def _cased(digits: str, endings: str = _ENDINGS + "?", but: str = "", after: str = r"[\r\n/]*") -> str:
    upper, lower = (f"[{letters}&&[^{but}]]" if but else letters for letters in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{endings}|{_LEAD}{upper}+{lower}*{endings}"
    return f"{words}|{digits}|{_SYMBOLS}{after}|{_SPACES}"


# llama.cpp reads \p{Lu} and \p{Ll} as \p{L} where it has not rewritten the pattern by hand.
_CASELESS_WORDS = rf"{_LEAD}[\p{{L}}\p{{M}}]+{_ENDINGS}?"


def _caseless(digits: str) -> str:
    return rf"{_CASELESS_WORDS}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern splits the pieces that the one before it left."""

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    ignore_merges: bool


def _pre(names: str, *patterns: str, ignore_merges: bool = False) -> PreTokenizer:
    return PreTokenizer(tuple(names.split()), patterns, ignore_merges)


PRE_TOKENIZERS = (
    _pre(
        "gpt-2 phi-2 mpt olmo jais jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe "
        "gigachat a.x-4.0 mellum modern-bert exaone4 trillion granite-docling",
        _GPT2,
    ),
    _pre("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", _DIGIT, _GPT2),
    _pre(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 glm4 glm5",
        _gpt4(_THREE_DIGITS),
        ignore_merges=True,
    ),
    _pre("dbrx smaug-bpe chatglm-bpe", _gpt4(_THREE_DIGITS)),
    _pre(
        "qwen2 stablelm2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez hunyuan solar-open grok-2 "
        "bailingmoe bailingmoe2 llada-moe",
        _gpt4(_DIGIT),
    ),
    _pre("falcon", r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    _pre("default", r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    _pre("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT),
    _pre(
        "deepseek-llm",
        *(r"[\r\n]", r"\s?\p{LC}+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+\z", _EASTERN, r"\p{N}+"),
    ),
    _pre("deepseek-v3 hunyuan-dense joyai-llm hy_v4", _THREE_DIGITS, _HAN_KANA, _DEEPSEEK),
    _pre("tekken pixtral", _cased(_DIGIT, endings=""), ignore_merges=True),
    _pre("gpt-4o llama4 kanana2 talkie minimax-m2", _cased(_THREE_DIGITS)),
    _pre("bloom poro-chat gpt3-finnish", _PHRASES),
    _pre("viking", _PHRASES, _DIGIT),
    _pre(
        "chameleon",
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
    ),
    _pre("superbpe", r"\p{N}+", _THOUSANDS),
    _pre("seed-coder", _gpt4(_DIGIT, symbols=_SYMBOLS)),
    _pre("kimi-k2", r"\p{Han}+|" + _cased(_THREE_DIGITS, but=r"\p{Han}", after=r"[\r\n]*")),
    _pre(
        "afmoe",
        _THOUSANDS,
        r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]+",
        _DEEPSEEK,
    ),
    _pre(
        "youtu",
        rf"\p{{Hangul}}+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{_HAN_KANA}",
        _caseless(_DIGIT),
        ignore_merges=True,
    ),
    _pre("exaone-moe", _gpt4(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _SYMBOLS + r"[\r\n/]?")),
    _pre("qwen35", _gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    _pre("tiny_aya cohere2moe", _THOUSANDS, _caseless(_THREE_DIGITS)),
    _pre("jais-2", _gpt4(_THREE_DIGITS, spaces=r"\s*[\r\n]+|" + _SPACES_IN_POWERS)),
    _pre("granite-embed-multi-97m inkling2", _cased(_THREE_DIGITS), ignore_merges=True),
    _pre("minicpm5", _THREE_DIGITS, _gpt4(r"\p{N}+"), ignore_merges=True),
    _pre("laguna", r"[^\n]+|\n+", _gpt4(_DIGIT)),
    _pre("k2-horizon", _gpt4(_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+")),
    _pre("ufakzeka", _gpt4(_DIGIT).removeprefix(_ENDINGS + "|")),
    _pre("tekken-num3", _cased(_THOUSANDS, endings=""), ignore_merges=True),
    _pre("spark2_5", _THREE_DIGITS, _HAN_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT),
    _pre("flint", _THREE_DIGITS, _HAN_KANA, rf"{_CASELESS_WORDS}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"),
    _pre("zonos3", r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
)

BY_NAME = {name: pre for pre in PRE_TOKENIZERS for name in pre.names}
GPT2_PATTERN = _GPT2
