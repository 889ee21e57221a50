"""Every limit that the modules here declare, in the order in which reports list them."""

from . import added_tokens, byte_bpe, chat, older_builds, sentence_piece, server, words
from .definition import RuntimeLimit

CATALOGUE = tuple(
    value
    for module in (byte_bpe, added_tokens, sentence_piece, words, older_builds, chat, server)
    for value in vars(module).values()
    if isinstance(value, RuntimeLimit)
)
