"""The one loader of a model's own tokenizer, for conversion, the gate and counting alike."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ..core.events import warn
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..recipes.tokenizer_table import TokenizerTable
from .choice import choose_reference
from .engines.classes import class_framing
from .engines.fast import FastEngine
from .naming import choose_framing, name_tokens
from .reference import Reference
from .settings import Settings, read_settings
from .templates import DEFAULT, read_templates
from .trust import Trust


@contextmanager
def open_tokenizer(
    files: SourceFiles, table: TokenizerTable, trust: Trust, template: str | None = None
) -> Iterator[Tokenizer]:
    """Where the source contradicts itself, this warns of the choice made and keeps it in `notes`.

    `template` replaces all of the source's, and its class's way of writing chats.
    """
    settings = read_settings(files)
    templates, stale_templates = ({DEFAULT: template}, []) if template else read_templates(files, settings)
    with ExitStack() as stack:
        choice = choose_reference(files, settings, table, trust, stack)
        engine = choice.engine
        special_tokens, special_ids = name_tokens(engine.definition, settings, table)
        # A class has read the config's flags itself, and WordPiece frames with [CLS] and [SEP] regardless.
        flagless = (
            engine is choice.own_class or choice.framed_by_class or engine.definition.kind == "wordpiece"
        )
        flags = {} if flagless else dict(settings.config)
        if isinstance(engine, FastEngine) and _ignores_eos_flag(files, settings, engine, flags):
            del flags["add_eos_token"]
        framing, overruled = choose_framing(engine, flags, special_ids, table)
        # Only tokenizer.json has a framing of its own to contradict.
        warnings = [*stale_templates, *(overruled if isinstance(engine, FastEngine) else ())]
        for warning in warnings:
            warn(warning)
        notes = (*choice.notes, *warnings)
        own_class = None if template else choice.own_class
        yield Reference(
            engine, choice.name, notes, special_tokens, special_ids, framing, templates, own_class
        )


def _ignores_eos_flag(
    files: SourceFiles, settings: Settings, engine: FastEngine, flags: Mapping[str, object]
) -> bool:
    """Trainers set add_eos_token on classes that do not read it, and it is saved all the same."""
    if flags.get("add_eos_token") is not True or engine.framing[1]:
        return False
    framing = class_framing(files, settings, with_fast_file=True)
    return framing is not None and not framing[1]
