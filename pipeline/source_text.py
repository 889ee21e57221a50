"""The source's tokenizer and chat template, opened as the recipe wants them, and handed to the gate."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..convert.vocab.size import list_tokens, tokens_in_use
from ..core.errors import UsageError
from ..core.tokenizer import Tokenizer
from ..formats.report import ChatChange
from ..recipes.schema import Recipe
from ..runtime.library import gpu_name
from ..text.chat.roles import Roles, find_roles, rendered_chats
from ..text.load import open_tokenizer
from ..text.trust import Trust
from ..validate.chat.file_tokenizer import header_tokenizer
from ..validate.subject import Resources, Source, Subject
from ..validate.vocab.probes import ProbeOptions
from .fine_tune import new_tokens
from .overrides import changed_chats, overrides_in_words, requantized_in_words
from .request import Request


@dataclass(frozen=True)
class SourceText:
    """`recipe` also has the tokens that a fine-tune added, and `probes` the template's own chats."""

    tokenizer: Tokenizer
    roles: Roles
    recipe: Recipe
    probes: ProbeOptions
    # Where the recipe's template writes otherwise than the source's own.
    changed_chats: tuple[ChatChange, ...]
    notes: tuple[str, ...]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], add_special=True)[0]


def open_request_tokenizer(request: Request) -> AbstractContextManager[Tokenizer]:
    files, table = request.checkpoint.files, request.recipe.tokenizer
    gguf = request.checkpoint.reference_file
    if not gguf:
        return open_tokenizer(files, table, _trust(request), request.own_template)
    if table.model_dump(exclude_defaults=True):
        raise UsageError(
            f"The recipe's [tokenizer] table needs a checkpoint, and {gguf.file_name} has none beside it.",
            "Name one with --checkpoint, or take the table out.",
        )
    return header_tokenizer(gguf.header, request.options.thread_count, request.own_template)


@contextmanager
def open_source_text(request: Request) -> Iterator[SourceText]:
    """The tokenizer may run in a child process, which ends with the block."""
    files = request.checkpoint.files
    with open_request_tokenizer(request) as tokenizer:
        roles = find_roles(files, tokenizer, request.recipe.chat, request.recipe.infill)
        probes = replace(request.gate.probes, chats=rendered_chats(tokenizer, roles))
        recipe, token_notes = _with_new_tokens(request, tokenizer, roles)
        changes = changed_chats(files, tokenizer, roles) if request.own_template else ()
        notes = (
            *tokenizer.notes,
            *roles.notes,
            *request.checkpoint.notes,
            *token_notes,
            *overrides_in_words(recipe, changes),
            *requantized_in_words(request.checkpoint.gguf),
            *_gpu_notes(request.options.gpu_layers),
        )
        yield SourceText(tokenizer, roles, recipe, probes, changes, notes)


def gate_subject(request: Request, text: SourceText, scratch: Path) -> Subject:
    """What the gate needs to know of this source and this machine. The caller adds the files to judge."""
    checkpoint = request.checkpoint
    source = Source(
        checkpoint.files,
        text.tokenizer,
        text.roles,
        text.recipe,
        text.probes,
        base=checkpoint.base.files if checkpoint.base else None,
        trust=_trust(request),
        gguf=checkpoint.gguf,
        has_checkpoint=not checkpoint.reference_file,
    )
    resources = Resources(
        scratch,
        memory=request.gate.memory,
        threads=request.options.thread_count,
        quality_tokens=request.gate.quality_tokens,
        kernels=request.options.kernels,
        other_runtimes=request.runtimes[1:],
    )
    return Subject(source, resources)


def _trust(request: Request) -> Trust:
    return Trust(request.options.trust_remote_code, request.recipe.trusted_code)


def _with_new_tokens(request: Request, tokenizer: Tokenizer, roles: Roles) -> tuple[Recipe, list[str]]:
    """A special token that a fine-tune adds, and no template writes, is meant to be seen in answers."""
    recipe, base = request.recipe, request.checkpoint.base
    added = new_tokens(tokenizer, base) if base else []
    if not added:
        return recipe, []
    notes = [f"The fine-tune adds the tokens {list_tokens(tokenizer, [token.id for token in added])}."]
    markup = {*tokens_in_use(tokenizer, roles.tokens), *tokenizer.special_ids.values()}
    shown = {}
    for token in added:
        if token.special and token.id not in markup and token.text not in recipe.tokenizer.token_types:
            shown[token.id] = token.text
    if shown:
        names = list_tokens(tokenizer, list(shown))
        notes.append(f"Answers show {names}, although the source calls that special.")
    table = recipe.tokenizer.model_copy(update={"visible": (*recipe.tokenizer.visible, *shown.values())})
    return recipe.model_copy(update={"tokenizer": table}), notes


def _gpu_notes(layers: int | None) -> list[str]:
    if not layers:
        return []
    how_many = "all" if layers < 0 else f"up to {layers}"
    where = f"{how_many} layers on {gpu_name()}"
    return [f"Quality and any new importance matrix were computed with {where}. Proofs ran on the CPU."]
