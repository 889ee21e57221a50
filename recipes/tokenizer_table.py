"""A recipe's `[tokenizer]` table. Whatever it leaves out is read from the source or found by trial."""

from typing import Literal

from .table import Table


class TokenizerTable(Table):
    """Tokens are named by their text.

    `reference`, `pattern`, the framing and the named tokens say what the reference is, so the gate follows
    them. The fields from `pre` on only set keys of the file, which must still agree with the reference.
    """

    reference: Literal["class", "tokenizer.json", "tokenizer.model", "tekken.json"] | None = None
    """Which of the source's tokenizers gives the right ids. Naming a file runs no code of the repository."""
    pattern: str | None = None
    """The regex of a tiktoken rank file that comes without its class."""
    add_bos: bool | None = None
    """Whether BOS stands before each text."""
    add_eos: bool | None = None
    """Whether EOS stands after each text."""
    add_sep: bool | None = None
    """Whether SEP stands between a pair of texts. Without this key it does if a text has a token on both
    sides."""
    bos_token: str | None = None
    """The token that begins a text."""
    eos_token: str | None = None
    """The token that ends a text."""
    sep_token: str | None = None
    """The token between two texts."""
    pad_token: str | None = None
    """The padding token."""
    unk_token: str | None = None
    """The token for unknown text."""

    pre: str | None = None
    """llama.cpp's pre-tokenizer, which is otherwise found by trial. `sarvam-moe` writes a SentencePiece
    vocabulary as BPE."""
    ignore_merges: bool | None = None
    """Try only the pre-tokenizers that take a whole word from the vocabulary without merging, or only those
    that do not."""
    add_space_prefix: bool | None = None
    """Whether a space is put before the text. Without this key the source decides."""
    lstrip: bool | None = None
    """Use, or never use, llama.cpp's switch for stripping white space before a special token."""
    rstrip: bool | None = None
    """The same for white space after a special token."""
    lowercase: bool | None = None
    """Whether WordPiece lowers the text. Without this key the source decides."""
    strip_accents: bool | None = None
    """Whether WordPiece strips accents. Without this key the source decides."""
    nfc: bool | None = None
    """Whether Unigram composes letters and accents. Without this key the source decides."""
    remove_extra_whitespaces: bool | None = None
    """Whether Unigram joins runs of spaces, which is otherwise found by trial."""
    clean_spaces: bool | None = None
    """Whether decoding removes spaces before punctuation. It is off, or for WordPiece found by trial."""
    token_types: dict[str, Literal["normal", "control", "user_defined", "unused"]] = {}
    """A type for each token that you name. Otherwise special tokens are `control`, and other added ones
    `user_defined`."""
    visible: tuple[str, ...] = ()
    """Special tokens to print all the same. The report lists the hidden ones that no template uses."""
    drop: tuple[str, ...] = ()
    """Tokens without an embedding row that you give up."""
    pad_to: int | None = None
    """The number of tokens, where no `config.json` gives the embedding's rows."""
