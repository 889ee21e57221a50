"""`count`: tokens in prompts, chats and completions, by a source's tokenizer or by a GGUF file's."""

from functools import partial
from pathlib import Path
from typing import IO, Any

from ...core.documents import MAX_DOCUMENT_BYTES, decode_text, read_user_text
from ...core.errors import UsageError, system_errors_explained
from ...formats.header_reader import read_header
from ...formats.usage import Counts
from ...recipes.options import PathLike, parse_options
from ...runtime.vocab import VocabRuntime
from ...text.chat.roles import find_roles
from ...text.count.counting import count_rows
from ...validate.chat.file_tokenizer import LoadedFile
from ..existing.files import local_output
from ..request import resolve
from ..source_text import open_request_tokenizer


@system_errors_explained()
def count(
    source: PathLike,
    file: PathLike | IO[str] | IO[bytes],
    *,
    ids: bool = False,
    max_tokens: int | None = None,
    **options: Any,
) -> Counts:
    """Count each row of `file`, a path or an open stream of JSON Lines or a JSON array.

    `source` may also be a GGUF file. No weights are read. A row that cannot be counted is in the result's
    `errors`, and one of more than `max_tokens` in its `over_max`; neither is raised.
    """
    parsed = parse_options(options, "count")
    threads = parsed.thread_count
    counted = partial(count_rows, *_read(file), ids=ids, max_tokens=max_tokens, threads=threads)
    if Path(source).suffix.lower() == ".gguf" and not Path(source).is_dir():
        path = local_output(Path(source).expanduser()).paths[0]
        with VocabRuntime(threads) as runtime:
            loaded = LoadedFile(runtime, path, read_header(path), runtime.load(path))
            return counted(loaded.tokenizer, loaded.roles(), encode_chats=loaded.encode_chats)
    request = resolve(source, parsed)
    recipe = request.recipe
    with open_request_tokenizer(request) as tokenizer:
        return counted(tokenizer, find_roles(request.checkpoint.files, tokenizer, recipe.chat, recipe.infill))


def _read(file: PathLike | IO[str] | IO[bytes]) -> tuple[str, str]:
    """The text, and its name for messages."""
    if not hasattr(file, "read"):
        return read_user_text(Path(file)), str(file)
    name = "The input"
    data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UsageError(f"{name} has more than {MAX_DOCUMENT_BYTES:,} bytes.", "Split it.")
    return data if isinstance(data, str) else decode_text(data, name, UsageError), name
