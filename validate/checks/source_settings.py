"""Keys that no run of the proof would show are compared with the source's own files.

They act only on inputs that are longer than the proof's, after an image, or in llama-server. The keys are the
mapping's, to which `hyperparameters` holds each file. Without a mapping, they are the file's own.
"""

from collections.abc import Iterator
from typing import Any

from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats.header import Header
from ...formats.mapped import model_kind
from ...formats.report import Check
from ...formats.vocab import PREFIX
from ...reference.lengths import source_lengths
from ...reference.settings import resolved_settings
from ..definition import CheckDefinition
from ..subject import HeadersByFile, Source

NAME = "source_settings"
# By a key without its architecture, the source's settings that may give its value.
SAME_NUMBERS = {
    "attention.sliding_window": ("local_attention", "sliding_window"),
    "attention.indexer.top_k": ("index_topk",),
}
# llama.cpp reads these families' window, and then switches it off.
IGNORED_WINDOWS = ("phi3",)
# How many tokens each kind of post-processor in tokenizer.json puts between two texts.
SEPARATORS = {"RobertaProcessing": 2, "BertProcessing": 1}


def source_settings(source: Source, by_file: HeadersByFile) -> Iterator[Check]:
    for names, headers in by_file.items():
        if not any(header.tensors for header in headers):
            continue
        keys = Header(source.model.metadata) if source.model else headers[0]
        faults = [*_wrong_lengths(source, keys), *_wrong_image_layers(source.files, keys)]
        if (
            model_kind(Header(headers[0].metadata, tuple(t for h in headers for t in h.tensors)))
            == "reranker"
        ):
            faults += _wrong_separators(source.files, headers[0])
        if faults:
            yield Check(name=NAME, status="failed", summary=" ".join(faults), files=names, effect="weights")
        else:
            summary = "The context, and any window, indexer or separator, are the source's."
            yield Check(name=NAME, status="passed", summary=summary, files=names)


def _wrong_lengths(source: Source, header: Header) -> Iterator[str]:
    files, architecture = source.files, header.get("general.architecture")
    lengths, settings = source_lengths(files), resolved_settings(files) or {}
    context = header.get(f"{architecture}.context_length")
    if lengths.stated_context and isinstance(context, int):
        is_right = context in (lengths.context, lengths.whole_context)
        # Some of the converter's families take a setting of their own.
        if not source.model or source.model.scripted or source.gguf:
            is_right |= context >= lengths.stated_context
        if not is_right:
            yield f"The context is {context:,} tokens, and the source's is {lengths.context:,}."

    expected = {
        key: next(filter(None, map(settings.get, names)), None) for key, names in SAME_NUMBERS.items()
    }
    if architecture in IGNORED_WINDOWS:
        del expected["attention.sliding_window"]
    if settings.get("use_bidirectional_attention") is True:
        # transformers halves the window, since it then reaches both ways. llama.cpp does that by itself.
        expected["attention.sliding_window"] = read_json(files, "config.json").get("sliding_window")
    for key, wanted in expected.items():
        found = header.get(f"{architecture}.{key}")
        if isinstance(found, int) and found and wanted and found != wanted:
            yield f"{architecture}.{key} is {found:,}, and the source gives {wanted:,}."


def _wrong_image_layers(files: SourceFiles, header: Header) -> Iterator[str]:
    """Qwen3-VL's first layers take features from inside the tower, and llama.cpp must know how many do."""
    architecture = str(header.get("general.architecture"))
    vision = read_json(files, "config.json").get("vision_config")
    layers = vision.get("deepstack_visual_indexes") if isinstance(vision, dict) else None
    found = header.get(f"{architecture}.n_deepstack_layers", 0)
    if architecture.startswith("qwen3vl") and isinstance(layers, list) and found != len(layers):
        yield f"{found} layers take features of an image, and in the source {len(layers)} do."


def _wrong_separators(files: SourceFiles, header: Header) -> Iterator[str]:
    """llama-server joins a query and a passage with EOS and with SEP, each if its flag is set."""
    wanted = _separators(read_json(files, "tokenizer.json").get("post_processor") or {})
    flags = [header.get(f"{PREFIX}add_{role}_token") for role in ("eos", "sep")]
    least, most = flags.count(True), len(flags) - flags.count(False)  # An absent flag may mean either.
    if wanted and not least <= wanted <= most:
        found = least if least > wanted else most
        yield (
            f"By add_eos_token and add_sep_token, llama-server puts {found} tokens "
            f"between a query and its passage, and the source puts {wanted}."
        )


def _separators(processor: dict[str, Any]) -> int:
    if processor.get("type") == "Sequence":
        return sum(map(_separators, processor["processors"]))
    texts = [place for place, piece in enumerate(processor.get("pair", ())) if "Sequence" in piece]
    if len(texts) == 2:
        return texts[1] - texts[0] - 1
    return SEPARATORS.get(str(processor.get("type")), 0)


CHECK = CheckDefinition(
    name=NAME,
    stage="header",
    order=6,
    revision=1,
    in_each_runtime=False,
    needs_checkpoint=True,
    run=lambda subject, _: source_settings(subject.source, subject.built.headers),
)
