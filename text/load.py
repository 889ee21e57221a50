"""The one loader of a model's own tokenizer, for conversion, the gate and counting alike."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..core.events import warn
from ..core.source import SourceFiles
from ..core.tokenizer import Tokenizer
from ..recipes.tokenizer_table import TokenizerTable
from .choice import choose_reference
from .engines.fast import FastEngine
from .naming import choose_framing, name_tokens
from .reference import Reference
from .settings import read_settings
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
        framing, overruled = choose_framing(engine, {} if flagless else settings.config, special_ids, table)
        # Only tokenizer.json has a framing of its own to contradict.
        warnings = [*stale_templates, *(overruled if isinstance(engine, FastEngine) else ())]
        for warning in warnings:
            warn(warning)
        notes = (*choice.notes, *warnings)
        own_class = None if template else choice.own_class
        yield Reference(
            engine, choice.name, notes, special_tokens, special_ids, framing, templates, own_class
        )
