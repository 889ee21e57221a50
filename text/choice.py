"""Which of a source's files or classes is the reference for its ids, and why."""

import re
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, replace

from ..core.documents import MAX_DOCUMENT_BYTES, decode_text, read_json, read_text, refuse_lfs_pointer
from ..core.errors import SourceError, UsageError
from ..core.events import warn
from ..core.source import SourceFiles
from ..core.tokenizer import AddedToken
from ..recipes.tokenizer_table import TokenizerTable
from .differences import compare, scores_fit_merges
from .engines.classes import ClassEngine, class_framing, own_class, stock_class
from .engines.engine import Engine, reading
from .engines.fast import FastEngine
from .engines.ranks import RankEngine, read_ranks, tekken_engine
from .engines.sentence_piece import SentencePieceEngine
from .settings import CONFIG, Settings
from .trust import Trust

FAST_FILE = "tokenizer.json"
GZIP = 16 + zlib.MAX_WBITS
MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model", "tiktoken.model")
RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")

# Files that mean nothing without a class, with the class to use where no config names one.
BARE_FILES = {
    ("vocab.json", "merges.txt"): "GPT2Tokenizer",
    ("vocab.txt",): "BertTokenizer",
    ("sentencepiece.bpe.model",): "XLMRobertaTokenizer",
}


@dataclass(frozen=True)
class Choice:
    engine: Engine
    name: str
    notes: tuple[str, ...]
    own_class: ClassEngine | None = None
    framed_by_class: bool = False


def choose_reference(
    files: SourceFiles, settings: Settings, table: TokenizerTable, trust: Trust, stack: ExitStack
) -> Choice:
    """A class lives until `stack` closes."""
    if settings.own_class and table.reference in (None, "class"):
        return _class_or_fast(files, settings, table, trust, stack)
    readers = {
        FAST_FILE: _fast_file,
        "tokenizer.model": _model_file,
        "tekken.json": _tekken_file,
        "class": _bare_files,
    }
    if table.reference is None:
        for read in readers.values():
            choice = read(files, settings, table)
            if choice:
                return choice
        raise SourceError(
            f"{files.label} has no tokenizer: no tokenizer.json, tokenizer.model, tekken.json, vocab.txt, "
            "or vocab.json with merges.txt.",
            "Save the tokenizer that it was trained with into it (tokenizer.save_pretrained). "
            "The base model's "
            "fits only if training added no tokens and kept the template.",
        )
    choice = readers[table.reference](files, settings, table)
    if choice:
        return replace(
            choice, notes=(f"The reference is {choice.name}, as the recipe asks.", *choice.notes[1:])
        )
    raise UsageError(
        f"The recipe's reference is {table.reference}, which {files.label} lacks.", "Fix the recipe."
    )


def _class_or_fast(
    files: SourceFiles, settings: Settings, table: TokenizerTable, trust: Trust, stack: ExitStack
) -> Choice:
    fast = _fast_engine(files, settings)
    engine = stack.enter_context(own_class(files, settings, trust, fast))
    name = engine.name
    if fast is None:
        reason = f"the source has no {FAST_FILE}"
    elif table.reference:
        reason = "the recipe asks for it"
    elif loss := compare(engine, fast):
        reason = f"the fast conversion {loss}"
    elif engine.framing != fast.framing:
        reason = "the fast conversion frames a text differently"
    else:
        note = f"The reference is {FAST_FILE}, which agrees with the class {name} on every probe."
        return Choice(fast, FAST_FILE, (note,), engine)
    return Choice(engine, name, (f"The reference is the repository's class {name}: {reason}.",), engine)


def _fast_engine(files: SourceFiles, settings: Settings) -> FastEngine | None:
    if FAST_FILE in files.sizes:
        return FastEngine(read_text(files, FAST_FILE), FAST_FILE, settings)
    # The largest are often kept packed, to get under a host's limit on file size.
    packed = f"{FAST_FILE}.gz"
    if packed not in files.sizes:
        return None
    with reading(packed):
        unpacker = zlib.decompressobj(GZIP)
        data = unpacker.decompress(files.read(packed, 0, MAX_DOCUMENT_BYTES), MAX_DOCUMENT_BYTES)
        if not unpacker.eof:
            raise ValueError(f"it is cut short, or unpacks to over {MAX_DOCUMENT_BYTES:,} bytes")
    return FastEngine(decode_text(data, packed), packed, settings)


def _fast_file(files: SourceFiles, settings: Settings, _: TokenizerTable) -> Choice | None:
    engine = _fast_engine(files, settings)
    if engine is None:
        return None
    notes = [f"The reference is {FAST_FILE}, the model's own file."]
    definition = engine.definition
    stale = [t.text for t in settings.declared if definition.ids.get(t.text) != t.id]
    if stale:
        notes.append(f"The config gives {stale[0]!r} another id than {FAST_FILE} does; {FAST_FILE} wins.")
    name = _model_name(files)
    if name and definition.kind in ("spm_bpe", "unigram"):
        try:
            other = SentencePieceEngine(files.read(name), name, definition.added)
        except SourceError:
            return Choice(engine, FAST_FILE, (*notes, f"{name} cannot be read, and was not needed."))
        loss = compare(engine, other)
        if loss:
            notes.append(f"The source disagrees with itself: {name} {loss}.")
        if scores_fit_merges(other.definition, definition):
            engine.definition = replace(definition, scores=other.definition.scores)
    return Choice(engine, FAST_FILE, tuple(notes))


def _model_name(files: SourceFiles) -> str | None:
    rank_files = [name for name in files.sizes if name.endswith(".tiktoken") and "/" not in name]
    return next((name for name in (*MODEL_FILES, *rank_files) if name in files.sizes), None)


def _model_file(files: SourceFiles, settings: Settings, table: TokenizerTable) -> Choice | None:
    name = _model_name(files)
    if name is None:
        return None
    data = files.read(name)
    refuse_lfs_pointer(name, data)
    if RANK_LINE.match(data):
        return _rank_file(files, settings, table, name)
    engine = SentencePieceEngine(data, name, settings.declared)
    ids = engine.definition.ids
    declared = {token.text for token in settings.declared}
    if any(text not in ids for text in settings.markup):
        return _through_class(files, settings, "LlamaTokenizer", f"{CONFIG} names tokens that {name} lacks")
    markup = [AddedToken(ids[text], text, special=True) for text in settings.markup if text not in declared]
    engine = SentencePieceEngine(data, name, [*settings.declared, *markup])
    notes = [f"The reference is {name}, the model's own file."]
    framing = class_framing(files, settings)
    ids = engine.definition.ids
    known = framing and all(text in ids for side in framing for text in side)
    if framing and known:
        engine.framing = (tuple(ids[text] for text in framing[0]), tuple(ids[text] for text in framing[1]))
    if not any(engine.framing) and table.add_bos is None and "add_bos_token" not in settings.config:
        what = (
            "transformers puts no token around a text"
            if known
            else "No class says which tokens go around a text"
        )
        notes.append(
            f"{what}, so the file adds none. If the model was trained with BOS, set tokenizer.add_bos."
        )
        warn(notes[-1])
    return Choice(engine, name, tuple(notes), framed_by_class=bool(known))


def _rank_file(files: SourceFiles, settings: Settings, table: TokenizerTable, name: str) -> Choice | None:
    if table.pattern is None:
        if "tekken.json" in files.sizes and table.reference is None:
            return None
        raise SourceError(
            f"{name} is a tiktoken rank file, which does not hold the regex that splits text.",
            "Add the model's tokenizer code or tokenizer.json, or give the regex as pattern in the recipe's "
            "[tokenizer] table.",
        )
    engine = RankEngine(read_ranks(read_text(files, name), name), table.pattern, settings.declared, name)
    return Choice(engine, name, (f"The reference is {name}.", "Its regex comes from the recipe."))


def _tekken_file(files: SourceFiles, _: Settings, __: TokenizerTable) -> Choice | None:
    name = "tekken.json"
    if name not in files.sizes:
        return None
    return Choice(
        tekken_engine(read_json(files, name), name),
        name,
        (f"The reference is {name}, the model's own file.",),
    )


def _bare_files(files: SourceFiles, settings: Settings, _: TokenizerTable) -> Choice | None:
    for names, fallback in BARE_FILES.items():
        if all(name in files.sizes for name in names):
            return _through_class(files, settings, fallback, f"the source has only {' and '.join(names)}")
    return None


def _through_class(files: SourceFiles, settings: Settings, fallback: str, reason: str) -> Choice:
    name, engine = stock_class(files, settings, fallback)
    return Choice(engine, name, (f"The reference is {name} of transformers: {reason}.",))
