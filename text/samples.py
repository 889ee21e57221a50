"""Texts to compare tokenizers on: ordinary ones, and seeded hard ones."""

import json
import random
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files

_FOLDER = files(__package__) / "texts"

SENTENCES: dict[str, str] = json.loads((_FOLDER / "sentences.json").read_text(encoding="utf-8"))
NATURAL_FILES = {
    "prose": "prose.txt", "Markdown": "markdown.txt", "Python": "python.txt", "C": "c.txt",
    "C++": "cpp.txt", "JavaScript": "javascript.txt", "Rust": "rust.txt",
}  # fmt: skip

WORDS = ("I", "an", "of", "Paris", "river", "OK", "b2", "7", "90", ",", "?", ")", "ñ", "東京", "нет", "")
SPACES = (" ", " ", " ", "  ", "   ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", " \n")
WIDE_SPACES = "\x85\xa0\u1680\u2002\u2007\u200a\u2028\u2029\u202f\u205f\u3000▁"
INVISIBLE = (
    "".join(map(chr, range(32)))
    + "\x7f\x81\x9b\xad\u061c\u200b\u200c\u200d\u200f\u2066\ufeff\ufffd\uf8ff\U000e0041"
)
EMOJI = (
    "🙂", "🎉", "🐍", "👋🏿", "☀\ufe0f", "🧑\u200d🚀", "👩\u200d👩\u200d👦",
    "🇧🇷", "#\ufe0f\u20e3", "🫠", "®", "€", "∞", "✔", "°",
)  # fmt: skip
STEMS = (
    "it",
    "You",
    "CAN",
    "won",
    "",
    "macOS",
    "JSONParser",
    "eBay",
    "DÉJÀ",
    "ÅsaÖ",
    "ЮниКод",
    "ΣΟΦΟΣ",
    "ǈ",
    "ß",
    "İZ",
)
ENDINGS = (
    "s",
    "S",
    "t",
    "T",
    "re",
    "rE",
    "ve",
    "VE",
    "m",
    "M",
    "ll",
    "Ll",
    "d",
    "D",
    "ſ",
    "tis",
    "Clock",
    "",
)
DIGITS = (*[string.digits] * 6, "۰۱۲۳۴۵", "०१२३४५", "４５６７", "¼³Ⅸ⑤0")
COMPATIBLE = "\u2126\u212a\u212b\ufb03\uff28\uff8a\uff9f\u0959\uf9dc\u0387\u2160\u33a1\u1112\u1161\u11ab"

# Latin to CJK; the rest of the first plane; historic and recent scripts; symbols; Han extensions.
CODE_POINTS = (
    (0xA1, 0x530), (0x530, 0x2000), (0x2000, 0x3400), (0x3400, 0xD800), (0xF900, 0x10000),
    (0x10000, 0x12000), (0x16000, 0x17000), (0x1C000, 0x1FC00), (0x20000, 0x33500),
)  # fmt: skip
TOKENS_IN_FULL = 60
TOKENS_A_TEXT = 8


@cache
def natural_texts() -> dict[str, str]:
    """Ordinary writing and code, by kind."""
    texts = {kind: (_FOLDER / name).read_text(encoding="utf-8") for kind, name in NATURAL_FILES.items()}
    return texts | {"prose in other languages": "\n\n".join(SENTENCES.values())}


@cache
def hard_texts(seed: int) -> tuple[str, ...]:
    """Over 3,000 different texts, the same on every version of Python."""
    dice = Dice(seed)
    texts = dict.fromkeys([*SENTENCES.values(), *_fixed_texts()])
    for count, make in _makers(dice):
        goal = len(texts) + count
        while len(texts) < goal:
            texts[make()] = None
    return tuple(texts)


def beside_tokens(spellings: Sequence[str], seed: int) -> list[str]:
    """Every token among words and white space. Of a numbered series, only one gets all the contexts."""
    dice = Dice(seed)
    shapes = {text.translate(dict.fromkeys(b"0123456789")): text for text in reversed(spellings)}
    chosen = sorted(shapes.values())
    chosen = dice.sample(chosen, min(len(chosen), TOKENS_IN_FULL))
    forms = ("@", "@@", "so@then", "so @ then", "@\nuser", "so\n@\n\n", "\t@  x", "so\xa0@\u3000x")
    texts = [form.replace("@", token) for token in chosen for form in forms]
    texts += [dice.mix([*dice.choices(chosen, k=8), *WORDS, *SPACES], 2, 6) for _ in range(150) if chosen]
    for start in range(0, len(spellings), TOKENS_A_TEXT):
        texts.append(
            "".join(
                token + dice.choice(("b", " b ", "\nb", "b\n"))
                for token in spellings[start : start + TOKENS_A_TEXT]
            )
        )
    return texts


class Dice(random.Random):
    def mix(self, pool: Sequence[str], least: int, most: int) -> str:
        return "".join(self.choices(pool, k=self.randint(least, most)))

    def cut(self, text: str, longest: int) -> str:
        start = self.randrange(len(text))
        return text[start : start + self.randint(2, longest)]


def _fixed_texts() -> Iterator[str]:
    yield ""
    for mark in (*INVISIBLE, *WIDE_SPACES, *COMPATIBLE):
        yield from (mark, f"to{mark}be", f"to {mark}{mark} be\n")
    for mark in string.punctuation:
        yield from (f"f{mark}\n{mark}g", f" {mark}x {mark} 1{mark}2{mark}{mark}\n\n/y")
    for unit in (" ", "\n", "\t", "\r\n", "o", "O", "0", "_", "*", "!", "ha", "語", "🙂", " 1", "ü"):
        yield from (f"a{unit * count}z" for count in (4, 9, 25, 64, 120, 520))


def _makers(dice: Dice) -> list[tuple[int, Callable[[], str]]]:
    sentences = list(SENTENCES.values())
    cased = [text for text in sentences if text != text.upper()]
    natural = [text for kind, text in natural_texts().items() if kind in NATURAL_FILES]
    marks = [chr(code) for code in (*range(0x300, 0x330), 0x93C, 0x94D, 0x3099, 0x20D7)]

    def phrase() -> str:
        return dice.cut(dice.choice(sentences), 30)

    def number() -> str:
        return dice.mix(("", " ", "  ", "£", "+", "x", "\n", ".", ",", ":"), 1, 2) + dice.mix(
            dice.choice(DIGITS), 1, 11
        )

    def contraction() -> str:
        return dice.choice(STEMS) + dice.choice(("'", "'", "’", " '", "")) + dice.choice(ENDINGS)

    def character() -> str:
        return chr(dice.randrange(*dice.choice(CODE_POINTS))) + dice.choice(
            ("", "", " ", "e", "'t", "42", ",b")
        )

    return [
        (400, lambda: phrase() + dice.choice(("", " ", "\n")) + dice.choice(("", phrase()))),
        (400, lambda: dice.cut(dice.choice(natural), 80)),
        (250, lambda: "".join(number() for _ in range(dice.randint(1, 3)))),
        (250, lambda: dice.mix((*SPACES, *SPACES, *WORDS), 1, 8)),
        (100, lambda: dice.mix((*SPACES, *WIDE_SPACES, *WORDS), 2, 6)),
        (200, lambda: dice.mix((*string.punctuation, *SPACES, *WORDS), 2, 8)),
        (250, lambda: " ".join(contraction() for _ in range(dice.randint(1, 2)))),
        (120, lambda: dice.mix((*EMOJI, *EMOJI, *WORDS, " ", " "), 1, 5)),
        (120, lambda: dice.choice((str.upper, str.title))(dice.cut(dice.choice(cased), 30))),
        (120, lambda: unicodedata.normalize("NFD", phrase())),
        (80, lambda: dice.mix("uiEc 2-", 1, 2) + dice.mix(marks, 1, 3) + dice.choice(WORDS)),
        (450, lambda: "".join(character() for _ in range(dice.randint(1, 4)))),
    ]
