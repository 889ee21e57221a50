"""A source's own regexes are tried in a child first, since nothing can interrupt one that runs here."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from ...core.cache import remembered
from ...core.child import Child, ChildFailed
from ...core.errors import SourceError
from ..samples import hard_texts, natural_texts

SECONDS, MEMORY_BYTES = 20, 1 << 30
RUN_LENGTH = 1000
ADVICE = "Such a regex backtracks too much. Restore the file from its origin."


def try_regexes(steps: Sequence[Mapping[str, Any]], name: str) -> None:
    patterns = [step["pattern"]["Regex"] for step in steps if "Regex" in step.get("pattern", {})]
    if patterns:
        remembered(["regex trial", patterns, tokenizers.__version__], lambda: _try_in_child(patterns, name))


def _try_in_child(patterns: Sequence[str], name: str) -> None:
    runs = (unit * RUN_LENGTH + end for unit in ("a", "A", "1", " ", "\n", "ab ", ".", "語") for end in "!a")
    texts = [*natural_texts().values(), *hard_texts(0), *runs]
    try:
        with Child("Its regex", memory=MEMORY_BYTES) as child:
            child.call_within(SECONDS, split_all, patterns, texts)
    except ChildFailed as failure:
        raise SourceError(f"{name} is not a usable tokenizer. {failure.cause:.300}", ADVICE) from None


def split_all(patterns: Sequence[str], texts: Sequence[str]) -> None:
    for pattern in patterns:
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated").pre_tokenize_str
        for text in texts:
            split(text)
