"""`compare`: run anyone's files of one model on the same text, and say which is better."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import SourceError, UsageError, system_errors_explained
from ...core.files import scratch_folder, write_atomically
from ...formats.comparison import Comparison
from ...hub.comparison_page import PLOT, comparison_files
from ...recipes.options import Options, PathLike, parse_options
from ..checkpoint import open_gguf
from ..comparison.run import compare_files
from ..existing.diagnosis import Auditor
from ..existing.files import ExistingFile, gguf_files_at, gguf_files_of, repositories
from ..request import Request, resolve
from ..stages.model import open_model


@system_errors_explained()
def compare(*targets: PathLike, **options: Any) -> Comparison:
    """A target is a GGUF file, a folder, `hf://owner/repo` or `hf://owner/repo/NAME.gguf`.

    A file that is not ranked is in the result, and is not raised. With `out`, the page is written there.
    """
    parsed = parse_options(options, "compare")
    files = list({file.path: file for file in _models([os.fspath(target) for target in targets])}.values())
    if not files:
        raise UsageError(
            "No GGUF model was found.", "Name a GGUF file, or a folder or repository that holds some."
        )
    request = _request(parsed, files)
    baseline = open_gguf(os.fspath(parsed.baseline)) if parsed.baseline else request.checkpoint.gguf
    out = parsed.out and parsed.out.expanduser()
    if out:
        out.mkdir(parents=True, exist_ok=True)
    with (
        request.in_runtime(),
        scratch_folder(out) as scratch,
        open_model(request, scratch) as model,
        closing(Auditor(request, scratch)) as auditor,
    ):
        comparison = compare_files(files, baseline, auditor, model, scratch)
    if out:
        (out / PLOT).unlink(missing_ok=True)
        for name, text in comparison_files(comparison).items():
            write_atomically(out / name, text.encode())
    return comparison


def _models(targets: Sequence[str]) -> Iterator[ExistingFile]:
    for target in targets:
        repos = repositories(target)
        places = (
            [gguf_files_at(Path(target).expanduser())]
            if repos is None
            else (gguf_files_of(target, r) for r in repos)
        )
        for file in (file for place in places for file in place):
            with suppress(SourceError):  # A damaged file gets a row that says so.
                if not file.is_model:
                    continue
            yield file


def _request(options: Options, files: Sequence[ExistingFile]) -> Request:
    """Nothing is built, so whatever a build would have to leave out or be allowed is so here."""
    source = options.source or options.baseline or files[0].named_source()
    unbuilt = {
        "text_only": True,
        "leave_out": ("prediction_layers", "drafts"),
        "requantize": True,
        "quants": ("Q8_0",),
    }
    request = resolve(source, options)
    return replace(request, recipe=request.recipe.model_copy(update=unbuilt | {"draft": None}))
