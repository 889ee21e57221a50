"""`publish`: build what the destination lacks, then commit all of it at once."""

import os
from collections.abc import Mapping
from typing import Any

from ...core.errors import UsageError, system_errors_explained
from ...formats.outcomes import Publication
from ...recipes.options import PathLike, parse_options
from ..release.destinations import destination_address
from ..request import resolve
from ..stages.commit import Committed
from ..stages.dry_run import dry_run
from ..stages.run import run


@system_errors_explained()
def publish(source: PathLike, to: PathLike | None = None, **options: Any) -> Publication:
    """Send what is stale to `to`, which is `hf://owner/repo` or a folder. The default is the recipe's."""
    return update_publication(source, to, options)[0]


def update_publication(
    source: PathLike, to: PathLike | None, options: Mapping[str, Any]
) -> tuple[Publication, Committed | None]:
    """A dry run commits nothing."""
    parsed = parse_options(options, "publish")
    if parsed.vocab_only:
        raise UsageError("A file without tensors cannot be published.", "Leave out --vocab-only.")
    request = resolve(source, parsed, publishing=True)
    address = destination_address(request, os.fspath(to) if to else None)
    if parsed.dry_run:
        return dry_run(request, address), None
    result = run(request, to=address)
    publication = Publication(
        source=request.checkpoint.origin,
        destination=address,
        readers=result.readers,
        url=result.url,
        removed=result.removed,
        reasons=result.reasons,
        files=tuple(entry.name for entry in result.manifest.files) if result.url else (),
        report=result.manifest.report,
    )
    return publication, result
