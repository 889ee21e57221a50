"""A tokenizer class of transformers or of the repository, run in a child process."""

import ast
import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...core.cache import remembered
from ...core.child import Child, ChildFailed
from ...core.documents import read_text, refuse_lfs_pointer
from ...core.errors import SourceError
from ...core.files import scratch_folder, write_file
from ...core.overlay import OverlaidFiles
from ...core.source import SourceFiles
from ...core.tokenizer import Ids
from ..added import any_of
from ..settings import Settings, added_token
from ..tokenizer_files import tokenizer_files
from ..trust import Trust
from . import class_child
from .engine import Engine, framing_of, reading
from .fast import FastEngine
from .ranks import RankEngine

SECONDS_A_CALL = 120
TEXTS_A_CALL = 2000
OFFLINE = {"HF_HUB_OFFLINE": "1", "TIKTOKEN_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"}
WITHOUT_CODE = (
    'If tokenizer.json is right without it, set reference = "tokenizer.json" in the recipe\'s '
    '[tokenizer] table. For a tiktoken rank file, set reference = "tokenizer.model" and give its pattern.'
)


class ClassEngine:
    """Ids come from the class. The rest comes from `inner`, an engine made of the class's own parts."""

    def __init__(self, child: Child, name: str, loaded: Mapping[str, Any], inner: Engine) -> None:
        self.name = name
        self._child, self._inner = child, inner
        self.definition = inner.definition
        self.framing = framing_of(loaded["empty"], loaded["sample"])
        self.overrides_chat = bool(loaded["overrides_chat"])
        self._markup = any_of(token.text for token in self.definition.added if token.special)

    def encode(self, texts: Sequence[str], parse_special: bool) -> list[Ids]:
        before, after = map(len, self.framing)
        rows = [ids[before : len(ids) - after] for ids in self._ask(class_child.encode, texts)]
        if not parse_special:
            # Classes that override `encode` have no common way to leave special tokens unparsed.
            places = [n for n, text in enumerate(texts) if self._markup.search(text)]
            for place, ids in zip(places, self._inner.encode([texts[n] for n in places], False), strict=True):
                rows[place] = ids
        return rows

    def encode_bare(self, texts: Sequence[str]) -> list[Ids]:
        return self._inner.encode_bare(texts)

    def decode(self, batch: Sequence[Sequence[int]]) -> list[str]:
        return self._inner.decode(batch)

    def render(self, chats: Sequence[Mapping[str, Any]]) -> list[str | None]:
        return self._ask(class_child.render, chats)

    def _ask(self, function: Any, items: Sequence[Any]) -> list[Any]:
        shares = (list(items[start : start + TEXTS_A_CALL]) for start in range(0, len(items), TEXTS_A_CALL))
        with _blaming_the_class():
            return [
                row for share in shares for row in self._child.call_within(SECONDS_A_CALL, function, share)
            ]


@contextmanager
def own_class(
    files: SourceFiles, settings: Settings, trust: Trust, fast: FastEngine | None
) -> Iterator[ClassEngine]:
    """The class that `auto_map` names. `fast` lends a vocabulary to a class that shows none."""
    target = settings.own_class or ""
    module, _, name = target.rpartition("--")[2].rpartition(".")
    code = code_files(files, module, target)
    trust.require(files, code, f"its tokenizer, {name}")
    with scratch_folder() as folder, Child(f"The class {name}", untrusted=True, env=OFFLINE) as child:
        _copy_files(files, code, folder)
        with _blaming_the_class():
            if not any("torch" in read_text(files, name) for name in code):
                child.call(class_child.hide_torch)
            loaded = child.call_within(SECONDS_A_CALL, class_child.load_own, str(folder), module, name)
        with reading(f"The class {name}"):
            engine = ClassEngine(child, name, loaded, _inner_engine(loaded, name, settings, fast))
        yield engine


def stock_class(files: SourceFiles, settings: Settings, fallback: str) -> tuple[str, FastEngine]:
    """What the class of transformers that the config names makes of bare vocabulary files, and its name."""
    model_type = str(settings.model.get("model_type", ""))
    with scratch_folder() as folder, Child("transformers", env=OFFLINE) as child:
        _copy_files(files, (), folder)
        try:
            name, text = child.call(
                class_child.load_stock, str(folder), settings.class_name, model_type, fallback
            )
        except ChildFailed as failure:
            raise SourceError(failure.cause, "Restore the tokenizer's files from their origin.") from None
    return name, FastEngine(text, name, settings)


def class_framing(
    files: SourceFiles, settings: Settings, *, with_fast_file: bool = False
) -> tuple[list[str], list[str]] | None:
    """What the class of transformers puts around a text. None if no class loads."""
    names = [name for name in tokenizer_files(files.sizes) if with_fast_file or name != "tokenizer.json"]
    inputs = ["framing", {name: files.digest(name) for name in names}, version("transformers")]
    try:
        before, after = remembered(inputs, lambda: _ask_for_framing(files, names, settings))
    except ChildFailed:
        return None
    return before, after


def _ask_for_framing(files: SourceFiles, names: list[str], settings: Settings) -> Any:
    model_type = str(settings.model.get("model_type", ""))
    with scratch_folder() as folder, Child("transformers", env=OFFLINE) as child:
        _copy_files(OverlaidFiles(files.label, {name: (files, name) for name in names}), (), folder)
        return child.call_within(
            SECONDS_A_CALL, class_child.stock_framing, str(folder), settings.class_name, model_type
        )


@contextmanager
def _blaming_the_class() -> Iterator[None]:
    try:
        yield
    except ChildFailed as failure:
        raise SourceError(
            failure.cause, f"Fix the class, or install what it imports. {WITHOUT_CODE}"
        ) from None


def code_files(files: SourceFiles, module: str, target: str) -> list[str]:
    """The module and all that it imports from the repository, found without running it."""
    names = [f"{module}.py"]
    if not module.isidentifier() or names[0] not in files.sizes:
        raise SourceError(
            f"auto_map names the class {target}, but {files.label} has no file {names[0]}.",
            f"Copy that file from the model's repository, and pass --trust-remote-code. {WITHOUT_CODE}",
        )
    for name in names:
        with reading(name):
            tree = ast.parse(read_text(files, name))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                siblings = [
                    f"{m}.py" for m in ([node.module] if node.module else [a.name for a in node.names])
                ]
                names += [sibling for sibling in siblings if sibling in files.sizes and sibling not in names]
    return sorted(names)


def _copy_files(files: SourceFiles, code: Sequence[str], folder: Path) -> None:
    """The class sees no other code than `code`, so it cannot import what nobody trusted."""
    for name in (*code, *(name for name in tokenizer_files(files.sizes) if not name.endswith(".py"))):
        data = (
            read_text(files, name).encode()
            if name.endswith((".json", ".txt", ".jinja"))
            else files.read(name)
        )
        refuse_lfs_pointer(name, data)
        (folder / name).parent.mkdir(exist_ok=True)
        write_file(folder / name, data)


def _inner_engine(
    loaded: Mapping[str, Any], name: str, settings: Settings, fast: FastEngine | None
) -> Engine:
    added = [added_token(fields["id"], fields) for fields in loaded["added"]]
    if "ranks" in loaded:
        ranks = {bytes.fromhex(token): rank for token, rank in loaded["ranks"].items()}
        # tiktoken calls them all special, and only the config knows which are tags to be printed.
        printed = {token.text for token in settings.declared if not token.special}
        added = [replace(token, special=token.special and token.text not in printed) for token in added]
        return RankEngine(ranks, loaded["pattern"], added, name)
    if "proto" in loaded:
        from .sentence_piece import SentencePieceEngine

        return SentencePieceEngine(base64.b64decode(loaded["proto"]), name, added)
    if "json" in loaded:
        return FastEngine(loaded["json"], name)
    if fast:
        return fast
    raise SourceError(
        f"The class {name} holds no tiktoken encoding, SentencePiece model, byte-level merges or WordPiece "
        "vocabulary, and the source has no tokenizer.json.",
        "llama.cpp has no tokenizer for it.",
    )
