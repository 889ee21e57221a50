"""The vocabulary of a GGUF source, with what its chats need changed, and nothing else."""

from dataclasses import replace

from gguf import TokenType

from ...formats import vocab as keys
from ...formats.header import Header, string, u32
from ...formats.vocab import TokenRoles, VocabChoice, id_key
from .encoding import TRIGGERS, name_for

COPIED = ("tokenizer.", keys.OWN_PREFIX, "ggufpress.chat.")


def copied_vocab(header: Header, roles: TokenRoles, name: str) -> VocabChoice:
    metadata = {
        key: value
        for key, value in header.metadata.items()
        if key.startswith(COPIED) and not (key.startswith(keys.TEMPLATE) and keys.TEMPLATE in roles.metadata)
    }
    metadata |= {id_key(role): u32(token) for role, token in roles.special_ids.items()}
    if roles.visible and keys.TYPES in metadata:
        types = list(metadata[keys.TYPES].data)
        for token in roles.visible:
            types[token] = int(TokenType.USER_DEFINED)
        metadata[keys.TYPES] = replace(metadata[keys.TYPES], data=tuple(types))
    # Words in the name decide whether llama.cpp strips white space beside special tokens.
    old_name = str(header.get(keys.NAME, ""))
    written = old_name if TRIGGERS.search(old_name) else name_for(name, "")
    return VocabChoice({keys.NAME: string(written), **metadata, **roles.metadata})
