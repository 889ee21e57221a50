"""The source's own byte-level vocabulary under other splitting rules, for experiments.

This is never the judge. It shows whether a rule of llama.cpp's is all that a difference comes from.
"""

import re
from collections.abc import Callable, Sequence

import tokenizers

from ...convert.vocab.pre_tokenizers import PreTokenizer
from ...core.tokenizer import Definition, Ids
from ...text.engines.fast import Step, assemble, library_token
from ...text.engines.ranks import BYTES_ONLY, split_step


class RebuiltBpe:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in definition.merges)]
        self._model = tokenizers.models.BPE(dict(definition.ids), merges, cache_capacity=0)

    def encoder(
        self, splitters: Sequence[Step], ignore_merges: bool
    ) -> Callable[[Sequence[str], bool], list[Ids]]:
        backend = assemble(self._model, self._definition.normalizers, splitters)
        backend.add_tokens([library_token(token) for token in self._definition.added])

        def encode(texts: Sequence[str], parse_special: bool) -> list[Ids]:
            self._model.ignore_merges = ignore_merges
            backend.encode_special_tokens = not parse_special
            return [row.ids for row in backend.encode_batch_fast(list(texts), add_special_tokens=False)]

        return encode

    def unmerged_tokens(self) -> list[int]:
        """The tokens that merging their own bytes does not lead to."""
        self._model.ignore_merges = False
        added = {token.id for token in self._definition.added}
        split = self._model.tokenize
        return [n for text, n in self._definition.ids.items() if n not in added and len(split(text)) > 1]


def steps_of(pre: PreTokenizer) -> list[Step]:
    return [*map(split_step, pre.patterns), BYTES_ONLY]


def with_ascii_case(steps: Sequence[Step]) -> list[Step]:
    """The same steps where, as in llama.cpp, a letter outside ASCII is of both cases and folds to none."""
    return [
        {**step, "pattern": {"Regex": _ascii_case(step["pattern"]["Regex"])}}
        if "Regex" in step.get("pattern", {})
        else step
        for step in steps
    ]


def _ascii_case(pattern: str) -> str:
    # The long s is the one letter outside ASCII that folds to a letter of an English contraction.
    unfolded = re.sub(r"\(\?i:[^()]*\)", lambda group: f"(?:(?!'?ſ){group[0]})", pattern)
    return unfolded.replace(r"\p{Lu}", r"[\p{L}&&[^a-z]]").replace(r"\p{Ll}", r"[\p{L}&&[^A-Z]]")
