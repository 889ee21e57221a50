"""Small tokenizers of each kind, trained in a moment on the project's own texts."""

import base64
import io
import json

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ggufpress.convert.vocab.metadata import file_merges
from ggufpress.convert.vocab.pre_tokenizers import BY_NAME
from ggufpress.text.engines.sentence_piece import SentencePieceEngine
from ggufpress.text.samples import hard_texts, natural_texts
from ggufpress.text.spelling import BYTE_LETTERS

from .vocabs import edit_json

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def corpus():
    return [*natural_texts().values(), *(text for text in hard_texts(1) if len(text) < 100)]


def splitter(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def byte_bpe(patterns=BY_NAME["qwen2"].patterns, size=3000, specials=CHATML_TOKENS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter(*patterns), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def save(tokenizer, folder, **config):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **config)
    return folder


def sentencepiece_model(**options):
    """The bytes of a tokenizer.model that is set up as Llama's is."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe", "vocab_size": 1500, "byte_fallback": True, "character_coverage": 0.98,
        "normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2,
    }  # fmt: skip
    lines = "\n".join(natural_texts().values()).splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, **settings | options
    )
    return model.getvalue()


def sentencepiece_as_json(model, prepend_scheme=None):
    """The same vocabulary as tokenizer.json holds it: as Llama 2 does, or with a scheme as Mistral does."""
    definition = SentencePieceEngine(model, "model").definition
    merges = [tuple(merge.split(" ")) for merge in file_merges(definition)]
    tokenizer = Tokenizer(models.BPE(dict(definition.ids), merges, unk_token="<unk>", byte_fallback=True))
    if prepend_scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in ("<unk>", "<s>", "</s>")])
    return tokenizer


def ranked_bytes(tokenizer):
    """A byte-level vocabulary's tokens in base 64, in the order of their ids."""
    byte_of = {letter: byte for byte, letter in BYTE_LETTERS.items()}
    vocab = tokenizer.get_vocab(with_added_tokens=False)
    return [
        base64.b64encode(bytes(map(byte_of.get, token))).decode() for token in sorted(vocab, key=vocab.get)
    ]


def save_ranks(tokenizer, path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(ranked_bytes(tokenizer))))


def save_tekken(tokenizer, folder, pattern, specials=40, size=2000):
    config = {"pattern": pattern, "default_num_special_tokens": specials, "default_vocab_size": size}
    vocab = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(ranked_bytes(tokenizer))]
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    return folder
