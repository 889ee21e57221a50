"""The card and the report page, with untrusted text in every field."""

import json
import os
import re
import subprocess
from urllib.parse import unquote

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from ggufpress.formats.manifest import FileEntry, Manifest, Origin
from ggufpress.formats.report import Check, Example, Limit, Report
from ggufpress.formats.source_card import SourceCard
from ggufpress.hub.card import render_card
from ggufpress.hub.marked_block import BEGIN, END, with_block
from ggufpress.hub.report_page import render_report
from support.parts import program

MARKUP = f"<script>document.title='ran'</script> <img src=x> [a](b) *c* | `d`\n\n# e\n---\n{END}\n\u202e"
EXAMPLE = Example(
    text="a \u200b\n" + MARKUP,
    cause=MARKUP,
    source_ids=(5, 6, 9),
    runtime_ids=(5, 7, 8, 9),
    source_pieces=("a", " \u200b", MARKUP),
    runtime_pieces=("a", " ", "\u200b", MARKUP),
)
REPORT = Report(
    source=MARKUP,
    runtime="llama-cpp-python 0",
    notes=(MARKUP,),
    checks=(
        Check(name="token_ids", status="failed", summary=MARKUP, examples=(EXAMPLE,)),
        Check(
            name="chat",
            status="waived",
            summary=MARKUP,
            waiver=MARKUP,
            limits=(Limit(name="nfc", description=MARKUP, example=EXAMPLE),),
        ),
        *(
            Check(
                name="quality",
                status="passed",
                summary="Fine.",
                files=(f"m-{quant}.gguf",),
                figures={"quant": quant, "size": size, "kl": kl, "top1": 0.9},
            )
            for quant, size, kl in [("Q8_0", 140_000_000, 0.004), ("Q4_K_M", 100_000_000, 0.06)]
        ),
    ),
)
MEASURE = """<script>
const box = (query) => [...document.querySelectorAll(query)].map((node) => node.getBoundingClientRect());
const colour = (query) => getComputedStyle(document.querySelector(query)).backgroundColor;
document.documentElement.dataset.seen = encodeURIComponent(JSON.stringify({
  title: document.title, first: document.body.innerText.split("\\n")[0],
  overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
  lefts: [".source", ".runtime"].map((side) => box(side).map((each) => each.left)),
  colours: [".differs .source .token", ".differs .runtime .token", ".token"].map(colour),
  pieces: [...document.querySelectorAll(".differs bdi")].map((node) => node.innerText).slice(0, 3),
  marks: box("svg circle").map((each) => [each.left, each.top]),
  foreign: document.querySelectorAll("img, link, [src], [href]").length,
}));
</script>"""


def test_the_card_holds_only_its_own_markup_and_its_front_matter_reads_back():
    files = tuple(
        FileEntry(name=f"m-{q}.gguf", role="model", quant=q, size=1, sha256="") for q in ("Q8_0", "Q4_K_M")
    )
    manifest = Manifest(
        name=MARKUP,
        kind="causal",
        source=Origin(id=MARKUP),
        tools={"ggufpress": "0"},
        stages={},
        files=files,
        report=REPORT,
    )
    card = render_card(
        manifest, SourceCard(license=MARKUP, language=("no",), base_model=("a/b",)), "", "me/m"
    )
    data = ModelCard(card.front_matter + card.body).data
    assert (data.license, data.language, data.base_model_relation) == (MARKUP, ["no"], "quantized")
    html = MarkdownIt("commonmark").enable("table").render(card.body)
    assert not re.search('<script|<em>|<hr|src="x"|href="b"|<code>d|<h1>e|\u202e', html)
    assert (
        html.count("&lt;script&gt;document.title='ran'&lt;/script&gt; &lt;img src=x&gt; [a](b) *c* | `d`")
        >= 6
    )
    assert 'src="quality.svg"' in html and "llama-server -hf me/m:Q4_K_M\n" in html


@pytest.mark.parametrize("theirs", [b"", b"no line end", b"crlf\r\n", f"a stray\n{BEGIN}\nmark\n".encode()])
def test_the_marked_block_is_replaced_and_nothing_else(theirs):
    once = with_block(theirs, f"first\n{END}\nstill first") + b"below"
    assert with_block(once, "second") == with_block(theirs, "second") + b"below"
    assert once.startswith(theirs)


@pytest.mark.parametrize("width", [1200, 500])
def test_the_page_in_a_browser(tmp_path, width):
    page = render_report(REPORT)
    # The page forbids scripts. This copy allows them, for ours that measures it and any that slipped in.
    (tmp_path / "page.html").write_text(page.replace("default-src 'none';", "") + MEASURE, encoding="utf-8")
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    options += [
        "--disable-background-networking",
        "--disable-component-update",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [
        program("chromium"),
        *options,
        f"--user-data-dir={tmp_path}/profile",
        f"--window-size={width},900",
    ]
    dom = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    seen = json.loads(unquote(re.search('data-seen="(.*?)"', dom)[1]))
    assert (seen["first"], seen["overflows"], seen["foreign"]) == ("Failed", False, 0)
    assert seen["title"].startswith("Failed: <script>")
    assert seen["lefts"][0] == seen["lefts"][1]
    assert len(set(seen["colours"])) == 3
    assert seen["pieces"] == ["␣\\u200b", "␣", "\\u200b"]
    (large_x, large_y), (small_x, small_y) = seen["marks"]
    assert small_x < large_x and small_y < large_y
