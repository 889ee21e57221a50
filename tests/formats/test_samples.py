"""What users stored under each format opens whole. The samples are never edited."""

import json
import tomllib
from pathlib import Path

import pytest

from ggufpress.core.errors import UsageError
from ggufpress.core.source import FolderFiles
from ggufpress.formats.manifest import read_manifest
from ggufpress.formats.report import Report
from ggufpress.recipes.reader import read_recipe

SAMPLES = Path(__file__).with_name("samples")
MANIFEST = json.loads((SAMPLES / "manifest-1.json").read_text(encoding="utf-8"))


def opened(tmp_path, data):
    (tmp_path / "manifest.json").write_text(json.dumps(data))
    return read_manifest(FolderFiles(tmp_path))


def test_a_recipe():
    path = SAMPLES / "recipe-1.toml"
    stored = tomllib.loads(path.read_text())
    stored["projector"] = stored["llama_cpp"].pop("mmproj")
    assert read_recipe(path).model_dump(mode="json", exclude_unset=True) == stored


def test_a_projectors_own_key_wins_over_the_former_one(tmp_path):
    (tmp_path / "r.toml").write_text('source = "a/b"\nprojector = "Q8_0"\nllama_cpp.mmproj = "F32"')
    assert read_recipe(tmp_path / "r.toml").projector == "Q8_0"


def test_a_report():
    stored = json.loads((SAMPLES / "report-1.json").read_text(encoding="utf-8"))
    assert Report.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored


def test_a_manifest(tmp_path):
    assert opened(tmp_path, MANIFEST).model_dump(mode="json", exclude_unset=True) == MANIFEST


def test_a_newer_manifest_asks_for_an_upgrade_and_another_tools_is_not_ours(tmp_path):
    with pytest.raises(UsageError, match="Upgrade"):
        opened(tmp_path, MANIFEST | {"format": 99})
    assert opened(tmp_path, {"format": 2, "layers": []}) is None


def test_a_manifest_with_a_role_of_a_later_release_is_refused_by_name(tmp_path):
    later = MANIFEST | {"files": [MANIFEST["files"][0] | {"role": "hologram"}]}
    with pytest.raises(UsageError, match="the role 'hologram', which a newer ggufpress"):
        opened(tmp_path, later)


def test_a_manifest_cannot_claim_a_file_outside_its_folder(tmp_path):
    assert opened(tmp_path, MANIFEST | {"files": [MANIFEST["files"][0] | {"name": "../theirs"}]}) is None
