"""WordPiece in pure Python, as repositories subclass it."""

from transformers.models.bert.tokenization_bert_legacy import BertTokenizerLegacy


class PiecesTokenizer(BertTokenizerLegacy):
    pass
