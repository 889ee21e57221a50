"""How vocabularies spell bytes and spaces."""

import re

from ..core.tokenizer import Definition

SPACE_MARK = "▁"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# GPT-2's alphabet: a printable Latin-1 byte stands for itself, and the others follow from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_LETTERS = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + n) for n, b in enumerate(_HIDDEN)}
_LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def spell_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(BYTE_LETTERS)


def piece_bytes(definition: Definition, piece: str) -> bytes:
    """What a token of the vocabulary adds to a text in its middle."""
    if definition.kind == "byte_bpe":
        try:
            return bytes([_LETTER_BYTES[letter] for letter in piece])
        except KeyError:
            return piece.encode()
    if definition.kind == "wordpiece":
        rest = piece.removeprefix(definition.subword_prefix)
        return (rest if rest and rest != piece else f" {piece}").encode()
    byte = BYTE_TOKEN.fullmatch(piece)
    if byte:
        return bytes.fromhex(byte[1])
    return piece.replace(SPACE_MARK, " ").encode()
