"""A source as a trainer leaves it: a folder of checkpoints, or an adapter that needs its base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ..convert.checkpoint.adapter import read_adapter_settings
from ..convert.checkpoint.packing import read_packings
from ..convert.checkpoint.select import has_weights
from ..core import events
from ..core.documents import read_json
from ..core.errors import GgufpressError, SourceError, UsageError
from ..core.overlay import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFiles, OverlaidFiles, Place, places_in
from ..core.source import FolderFiles, SourceFiles
from ..core.tokenizer import Tokenizer
from ..hub.files import open_repository
from ..recipes.catalogue import parse_model_id
from ..recipes.tokenizer_table import TokenizerTable
from ..text.load import open_tokenizer
from ..text.tokenizer_files import tokenizer_files
from ..text.trust import Trust

CHECKPOINT = re.compile(r"checkpoint-(\d+)/")
CACHED_MODEL = re.compile(r"models--([^/]+)--([^/]+)/(?:snapshots/([0-9a-f]{40})|blobs/)")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
OF_THE_MODEL = ("config.json", "generation_config.json")
# Packings that people train on top of to save memory. Others, such as FP8, may be how a model was released.
TRAINING_COPIES = re.compile("bitsandbytes.*|GPTQ|AWQ|MLX")
PACKED_NAME = re.compile(r"(-unsloth)?-bnb-[48]bit$|-[48]bit$", re.IGNORECASE)
NAME_THE_BASE = "Name its Hub id or its folder with --base."


@dataclass(frozen=True)
class Base:
    """The model that a fine-tune was trained from. `repo` is its Hub id, if it has one."""

    files: SourceFiles
    repo: str | None = None


@dataclass(frozen=True)
class FineTune:
    files: SourceFiles
    base: Base | None = None
    notes: tuple[str, ...] = ()


def as_trained(files: SourceFiles, folder: Path | None, named_base: str | None) -> FineTune:
    """`folder` is set if the source is one. Any ordinary checkpoint comes back as it is."""
    notes = []
    newest = _newest_checkpoint(files)
    if newest:
        notes.append(f"The source is a trainer's output folder, whose newest save is {newest.rstrip('/')}.")
        events.note(notes[-1])
        beside = {name: place for name, place in places_in(files).items() if "/" not in name}
        files = OverlaidFiles(files.label, beside | places_in(files, newest))
    base = _open_named_base(named_base) if named_base else None
    if not _has_adapter(files):
        return FineTune(files, base, tuple(notes))
    settings = read_adapter_settings(files)
    if has_weights(files) and not base:
        return _adapter_beside_base(files, notes)
    base = base or _base_of_adapter(settings, folder)
    if not has_weights(base.files):
        raise SourceError(f"The adapter's base, {base.files.label}, is not a whole model.", NAME_THE_BASE)
    # Notes are published, so they name no folder.
    notes.append(f"The source is a LoRA adapter for {base.repo or 'a model in a local folder'}.")
    return FineTune(
        AdaptedFiles(files.label, _places(files, base.files), files, base.files), base, tuple(notes)
    )


def _adapter_beside_base(files: SourceFiles, notes: list[str]) -> FineTune:
    """transformers loads the weights of such a folder, and then applies its adapter to them."""
    notes.append("An adapter lies beside the full weights. As in transformers, it is applied to them.")
    events.note(f"{notes[-1]} If they hold it already, move the adapter's files away.")
    of_adapter = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    places = {name: place for name, place in places_in(files).items() if name not in of_adapter}
    base = OverlaidFiles(files.label, places)
    return FineTune(AdaptedFiles(files.label, places, files, base), Base(base), tuple(notes))


def _has_adapter(files: SourceFiles) -> bool:
    return not files.sizes.keys().isdisjoint([ADAPTER_CONFIG, *ADAPTER_WEIGHTS])


def _newest_checkpoint(files: SourceFiles) -> str | None:
    """A model at the top is the trainer's final save.

    A checkpoint without weights was still being written.
    """
    if has_weights(files) or _has_adapter(files):
        return None
    steps = {found[0]: int(found[1]) for name in files.sizes if (found := CHECKPOINT.match(name))}
    for folder in sorted(steps, key=steps.__getitem__, reverse=True):
        inside = OverlaidFiles(folder, places_in(files, folder))
        if has_weights(inside) or not inside.sizes.keys().isdisjoint(ADAPTER_WEIGHTS):
            return folder
    return None


def _open_named_base(name: str) -> Base:
    if Path(name).expanduser().is_dir():
        return Base(FolderFiles(Path(name).expanduser()))
    repo, revision = parse_model_id(name)
    if not repo:
        raise UsageError(f"The base {name!r} is neither a folder nor a Hub id (owner/model).", "Check it.")
    return _hub_base(repo, revision)


def _hub_base(repo: str, revision: str | None) -> Base:
    files = open_repository(repo, revision)
    return Base(files, files.label)


def _base_of_adapter(settings: Mapping[str, Any], folder: Path | None) -> Base:
    name = str(settings.get("base_model_name_or_path") or "")
    revision = settings.get("revision")
    _refuse_packed_copy(name, PACKED_NAME.search(name))
    # The path is the trainer's. An adapter from the Hub has no say over this machine's folders.
    near = [Path(name), folder / name, folder.parent / name] if folder and name else []
    path = next((path for path in near if (path / "config.json").is_file()), None)
    if path:
        base = Base(FolderFiles(path))
    elif cached := CACHED_MODEL.search(name):
        base = _hub_base(f"{cached[1]}/{cached[2]}", cached[3])
    elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        try:
            base = _hub_base(name, str(revision) if revision else None)
        except GgufpressError as error:
            raise type(error)(
                f"The adapter's base is {name}. {error.cause}", f"{error.advice} Or: {NAME_THE_BASE}"
            ) from None
    else:
        raise SourceError(f"{ADAPTER_CONFIG} names the base {name!r:.200}, which is not here.", NAME_THE_BASE)
    cached = CACHED_MODEL.search(name)
    if cached:
        base = replace(base, repo=f"{cached[1]}/{cached[2]}")
    packings = read_packings(base.files, read_json(base.files, "config.json"))
    _refuse_packed_copy(name, any(TRAINING_COPIES.fullmatch(packing.name) for packing in packings))
    return base


def _refuse_packed_copy(name: str, is_packed: object) -> None:
    if is_packed:
        likely = f", probably {PACKED_NAME.sub('', name):.200}" if PACKED_NAME.search(name) else ""
        raise SourceError(
            f"The adapter was trained on {name:.200}, a copy of its base in 4 or 8 bits.",
            f"Name the 16-bit model with --base{likely}. To merge into that copy all the same, name it so.",
        )


def _places(adapter: SourceFiles, base: SourceFiles) -> dict[str, Place]:
    """The adapter's tokenizer replaces the base's as a whole.

    A lone template replaces the base's templates.
    """
    own = {name: (adapter, name) for name in tokenizer_files(adapter.sizes) if name != "config.json"}
    hidden = {ADAPTER_CONFIG}
    if not own.keys().isdisjoint(VOCABULARIES):
        hidden |= {
            name
            for name in tokenizer_files(base.sizes)
            if name not in OF_THE_MODEL and not name.endswith(".py")
        }
    elif read_json(adapter, "tokenizer_config.json").get("chat_template") or any(
        "chat_template" in n for n in own
    ):
        hidden |= {name for name in base.sizes if "chat_template" in name}
    inherited = {name: place for name, place in places_in(base).items() if name not in hidden}
    return inherited | own


def new_tokens(tokenizer: Tokenizer, base: Base) -> list[AddedToken]:
    """The fine-tune's added tokens that its base lacks. None, if the base's tokenizer cannot be read."""
    try:
        with (
            events.listening(lambda _: None),
            open_tokenizer(base.files, TokenizerTable(), Trust(False, {})) as old,
        ):
            return [token for token in tokenizer.added_tokens if old.token_id(token.text) is None]
    except SourceError:
        return []
