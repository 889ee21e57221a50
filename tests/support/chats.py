"""Tiny sources with chat templates, and templates in the manner of the main families."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from ggufpress.core.source import FolderFiles
from ggufpress.formats.header import Header, encode_header, i32, string
from ggufpress.formats.vocab import TYPES
from ggufpress.recipes.chat_tables import ChatTable, InfillTable
from ggufpress.recipes.tokenizer_table import TokenizerTable
from ggufpress.text.chat.roles import Roles, find_roles, rendered_chats
from ggufpress.text.count.counting import count_rows
from ggufpress.text.load import open_tokenizer
from ggufpress.text.trust import Trust
from ggufpress.validate.vocab.choose import choose_vocab
from ggufpress.validate.vocab.pair import VocabSource
from ggufpress.validate.vocab.probes import ProbeOptions
from support.gate import checks_of, subject_of

from .parts import llama_cpp_tree

# No spelling here is one that llama.cpp knows, so each token has only the role that a file gives it.
SPECIAL = ("<|begin|>", "<|finis|>", "<|turn|>", "<|over|>")
BEGIN, FINIS, TURN, OVER = range(256, 260)
TAGS = ("<muse>", "</muse>", "<use>", "</use>")
OPTIONS = ProbeOptions(threads=1)

PLAIN = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Writes the last answer's reasoning, takes tools, and closes the block itself when thinking is off.
THINKER = """\
{%- if tools %}{{ '<|turn|>tools\\n' + tools | tojson + '<|over|>\\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|turn|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and loop.last %}
        {{- '<muse>\\n' + m.reasoning_content | default('') + '\\n</muse>\\n\\n' }}
    {%- endif %}
    {{- '' + m.content }}
    {%- for c in m.tool_calls %}
        {{- '<use>' + c.function.name + ' ' + c.function.arguments | tojson + '</use>' }}
    {%- endfor %}
    {{- '<|over|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' }}
    {%- if enable_thinking is false %}{{ '<muse>\\n\\n</muse>\\n\\n' }}{% endif %}
{%- endif %}"""

# Never writes reasoning, and opens the block in the generation prompt.
OPENER = PLAIN.replace("assistant\n{% endif %}", "assistant\n<muse>\n{% endif %}")


def upstream_template(name):
    """A real model's template, from llama.cpp's collection."""
    return (llama_cpp_tree() / "models" / "templates" / f"{name}.jinja").read_text()


def write_source(
    folder, template=PLAIN, *, special=(), plain=(), words=(), eos=None, ends_texts=False, **config
):
    """One token for each byte, then `words`, `SPECIAL`, and the other added tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocab = {piece: n for n, piece in enumerate(sorted(splitter.alphabet()))}
    vocab |= {token: 256 + n for n, token in enumerate(SPECIAL)}
    merges = [("Ġ", "Ġ")]
    for word in words:
        merges += [(word[:n], word[n]) for n in range(1, len(word))]
    for pair in merges:
        vocab.setdefault("".join(pair), len(vocab))
    backend = Tokenizer(models.BPE(vocab, list(dict.fromkeys(merges))))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *special])
    backend.add_tokens([AddedToken(text, normalized=False) for text in plain])
    if ends_texts:
        backend.post_processor = processors.TemplateProcessing("$A <|finis|>", None, [("<|finis|>", FINIS)])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[1], "chat_template": template} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if eos is not None:
        ids = [token if isinstance(token, int) else backend.token_to_id(token) for token in eos]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


def write_overriding_source(folder):
    """Its class puts a preamble before what the template writes."""
    write_source(folder, auto_map={"AutoTokenizer": ["own.Own", None]}, tokenizer_class="Own")
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\n\n"
        "class Own(PreTrainedTokenizerFast):\n"
        "    def apply_chat_template(self, conversation, **options):\n"
        "        return 'Preamble.' + super().apply_chat_template(conversation, **options)\n"
    )
    return folder


def write_infill_source(folder):
    """A SentencePiece model with CodeLlama's markers, which are ordinary pieces there too."""
    from sentencepiece import sentencepiece_model_pb2 as proto

    model = proto.ModelProto()
    model.trainer_spec.model_type = proto.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    kind = proto.ModelProto.SentencePiece
    pieces = [("<unk>", kind.UNKNOWN), ("<s>", kind.CONTROL), ("</s>", kind.CONTROL)]
    pieces += [(f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)]
    words = ["▁x", "▁y", "▁=", "▁", "x", "y", "=", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    for n, (piece, piece_type) in enumerate(pieces + [(word, kind.NORMAL) for word in words]):
        model.pieces.add(piece=piece, type=piece_type, score=-max(0, n - 258))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@dataclass(frozen=True)
class Source:
    tokenizer: object
    roles: Roles

    def ids(self, *tokens):
        return [self.tokenizer.token_id(token) for token in tokens]

    def counts(self, text, **options):
        return count_rows(text, "rows.jsonl", self.tokenizer, self.roles, **options)

    def count(self, *rows, **options):
        """The rows of the JSON document."""
        return self.counts("\n".join(map(json.dumps, rows)), **options).model_dump(mode="json")["rows"]


@dataclass(frozen=True)
class File:
    """The header that ggufpress writes for a source, to plant faults in."""

    source: Source
    metadata: dict
    folder: Path

    @classmethod
    def of(cls, source, folder):
        options = replace(OPTIONS, chats=rendered_chats(source.tokenizer, source.roles))
        vocab = VocabSource(source.tokenizer, TokenizerTable(), source.roles.tokens, options)
        choice = choose_vocab(vocab, name="test", architecture="llama", rows=None, vocab_only=True)
        return cls(source, {"general.architecture": string("llama"), **choice.metadata}, folder)

    def changed(self, changes):
        """None takes a key out."""
        return replace(self, metadata={k: v for k, v in (self.metadata | changes).items() if v is not None})

    def retyped(self, token, token_type):
        types = list(self.metadata[TYPES].data)
        types[self.source.tokenizer.token_id(token)] = token_type
        return self.changed({TYPES: i32(types)})

    def write(self):
        path = self.folder / "vocab.gguf"
        path.write_bytes(encode_header(Header(self.metadata)))
        return path

    def checks(self):
        subject = subject_of(self.source.tokenizer, self.folder, roles=self.source.roles, path=self.write())
        return checks_of(subject, "chat")


@contextmanager
def opened(folder, *, chat=None, infill=None):
    files = FolderFiles(folder)
    with open_tokenizer(files, TokenizerTable(), Trust(everything=True)) as tokenizer:
        tables = ChatTable(**chat or {}), InfillTable(**infill or {})
        yield Source(tokenizer, find_roles(files, tokenizer, *tables))


def source_of(folder, **tables):
    """For tokenizers that need no child process, and so stay usable."""
    with opened(folder, **tables) as source:
        return source
