"""A slow tokenizer class that behaves as Kimi K2's does, written as for transformers 4."""

import re
from pathlib import Path

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_IDS = 258
LONGEST_TEXT, LONGEST_RUN = 400_000, 25_000


def pieces(text):
    """The text, cut at every LONGEST_TEXT characters and inside each overlong run."""
    for start in range(0, len(text), LONGEST_TEXT):
        block = text[start : start + LONGEST_TEXT]
        runs = re.finditer(r"\s+|\S+", block)
        cuts = [cut for run in runs for cut in range(run.start() + LONGEST_RUN, run.end(), LONGEST_RUN)]
        yield from (block[a:b] for a, b in zip([0, *cuts], [*cuts, len(block)], strict=True))


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder=None, **options):
        ranks = load_tiktoken_bpe(str(Path(vocab_file)))
        names = {token_id: token.content for token_id, token in (added_tokens_decoder or {}).items()}
        special_ids = range(len(ranks), len(ranks) + SPECIAL_IDS)
        specials = {names.get(n, f"<|reserved_token_{n}|>"): n for n in special_ids}
        self.model = tiktoken.Encoding(
            "test", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=specials
        )
        letters = bytes_to_unicode()
        self.ids = {
            token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()
        } | specials
        self.spellings = {token_id: text for text, token_id in self.ids.items()}
        options.setdefault("additional_special_tokens", ["<|im_end|>"])
        super().__init__(**options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.ids)

    def encode(self, text, **options):
        if options:
            return super().encode(text, **options)
        return [token for piece in pieces(text) for token in self.model.encode(piece, allowed_special="all")]

    def _tokenize(self, text):
        return [self.spellings[token] for token in self.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ids.get(token)

    def _convert_id_to_token(self, index):
        return self.spellings[index]
