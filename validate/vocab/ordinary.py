"""The texts that count as ordinary use of a model, and whether llama.cpp loses any of them."""

import unicodedata
from collections import Counter
from typing import Literal

from ...core.tokenizer import Ids, Tokenizer
from ...text.samples import NATURAL_FILES, SENTENCES, natural_texts
from ...text.spelling import SPACE_MARK

# What English has beyond ASCII.
LOAN_WORDS = "Zoë’s café in Cádiz — “a naïve idea”, she says — sells piñatas for €5… 🙂"
# A vocabulary that was not made for a language spells it out, with a token or more for each character.
MOST_TOKENS_A_CHARACTER = 0.8


def ordinary_passages(tokenizer: Tokenizer) -> dict[str, list[str]]:
    """By kind: the paragraphs of prose and code, and sentences in the languages that the vocabulary knows."""
    passages = {kind: natural_texts()[kind].strip().split("\n\n") for kind in NATURAL_FILES}
    passages["prose"].append(LOAN_WORDS)
    sentences = list(SENTENCES.values())
    unknown = tokenizer.definition.unknown_id
    passages["prose in other languages"] = [
        sentence
        for sentence, ids in zip(sentences, tokenizer.encode(sentences), strict=True)
        if unknown not in ids and len(ids) <= MOST_TOKENS_A_CHARACTER * len(_letters(sentence, "NFC"))
    ]
    return {kind: texts for kind, texts in passages.items() if texts}


def lost_characters(tokenizer: Tokenizer, expected: Ids, actual: Ids) -> str:
    """Those that the source's ids spell, and the runtime's do not."""

    def spelled(ids: Ids) -> str:
        known = [token for token in ids if token != tokenizer.definition.unknown_id]
        known = [token for token in known if token < len(tokenizer.definition.tokens)]
        return b"".join(map(tokenizer.token_bytes, known)).decode(errors="ignore")

    source = spelled(expected)
    runtime = spelled(actual)
    lost = Counter(_letters(source, "NFKD")) - Counter(_letters(runtime, "NFKD"))
    del lost["#"]  # WordPiece's mark of a word that goes on.
    return "".join(
        dict.fromkeys(each for each in source if not lost.keys().isdisjoint(_letters(each, "NFKD")))
    )


def _letters(text: str, form: Literal["NFC", "NFKD"]) -> str:
    return "".join(unicodedata.normalize(form, text).replace(SPACE_MARK, " ").split())
