"""RoBERTa: BERT whose positions start after the padding token's id, with a classifier of its own."""

from ..mapping.mapper import Mapper
from .bert import map_classifier, map_encoder


def map_weights(m: Mapper) -> None:
    map_encoder(m, first_position=m.config.size("pad_token_id", least=0) + 1)
    map_classifier(m, "classifier.dense", "classifier.out_proj")
