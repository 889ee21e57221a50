"""A vocabulary is probed once. This check ties each written file to the one that was probed."""

import hashlib

from ..convert.vocab.encoding import TRIGGERS
from ..core.digests import digest_of
from ..formats.header import Metadata, encode_entry, string
from ..formats.header_reader import read_header
from ..formats.output import Output
from ..formats.report import Check

NAME = "same_vocabulary"
PREFIXES = ("tokenizer.", "ggufpress.")
# llama.cpp reads these to decide which tokens strip whitespace.
NAMES = ("general.name", "general.architecture")


def vocabulary_keys(metadata: Metadata) -> Metadata:
    """Every key that bears on token ids, chats or stopping."""
    return {
        key: value
        for key, value in metadata.items()
        if key in NAMES or (key.startswith(PREFIXES) and not key.startswith("ggufpress.source."))
    }


def vocabulary_digest(metadata: Metadata) -> str:
    """Equal for two files that libllama tokenizes alike, whatever each is called."""
    keys = dict(vocabulary_keys(metadata))
    name = str(keys.pop("general.name", string("")).data).lower()
    entries = b"".join(encode_entry(key, keys[key]) for key in sorted(keys))
    return digest_of(hashlib.sha256(entries).hexdigest(), TRIGGERS.findall(name))


def check_same_vocabulary(output: Output, probed: Metadata) -> Check:
    written, probed = vocabulary_keys(read_header(output.paths[0]).metadata), vocabulary_keys(probed)
    if wrong := sorted(key for key in {*written, *probed} if written.get(key) != probed.get(key)):
        summary = f"These keys differ from the vocabulary that was probed: {', '.join(wrong)}."
        return Check(name=NAME, status="failed", summary=summary, files=output.names, effect="text")
    summary = f"All {len(probed)} tokenizer keys equal those that were probed."
    return Check(name=NAME, status="passed", summary=summary, files=output.names)
