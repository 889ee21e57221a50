"""Running the mapping's proof on a folder, with the transformers that the tests have already imported."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from tokenizers import Tokenizer

from ggufpress.convert.mapping.families import map_model
from ggufpress.core import parent
from ggufpress.core.source import FolderFiles
from ggufpress.pipeline.fine_tune import as_trained
from ggufpress.reference import checkpoint
from support.gate import PLENTY, checks_of, subject_of, tokenizer_of


def files_of(folder):
    return as_trained(FolderFiles(folder), folder, None).files


def mapped(folder):
    return map_model(files_of(folder))


def in_this_process():
    """Each child would import its model's classes anew."""

    @contextmanager
    def child(*_, answer, **__):
        with patch.object(parent, "exchange", answer):
            yield SimpleNamespace(call=lambda function, *arguments: function(*arguments))

    return patch.object(checkpoint, "Child", child)


def prove(folder, scratch, model=None, memory=PLENTY, own_child=False, name="source_outputs"):
    tokenizer = Tokenizer.from_file(str(files_of(folder).fetch("tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    ids_alone = tokenizer_of(lambda text: tokenizer.encode(text).ids, tokenizer.get_added_tokens_decoder())
    subject = subject_of(
        ids_alone, scratch, files=files_of(folder), model=model or mapped(folder), memory=memory
    )
    with nullcontext() if own_child else in_this_process():
        return checks_of(subject, "mapping")[name]
