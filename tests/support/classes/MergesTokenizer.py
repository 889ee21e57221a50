"""A slow byte-level class in pure Python, with the attributes that GPT-2's had in transformers 4."""

import json
from pathlib import Path

import regex
from transformers import PreTrainedTokenizer
from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode, get_pairs


class MergesTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "vocab.json", "merges_file": "merges.txt"}

    def __init__(self, vocab_file, merges_file, pattern, **options):
        self.encoder = json.loads(Path(vocab_file).read_text(encoding="utf-8"))
        self.decoder = {token_id: token for token, token_id in self.encoder.items()}
        lines = Path(merges_file).read_text(encoding="utf-8").split("\n")[1:-1]
        self.bpe_ranks = {tuple(line.split(" ")): rank for rank, line in enumerate(lines)}
        self.byte_encoder, self.pat = bytes_to_unicode(), regex.compile(pattern)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.encoder)

    def get_vocab(self):
        return self.encoder | self.added_tokens_encoder

    def _tokenize(self, text):
        return [piece for word in self.pat.findall(text) for piece in self._merge(word.encode())]

    def _merge(self, data):
        pieces = [self.byte_encoder[byte] for byte in data]
        while pairs := get_pairs(pieces) & self.bpe_ranks.keys():
            best = min(pairs, key=self.bpe_ranks.get)
            at = next(n for n in range(len(pieces)) if tuple(pieces[n : n + 2]) == best)
            pieces[at : at + 2] = ["".join(best)]
        return pieces

    def _convert_token_to_id(self, token):
        return self.encoder.get(token)

    def _convert_id_to_token(self, index):
        return self.decoder[index]
