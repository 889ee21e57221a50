"""Tokenizers for tests, and the way from a folder to a judged file without tensors."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import Header, encode_header, string
from ggufpress.formats.vocab import TokenRoles
from ggufpress.recipes.tokenizer_table import TokenizerTable
from ggufpress.text.load import open_tokenizer
from ggufpress.text.settings import read_settings
from ggufpress.text.trust import Trust
from ggufpress.validate.gate import BEFORE_WEIGHTS
from ggufpress.validate.vocab.choose import choose_vocab
from ggufpress.validate.vocab.pair import VocabSource
from ggufpress.validate.vocab.probes import ProbeOptions
from ggufpress.validate.vocab.repair import repaired_metadata
from support.gate import checks_of, subject_of

CLASSES = Path(__file__).with_name("classes")
VECTOR_SEPARATOR = "\n__ggml_vocab_test__\n"


@dataclass
class Vocab:
    """An open tokenizer with all that choosing and judging need. Files go to `scratch`."""

    tokenizer: object
    table: TokenizerTable
    scratch: Path
    roles: TokenRoles = field(default_factory=TokenRoles)
    options: ProbeOptions = field(default_factory=ProbeOptions)

    @property
    def source(self):
        return VocabSource(self.tokenizer, self.table, self.roles, self.options)

    def choose(self, name="model", rows=None, vocab_only=False):
        facts = {"name": name, "architecture": "llama", "rows": rows, "vocab_only": vocab_only}
        return choose_vocab(self.source, **facts)

    def write(self, metadata):
        path = self.scratch / "vocab.gguf"
        path.write_bytes(encode_header(header_of(metadata)))
        return path

    def check(self, metadata, roles=None):
        """With the source's whole `roles`, chats are judged too."""
        subject = subject_of(
            self.tokenizer,
            self.scratch,
            recipe={"tokenizer": self.table},
            roles=roles or SimpleNamespace(tokens=self.roles),
            probes=self.options,
            path=self.write(metadata),
        )
        return checks_of(subject, *BEFORE_WEIGHTS if roles else ["vocabulary"])

    def repair(self, metadata):
        return repaired_metadata(header_of(metadata), self.source)


def header_of(metadata):
    return Header({"general.architecture": string("llama"), **metadata})


@contextmanager
def open_vocab(folder, scratch, trusted=False, **table):
    table = TokenizerTable(**table)
    with open_tokenizer(FolderFiles(folder), table, Trust(everything=trusted)) as tokenizer:
        yield Vocab(tokenizer, table, scratch)


def failures(checks):
    return {name: check for name, check in checks.items() if check.status == "failed"}


def limits_of(checks):
    return {limit.name: limit for check in checks.values() for limit in check.limits}


def edit_json(path, **changes):
    document = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(document | changes))


def copy_with_class(folder, copy):
    """A writable copy. If it names a class that it lacks, it gets ours of that name; returns whether so."""
    copy.mkdir(parents=True)
    for path in filter(Path.is_file, folder.iterdir()):
        shutil.copyfile(path, copy / path.name)
    module, _, name = (read_settings(FolderFiles(copy)).own_class or "").rpartition(".")
    lent = (
        module.isidentifier() and not (copy / f"{module}.py").exists() and (CLASSES / f"{name}.py").exists()
    )
    if lent:
        shutil.copyfile(CLASSES / f"{name}.py", copy / f"{module}.py")
    return lent


def llama_cpp_vectors(tree, name):
    """The texts and ids that llama.cpp tests its own vocabulary of this name with."""
    stem = tree / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().split(VECTOR_SEPARATOR)[:-1]
    rows = Path(f"{stem}.out").read_text().splitlines()
    return texts, [[int(token) for token in row.split()] for row in rows]
