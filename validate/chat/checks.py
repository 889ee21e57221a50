"""The gate's checks of chats, stopping, reasoning tags and infill, for anyone's GGUF."""

from functools import partial
from pathlib import Path

from ...convert.vocab.entries import vocab_entries
from ...core.child import ChildFailed
from ...core.events import step
from ...core.tokenizer import Tokenizer
from ...formats.report import Check
from ...recipes.tokenizer_table import TokenizerTable
from ...text.chat.roles import Roles
from ..vocab.checks import rival_trial
from ..vocab.entries import made_for_another
from ..vocab.judge import judging
from ..vocab.probes import ProbeOptions
from ..vocab.trial import Hearing
from . import chat, chat_server, chat_stops, infill, reasoning_tags, stop_tokens
from .chat_stops import check_chat_stops
from .file_tokenizer import LoadedFile
from .scene import ChatScene

__all__ = ["CHECK_NAMES", "chat_checks", "check_chat_stops"]

CHECK_NAMES = tuple(c.NAME for c in (chat, chat_server, stop_tokens, reasoning_tags, infill, chat_stops))


def chat_checks(
    path: Path,
    tokenizer: Tokenizer,
    table: TokenizerTable,
    roles: Roles,
    *,
    options: ProbeOptions,
    scratch: Path,
) -> list[Check]:
    """They need no tensor. A check that applies to neither the file nor the source is left out."""
    hearing = Hearing(tokenizer, table, roles.tokens, options)
    try:
        with step("Proving chats and stop tokens"), judging(path, tokenizer, table, roles.tokens) as judge:
            file = LoadedFile(judge.runtime, path, judge.scene.header, judge.scene.loaded)
            scene = ChatScene(tokenizer, roles, judge, file)
            rendered = chat.check_chat(scene, partial(_is_mendable, hearing, file))
            checks = [
                rendered,
                rendered and chat_server.check_chat_server(scene, rendered, scratch),
                stop_tokens.check_stop_tokens(scene),
                reasoning_tags.check_reasoning_tags(scene),
                infill.check_infill(scene),
            ]
    except ChildFailed as failure:
        return _not_judged(tokenizer, roles, failure)
    return [check for check in checks if check]


def _is_mendable(hearing: Hearing, file: LoadedFile) -> bool:
    entries = vocab_entries(hearing.tokenizer, hearing.table, hearing.roles, file.loaded.size)
    return (
        not made_for_another(file.header, hearing, entries)
        and rival_trial(hearing, file.header, entries).passed
    )


def _not_judged(tokenizer: Tokenizer, roles: Roles, failure: ChildFailed) -> list[Check]:
    """`token_ids` fails for the same cause."""
    applying = {
        chat.NAME: tokenizer.templates,
        chat_server.NAME: tokenizer.templates,
        stop_tokens.NAME: roles.stops.reasons,
        reasoning_tags.NAME: roles.tags,
        infill.NAME: roles.infill,
    }
    summary = f"The vocabulary does not work in libllama: {failure.cause}"
    return [
        Check(name=name, status="not_run", summary=summary) for name, applies in applying.items() if applies
    ]
