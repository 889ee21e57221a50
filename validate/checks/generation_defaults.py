"""A file's sampling settings and suppressed tokens are those of the recipe, or else of the source.

llama.cpp applies these keys to every request that does not set its own, so a wrong temperature or a
suppressed stop token reaches each user without anyone having asked for it.
"""

import math
from collections.abc import Iterator
from typing import Any

from ...convert.checkpoint.generation import GENERATION_CONFIG, SAMPLING, SUPPRESSED, generation_keys
from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats.header import Metadata
from ...formats.report import Check
from ...formats.sampling import SAMPLING_PREFIX, sampling_keys
from ...text.chat.stops import describe
from ..definition import CheckDefinition
from ..subject import HeadersByFile, Source
from ..vocab.entries import array

NAME = "generation_defaults"


def generation_defaults(source: Source, by_file: HeadersByFile) -> Iterator[Check]:
    own = sampling_keys(source.recipe.metadata)
    for names, headers in by_file.items():
        metadata = headers[0].metadata
        wrong = _wrong_keys(source.files, own, metadata)
        silenced = [token for token in array(headers[0], SUPPRESSED) if token in source.roles.stops.reasons]
        if silenced and not wrong:
            tokens = describe(source.tokenizer, silenced)
            summary = f"{SUPPRESSED} holds {tokens}, which must end the model's answers."
            yield Check(name=NAME, status="failed", summary=summary, files=names, effect="chat")
        elif wrong:
            found = "; ".join(
                f"{key} is {_shown(metadata[key].data) if key in metadata else 'missing'}" for key in wrong
            )
            giver = "The recipe" if own.keys() & wrong else f"The source's {GENERATION_CONFIG}"
            yield Check(
                name=NAME,
                status="failed",
                summary=f"{giver} does not give these values: {found}.",
                files=names,
                effect="chat" if {SUPPRESSED, *own} & {*wrong} else "rare",
                repairable=True,
            )
        elif given := _keys_in(metadata):
            whose = "the publisher's or the source's" if own else "the source's"
            summary = f"These are {whose}: {', '.join(key.rpartition('.')[2] for key in given)}."
            yield Check(name=NAME, status="passed", summary=summary, files=names)


def repaired_generation_defaults(source: Source, metadata: Metadata) -> Metadata:
    own = sampling_keys(source.recipe.metadata)
    wrong = _wrong_keys(source.files, own, metadata)
    sources = generation_keys(source.files)
    repaired = {
        key: sources[key] if key in wrong else value
        for key, value in metadata.items()
        if key not in wrong or key in sources
    }
    return repaired | {key: sources[key] for key in wrong if key in sources} | own


def _keys_in(metadata: Metadata) -> list[str]:
    return [key for key in metadata if key.startswith(SAMPLING_PREFIX) or key == SUPPRESSED]


def _wrong_keys(files: SourceFiles, own: Metadata, metadata: Metadata) -> list[str]:
    missing = [key for key in own if key not in metadata]
    keys = _keys_in(metadata)
    config = read_json(files, GENERATION_CONFIG)
    if config.get("suppress_tokens") and SUPPRESSED not in metadata:
        missing.append(SUPPRESSED)
    # llama.cpp's script also takes settings that a source gives under llama.cpp's own names.
    given = config | {SAMPLING[name]: config[name] for name in SAMPLING if config.get(name) is not None}
    given |= {key.removeprefix(SAMPLING_PREFIX): value.data for key, value in own.items()}
    return missing + [key for key in keys if not _same(metadata[key].data, given.get(key.rpartition(".")[2]))]


def _same(stored: Any, given: Any) -> bool:
    if isinstance(stored, tuple):
        return set(stored) == set(given if isinstance(given, list) else ())
    if isinstance(stored, int | float) and isinstance(given, int | float):
        return math.isclose(stored, int(given) if isinstance(stored, int) else given, rel_tol=1e-6)
    return bool(stored == given)


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else f"{value!s:.80}"


CHECK = CheckDefinition(
    name=NAME,
    stage="header",
    order=4,
    revision=3,
    in_each_runtime=False,
    run=lambda subject, _: generation_defaults(subject.source, subject.built.headers),
)
