"""A release of more files than the Hub takes in one commit still appears at once, or not at all."""

import hashlib

import pytest

from ggufpress.core.errors import AccessError
from ggufpress.hub.hub_destination import HubDestination

REPO, NAMES = "you/many", [f"{number}.gguf" for number in range(110)]


@pytest.fixture
def staged(hub, tmp_path):
    hub.put(REPO, {"old.gguf": "old"})

    def stage(**options):
        place = HubDestination(REPO, **options)
        for name in NAMES:
            (tmp_path / name).write_text(name)
            place.stage(name, tmp_path / name, hashlib.sha256(name.encode()).hexdigest())
        return place

    return stage


def titles(hub):
    return [title for title, _ in hub.repos[REPO].proposals if title]


def test_the_parts_are_merged_together_even_after_a_failure(hub, staged):
    hub.plant("commit/refs", 503)
    staged().commit("Release", ["old.gguf"])
    assert ({*hub.repos[REPO].files}, titles(hub)) == ({*NAMES}, [])


def test_a_pull_request_is_left_open_and_whole(hub, staged):
    assert staged(pull_request=True).commit("Release").endswith("/discussions/1")
    repo = hub.repos[REPO]
    [(title, commit)] = repo.proposals
    assert title.startswith("Release") and {*repo.commits[commit]} == {*NAMES, "old.gguf"}
    assert [*repo.files] == ["old.gguf"]


def test_nothing_is_merged_if_the_branch_moves_meanwhile(hub, staged):
    hub.plant("commit/refs", action=lambda: hub.put(REPO, {"theirs.txt": "new"}))
    with pytest.raises(AccessError, match="moved during this run"):
        staged().commit("Release")
    assert ([*hub.repos[REPO].files], titles(hub)) == (["old.gguf", "theirs.txt"], [])
