"""Keys under which the work on a vocabulary is cached, for sibling models that have the very same one."""

import hashlib
import sys
from importlib.metadata import version

from ...convert.checkpoint.select import config_files
from ...convert.vocab.encoding import TRIGGERS
from ...core.digests import digest_of, file_stamp
from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats import vocab as keys
from ...formats.header import Header, Metadata, encode_entry
from ...runtime.choice import current_runtime
from ...text.tokenizer_files import tokenizer_files
from .pair import VocabSource

LIBRARIES = ("tokenizers", "transformers", "sentencepiece", "tiktoken", "regex")
MODEL_KEYS = ("model_type", "tokenizer_class")


def vocabulary_key(files: SourceFiles, source: VocabSource, architecture: str, size: int) -> str:
    """The model's name, its weights and the rest of its config take no part."""
    names = {*tokenizer_files(files.sizes), *(name for name in files.sizes if name.endswith(".py"))}
    config = read_json(files, "config.json")
    tokenizer = source.tokenizer
    roles = source.roles
    options = source.options
    return digest_of(
        {name: files.digest(name) for name in names - {*config_files(files.sizes)}},
        [config.get(key) for key in MODEL_KEYS],
        [tokenizer.reference, tokenizer.framing, dict(tokenizer.special_ids), dict(tokenizer.templates)],
        [source.table.model_dump(), dict(roles.special_ids), sorted(roles.visible), sorted(roles.in_use)],
        [options.seed, options.corpus, options.chats, options.deep, architecture, size],
        [current_runtime().name, file_stamp(current_runtime().library.stat())],
        [sys.version, *map(version, LIBRARIES)],
    )


def verdict_key(files: SourceFiles, source: VocabSource, metadata: Metadata) -> str:
    """Also holds all that llama.cpp reads of the header. Of the name, that is some words."""
    header = Header(metadata)
    written = hashlib.sha256()
    for key in sorted(key for key in metadata if key.startswith(keys.PREFIX)):
        written.update(encode_entry(key, metadata[key]))
    name = str(header.get(keys.NAME, "")).lower()
    of_source = vocabulary_key(files, source, str(header.get("general.architecture")), 0)
    return digest_of(of_source, written.hexdigest(), TRIGGERS.findall(name))
