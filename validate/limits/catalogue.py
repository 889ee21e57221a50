"""Every limit that the modules here declare, in the order in which reports list them."""

from typing import get_args

from ...formats.mapped import SettingName
from . import added_tokens, byte_bpe, chat, jobs, older_builds, sentence_piece, server, words
from .definition import RuntimeLimit

CATALOGUE = tuple(
    value
    for module in (byte_bpe, added_tokens, sentence_piece, words, older_builds, chat, server, jobs)
    for value in vars(module).values()
    if isinstance(value, RuntimeLimit)
)
LIMIT_NAMES: tuple[str, ...] = (*(limit.name for limit in CATALOGUE), *get_args(SettingName))
