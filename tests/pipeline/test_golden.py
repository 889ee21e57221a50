"""A stage's output may change only with a new revision number. Add a line here; never edit one."""

import hashlib
import re
import tomllib
from pathlib import Path

from ggufpress.core.digests import digest_of
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import read_imatrix
from ggufpress.formats.manifest import Manifest
from ggufpress.formats.source_card import SourceCard
from ggufpress.hub.card import render_card
from ggufpress.hub.report_page import render_report
from ggufpress.pipeline.release.inputs import STAGES
from support.parts import ROOT
from support.press import PLAIN, run_json, tensor_bytes

GOLDEN = {
    ("header", 1): "2d874b7435a4bb39",
    ("header", 2): "2d874b7435a4bb39",
    ("header", 3): "278eed9a8c54a353",
    ("header", 4): "b7cc4690d9c7a501",
    ("tensors", 1): "e6e27e1a533578c8",
    ("imatrix", 1): "6041cde5fba3a01e",
    ("gate", 1): "8d5ae9ef8b9af86d",
    ("gate", 12): "d74109c5b15fc181",
    ("gate", 17): "d74109c5b15fc181",
    ("gate", 18): "d74109c5b15fc181",
    ("gate", 64): "ae903eeb18fdd37e",
    ("gate", 66): "ae903eeb18fdd37e",
    ("card", 1): "291d2435c4e76446",
    ("card", 2): "2fafb9359450cb14",
    ("card", 3): "2be966ae83052db1",
    ("card", 4): "684c6d11de56a05a",
    ("card", 5): "684c6d11de56a05a",
}
# The revisions of the stages in each version of ggufpress.
VERSIONS = {"0.2.0": {"header": 4, "tensors": 1, "imatrix": 1, "gate": 66, "card": 5}}


def test_a_new_revision_comes_with_a_new_version_and_that_with_its_upgrade_steps():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert VERSIONS[version] == STAGES
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_each_stage_gives_the_output_of_its_revision(source, bare_machine):
    Path("text.txt").write_text("The ferry leaves at nine, and the last one is back before dark. " * 30)
    quants = ("--quant", "F32", "--quant", "Q8_0", "--quant", "Q4_K_M")
    report = run_json("build", source, *quants, "--calibration", "text.txt", "--out", "out", PLAIN)
    manifest = Manifest.model_validate_json((ROOT / "tests/formats/samples/manifest-1.json").read_bytes())
    mixed = read_header(Path("out/small-Q4_K_M.gguf"))
    # Whatever depends on the processor's rounding is left out, or rounded.
    outputs = {
        "header": {key: [value.kind, value.data] for key, value in mixed.metadata.items()},
        "tensors": [
            [(tensor.name, tensor.type) for tensor in mixed.tensors],
            [hashlib.sha256(tensor_bytes(Path(f"out/small-{q}.gguf"))).hexdigest() for q in ("F32", "Q8_0")],
        ],
        "imatrix": {
            name: [f"{entry.sums.sum():.0e}", entry.counts.tolist()]
            for name, entry in read_imatrix(Path("out/small-imatrix.gguf")).entries.items()
        },
        "gate": [
            [check["name"], check["status"], check["figures"].get("probes"), check["figures"].get("tokens")]
            for check in report["checks"]
            if check["name"] != "chat_stops"
        ],
        "card": [
            vars(render_card(manifest, SourceCard(license="mit"), "Text.", "a/b")),
            render_report(manifest.report),
        ],
    }
    found = {(stage, STAGES[stage]): digest_of(outputs[stage])[:16] for stage in STAGES}
    assert found == {key: GOLDEN.get(key) for key in found}
