"""The choices in which another converter's file may differ from ours, and still be right."""

from ...convert.checkpoint.sentences import sentence_length, with_sentence_length
from ...core.source import SourceFiles
from ...formats.header import Header
from ...formats.mapped import PREDICTION_LAYERS, MappedModel


def as_in_file(header: Header, model: MappedModel, files: SourceFiles) -> MappedModel:
    """It may keep an embedder's whole context, and leave out the layers that predict further tokens."""
    if header.get(f"{model.architecture}.context_length") == sentence_length(files):
        model = with_sentence_length(model, files)
    has_them = header.get(f"{model.architecture}.{PREDICTION_LAYERS}")
    return model if has_them else model.without_prediction_layers()
