"""Correcting the vocabulary in someone else's header, and nothing that is not at fault."""

from collections.abc import Callable

from ...convert.vocab.entries import Entries, vocab_entries
from ...convert.vocab.metadata import vocab_metadata
from ...core.child import ChildFailed
from ...core.errors import SourceError
from ...core.events import step
from ...formats import vocab as keys
from ...formats.header import Header, Metadata, Value
from .entries import array, made_for_another, mismatches
from .judge import Judge
from .outcome import measure, without_avoidable
from .pair import VocabSource
from .search import ARCHITECTURE, Candidate, best_candidate, vocab_loader

LISTS = (keys.TOKENS, keys.TYPES, keys.SCORES, keys.MERGES, keys.CHARSMAP)
STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# Keys that change ids or decoding, and that ggufpress may leave out where another writer has put them in.
OPTIONAL_SWITCHES = tuple(
    keys.PREFIX + name for name in ("metaspace.prepend_scheme", "remove_extra_whitespaces")
)


def repaired_metadata(header: Header, source: VocabSource) -> Metadata:
    """The whole metadata. Keys keep their places, and new ones come last."""
    tokenizer, table, roles = source.tokenizer, source.table, source.roles
    entries = vocab_entries(tokenizer, table, roles, _rows(header))
    reason = made_for_another(header, source, entries)
    if reason:
        raise SourceError(
            f"The file's tensors were not made for this source's vocabulary. {reason}",
            "Name the source that the file was converted from, or convert this one anew.",
        )
    name = str(header.get(keys.NAME, ""))
    with step("Repairing the vocabulary"), vocab_loader(source) as load:
        best = best_candidate(source, entries, str(header.get(ARCHITECTURE, "llama")))
        ours = vocab_metadata(tokenizer, entries, best.encoding, roles, name)
        if not ours[keys.NAME].data:
            del ours[keys.NAME]
        repaired = _take(header.metadata, ours, _stated_faults(header, source, entries, ours))
        return _repair_switches(repaired, ours, lambda metadata: _behaves(load, metadata, source, best))


def _rows(header: Header) -> int:
    embedding = next((tensor for tensor in header.tensors if tensor.name == "token_embd.weight"), None)
    return embedding.shape[0] if embedding else len(array(header, keys.TOKENS))


def _take(metadata: Metadata, ours: Metadata, names: list[str]) -> dict[str, Value]:
    """`metadata` with these keys as in `ours`, which may mean without them."""
    merged = {**metadata, **{key: ours[key] for key in names if key in ours}}
    return {key: value for key, value in merged.items() if key in ours or key not in names}


def _stated_faults(header: Header, source: VocabSource, entries: Entries, ours: Metadata) -> list[str]:
    """The keys that are wrong on their face, without running libllama."""
    faults = [mismatch.key for mismatch in mismatches(header, source, entries)]
    if keys.MODEL in faults or len(array(header, keys.TOKENS)) != len(entries.tokens):
        faults += LISTS
    elif keys.TOKENS in faults or keys.TYPES in faults:
        # The spelling of a token that stands for spaces depends on its type.
        faults += [keys.TOKENS, keys.TYPES] if source.tokenizer.definition.kind == "spm_bpe" else []
    if source.tokenizer.templates:
        faults += [
            key
            for key in {**header.metadata, **ours}
            if key.startswith(keys.TEMPLATE) and not _same_template(header, ours, key)
        ]
    stated = source.roles.metadata
    return faults + [key for key in stated if key in header.metadata or key.startswith("tokenizer.")]


def _same_template(header: Header, ours: Metadata, key: str) -> bool:
    found = header.get(key)
    wanted = Header(ours).get(key)
    # The list of template names has no order.
    if isinstance(found, tuple) and isinstance(wanted, tuple):
        return set(found) == set(wanted)
    return bool(found == wanted)


def _repair_switches(
    metadata: Metadata, ours: Metadata, behaves: Callable[[Metadata], bool]
) -> dict[str, Value]:
    """Take all of our switches, then give back each one that the file behaves as well without."""
    if behaves(metadata):
        return dict(metadata)
    switches = [key for key in (*ours, *OPTIONAL_SWITCHES) if key == keys.NAME or key.startswith(keys.PREFIX)]
    needed = [key for key in dict.fromkeys(switches) if metadata.get(key) != ours.get(key)]
    if not behaves(_take(metadata, ours, needed)):
        return _take(metadata, ours, needed)
    for key in list(needed):
        fewer = [other for other in needed if other != key]
        if fewer and behaves(_take(metadata, ours, fewer)):
            needed = fewer
    return _take(metadata, ours, needed)


def _behaves(
    load: Callable[[Metadata], Judge], metadata: Metadata, source: VocabSource, best: Candidate
) -> bool:
    """Whether a file of these keys would pass, or where none can, fare as well as the best."""
    read = {
        key: value
        for key, value in metadata.items()
        if key in (ARCHITECTURE, keys.NAME) or key.startswith(keys.PREFIX)
    }
    try:
        judge = load(read)
        outcome = without_avoidable(measure(judge, source.options, brief=True), best.outcome)
    except ChildFailed:
        return False
    loaded = judge.pair.loaded
    roles_hold = all(
        token in loaded.stop_ids if role in STOP_ROLES else loaded.special_ids.get(role) == token
        for role, token in source.roles.special_ids.items()
    )
    return roles_hold and (not outcome.faults or (not best.passed and outcome.rank <= best.rank))
