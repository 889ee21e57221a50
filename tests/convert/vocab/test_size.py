"""Fitting a vocabulary to the embedding's rows."""

from functools import partial

import pytest
import tokenizers

from ggufpress.convert.vocab.size import fit_size
from ggufpress.core.errors import SourceError, UsageError
from ggufpress.formats.vocab import TokenRoles
from ggufpress.recipes.tokenizer_table import TokenizerTable
from support import trained
from support.vocabs import open_vocab


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """300 plain tokens, then these four."""
    source = trained.byte_bpe(size=300, specials=["<|im_end|>", "<tool_call>", "<|reserved_7|>", "<unused8>"])
    folder = trained.save(source, tmp_path_factory.mktemp("size"), chat_template=trained.CHATML)
    with open_vocab(folder, folder) as vocab:
        yield lambda rows, vocab_only=False, in_use=(), **table: fit_size(
            vocab.tokenizer, TokenizerTable(**table), TokenRoles(in_use=frozenset(in_use)), rows, vocab_only
        )


def test_spare_rows_are_padded(fit):
    assert fit(304) == fit(None) == (304, ())
    assert fit(320) == fit(None, pad_to=320) and fit(320)[0] == 320


def test_trailing_placeholders_are_dropped_and_reported_unless_in_use(fit):
    size, (note,) = fit(302)
    assert size == 302 and "'<|reserved_7|>' (302), '<unused8>' (303)" in note
    with pytest.raises(SourceError, match="<unused8>"):
        fit(302, in_use=[303])


def test_a_special_token_is_spare_if_nothing_uses_it_however_it_is_spelled(fit):
    assert fit(301)[0] == 301
    with pytest.raises(SourceError, match="<tool_call>"):
        fit(301, in_use=[301])


@pytest.mark.parametrize(("special", "named"), [(False, {}), (True, {"pad_token": "<new>"})])
def test_a_token_that_text_or_padding_gives_is_refused_unless_dropped_or_without_tensors(
    special, named, tmp_path
):
    source = trained.byte_bpe(size=300, specials=[])
    source.add_tokens([tokenizers.AddedToken("<new>", special=special)])
    with open_vocab(trained.save(source, tmp_path, **named), tmp_path) as vocab:
        fit = partial(fit_size, vocab.tokenizer, roles=TokenRoles(), rows=300)
        with pytest.raises(SourceError, match="<new>"):
            fit(TokenizerTable(), vocab_only=False)
        assert fit(TokenizerTable(drop=["<new>"]), vocab_only=False)[0] == 300
        assert fit(TokenizerTable(), vocab_only=True)[0] == 301


def test_a_recipe_cannot_drop_what_the_template_uses_or_what_has_a_row(fit):
    with pytest.raises(SourceError, match="A template or stop rule uses"):
        fit(300, drop=["<tool_call>", "<|im_end|>"])
    with pytest.raises(UsageError, match="last row"):
        fit(304, drop=["<tool_call>"])
    with pytest.raises(UsageError, match="pad_to"):
        fit(304, pad_to=320)
