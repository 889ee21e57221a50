import pytest

from ggufpress.core.errors import UsageError
from ggufpress.text.infill import infill_prompts
from support.chats import BEGIN, FINIS, source_of, write_infill_source, write_source

GAP = ("<gap_before>", "<gap_after>", "<gap_fill>")


def test_the_suffix_gets_no_implicit_space_and_keeps_its_own(tmp_path):
    source = source_of(write_infill_source(tmp_path))
    assert infill_prompts(source.tokenizer, source.roles.infill, [("x =", "  y"), ("", "y")]) == [
        source.ids("<s>", "▁<PRE>", "▁x", "▁=", "▁<SUF>", "▁", "▁y", "▁<MID>"),
        source.ids("<s>", "▁<PRE>", "▁<SUF>", "y", "▁<MID>"),
    ]
    slots = ("fim_pre", "fim_suf", "fim_mid", "eos", "eot")
    ids = source.ids("▁<PRE>", "▁<SUF>", "▁<MID>", "</s>", "▁<EOT>")
    assert source.roles.tokens.special_ids == dict(zip(slots, ids, strict=True))
    assert source.roles.tokens.metadata["ggufpress.infill.order"].data == "prefix-first"


def test_the_recipe_names_tokens_and_their_order(tmp_path):
    write_source(tmp_path, None, special=GAP, add_bos_token=True)
    assert source_of(tmp_path).roles.infill is None
    table = {"prefix": GAP[0], "suffix": GAP[1], "middle": GAP[2], "order": "suffix-first"}
    source = source_of(tmp_path, infill=table)
    assert infill_prompts(source.tokenizer, source.roles.infill, [("a", "b")]) == [
        [BEGIN, *source.ids(GAP[1], "b", GAP[0], "a", GAP[2])]
    ]
    assert source.roles.infill.end == FINIS


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"prefix": GAP[0]}, "no token is known for suffix, middle"),
        ({"prefix": "<gap_befor>"}, "Did you mean <gap_before>"),
        ({"prefix": GAP[0], "suffix": GAP[0], "middle": GAP[2]}, "share a token"),
    ],
)
def test_a_wrong_table_is_refused(tmp_path, table, cause):
    with pytest.raises(UsageError, match=cause):
        source_of(write_source(tmp_path, None, special=GAP), infill=table)
