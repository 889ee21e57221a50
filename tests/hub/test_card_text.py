"""Placeholders in a publisher's own text, and the names of fitted files."""

import pytest

from ggufpress.formats.quants import quant_name
from ggufpress.hub.card_layout import with_placeholders


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{repo} and `{repo}`", "me/lab\\_-\\_m and `me/lab_-_m`"),
        ("```sh\nrun {repo}\n\n`a`\n```\n{repo}", "```sh\nrun me/lab_-_m\n\n`a`\n```\nme/lab\\_-\\_m"),
        ("A lone ` and\n\n{repo} `", "A lone ` and\n\nme/lab\\_-\\_m `"),
        ("`{name}`", "`a'<b>`"),
    ],
)
def test_a_value_is_escaped_outside_code_and_cannot_end_code(text, expected):
    assert with_placeholders(text, {"repo": "me/lab_-_m", "name": "a`<b>"}) == expected


@pytest.mark.parametrize(
    ("typed", "name"),
    [("4500000000_FIT", "4_5G_FIT"), ("10000000000B_FIT", "10G_FIT"), ("3000000001_FIT", "3_000000001G_FIT")],
)
def test_a_fitted_quant_has_no_number_in_its_name_that_llama_server_cannot_read(typed, name):
    assert quant_name(typed) == name
