"""A slow class over SentencePiece, as many repositories wrote theirs for transformers 4."""

import sentencepiece
from transformers.tokenization_utils import AddedToken, PreTrainedTokenizer


class SentencePieceTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **options):
        self.sp_model = sentencepiece.SentencePieceProcessor(model_file=vocab_file)
        bos_token = AddedToken(bos_token, special=True) if isinstance(bos_token, str) else bos_token
        super().__init__(bos_token=bos_token, eos_token=eos_token, unk_token=unk_token, **options)

    @property
    def vocab_size(self):
        return self.sp_model.get_piece_size()

    def get_vocab(self):
        return {self.sp_model.id_to_piece(n): n for n in range(self.vocab_size)} | self.added_tokens_encoder

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [self.bos_token_id, *token_ids_0, *(token_ids_1 or [])]

    def apply_chat_template(self, conversation, tokenize=True, **options):
        text = "".join(f"[{message['role'].upper()}] {message['content']}\n" for message in conversation)
        return self.encode(text) if tokenize else text

    def _tokenize(self, text):
        return self.sp_model.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)
