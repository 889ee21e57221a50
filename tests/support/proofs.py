"""Running the mapping's proof on a folder, with the transformers that the tests have already imported."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from tokenizers import Tokenizer

from ggufpress.convert.architectures import map_model
from ggufpress.core.source import FolderFiles
from ggufpress.validate.mapping import comparison, proof

PLENTY = 8 << 30


def mapped(folder):
    return map_model(FolderFiles(folder))


def in_this_process():
    """A new child would spend five seconds on importing torch, for each of some eighty proofs."""
    child = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
    return patch.object(comparison, "reference_child", lambda: nullcontext(child))


def prove(folder, scratch, model=None, memory=PLENTY, own_child=False):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    with nullcontext() if own_child else in_this_process():
        return proof.source_outputs(
            model or mapped(folder),
            FolderFiles(folder),
            vocab={},
            encode=lambda text: tokenizer.encode(text).ids,
            scratch=scratch,
            threads=1,
            memory=memory,
        )
