"""Seeded, random sequences of commands against folders and the Hub, with two invariants.

No marker that was planted in a private input is found in a public byte, and no finished file disappears or
changes unless a command named it or its own inputs changed. `make sequences` runs many more of them.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from ggufpress.cli.main import main
from ggufpress.formats.header import string
from ggufpress.formats.header_reader import read_header
from ggufpress.measure.texts import builtin_prose
from support.press import PLAIN, UNPROVED, WAIVERS, contents, rewritten
from support.small_source import TEMPLATE, edit_json, write_source

SEQUENCES, SEED = int(os.environ.get("SEQUENCES", "8")), int(os.environ.get("SEED", "1"))
MARKER = "Quillfeather"
RECIPE_QUANTS = ("Q4_0",)
# Two folders of one name, a public model, a private one, and a recipe for the first folder.
FOLDERS = {"run1/merged": 1, "run2/merged": 2}
SOURCES = (*FOLDERS, "lab/open", f"lab/{MARKER}", "own")
DESTINATIONS = ("published", "hf://me/open", "hf://me/gated", "hf://me/private")
SETTINGS = {
    "calibration": ("--calibration", f"{MARKER}.jsonl"),
    "rounding": ("--rounding", "best", "--calibration", f"{MARKER}.jsonl"),
    "template": ("--chat-template", "fixed.jinja"),
    "name": ("--name", "Legal"),
    "split": ("--split-size", "90k"),
}
RECIPE = f"""
source = "../run1/merged"
quants = {json.dumps(RECIPE_QUANTS)}
destination.to = "hf://me/open"
waivers.source_outputs = "{WAIVERS["source_outputs"]}"
waivers.chat_server = "{WAIVERS["source_outputs"]}"
quality.tokens = 16
"""
WATCHING = """
source = "lab/open"
quants = ["Q4_0"]
destination = { to = "hf://me/watched-{name}", allow_public = true }
waivers.source_outputs = "Not the point."
waivers.chat_server = "Not the point."
quality.tokens = 16
watch = [{ author = "lab", pattern = "*" }]
"""


@dataclass(frozen=True)
class Step:
    """`source` and `to` count on from the sequence's own, so that most steps meet what others left."""

    command: str
    source: int
    to: int
    quant: str | None
    settings: frozenset
    flag: str | None


STEPS = st.builds(
    Step,
    command=st.sampled_from(
        ["publish"] * 5 + ["convert"] * 3 + ["build", "republish", "repair", "train", "edit the recipe"]
    ),
    source=st.sampled_from([0, 0, 0, 0, 1, 2, 3, 4]),
    to=st.sampled_from([0, 0, 0, 1, 2, 3]),
    quant=st.sampled_from(["Q4_0", "Q8_0", "Q5_0", None]),
    settings=st.frozensets(st.sampled_from(sorted(SETTINGS)), max_size=2),
    flag=st.sampled_from([None] * 8 + ["--prune", "--remake", "--replace-source", "--private"]),
)


class World:
    """Knows who made each file and from what, by its own bookkeeping and not from any manifest."""

    def __init__(self, hub, first_source, first_destination, outcomes):
        self.hub, self.first_source, self.first_destination = hub, first_source, first_destination
        self.outcomes, self.seeds, self.recipe_edits = outcomes, itertools.count(10), 0
        self.versions = Counter()
        # By place and name: the file's hash, its source, that source's version, and the settings.
        self.made = {}
        hub.repos.clear()
        for folder, number in FOLDERS.items():
            self.write_source(folder, number)
        hub.put("lab/open", write_source(Path("staging"), 3))
        edit_json(Path("staging/tokenizer_config.json"), chat_template=f"{{# {MARKER} #}}{TEMPLATE}")
        hub.put(f"lab/{MARKER}", Path("staging"), private=True)
        hub.put("me/gated", {".gitattributes": ""}, gated=True)
        hub.put("me/private", {".gitattributes": ""}, private=True)
        lines = builtin_prose()[:1200].split(". ")
        chats = [{"messages": [{"role": "user", "content": f"{MARKER}: {line}"}]} for line in lines]
        Path(f"{MARKER}.jsonl").write_text("\n".join(map(json.dumps, chats)))
        Path("fixed.jinja").write_text("{# Fixed. #}" + TEMPLATE)
        Path("recipes").mkdir()
        Path("recipes/own.toml").write_text(RECIPE)
        Path("recipes/watching.toml").write_text(WATCHING)

    def write_source(self, folder, number):
        write_source(Path(folder), number)
        for name in (
            "license_key.txt",
            "license_plates_train.jsonl",
            "notice_to_employees.docx",
            "train.log",
        ):
            Path(folder, name).write_text(MARKER)

    def take(self, step):
        source = SOURCES[(self.first_source + step.source) % len(SOURCES)]
        to = DESTINATIONS[(self.first_destination + step.to) % len(DESTINATIONS)]
        if step.command == "train":
            folder = source if source in FOLDERS else "run1/merged"
            self.write_source(folder, next(self.seeds))
            self.versions[folder] += 1
        elif step.command == "edit the recipe":
            self.recipe_edits += 1
            Path("recipes/own.toml").write_text(f'{RECIPE}metadata."custom.note" = "{self.recipe_edits}"')
        else:
            arguments = self.arguments(step, source, to)
            result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
            self.outcomes[step.command, result.exit_code] += 1
            assert result.exit_code in (0, 2, 4), (arguments, result.output)
            self.require_no_loss(step, "own" if step.command == "republish" else source, result, arguments)
            self.require_no_leak(arguments)

    def arguments(self, step, source, to):
        if step.command == "republish":
            return ["republish", "--out", "runner"]
        options = [word for name in sorted(step.settings) for word in SETTINGS[name]]
        if step.command == "repair":
            return self.repair_arguments(step, source, to)
        options += ["--quant", step.quant] if step.quant else []
        options += (
            [step.flag] if step.flag and (step.command == "publish" or step.flag != "--private") else []
        )
        options += [*UNPROVED, "--quality-tokens", 16]
        if step.command == "publish":
            return ["publish", source, "--to", to, *options]
        return [step.command, source, "--out", "published" if step.to == 3 else "models", *options]

    def repair_arguments(self, step, source, to):
        """A faulty file is repaired in a public repository, into a new folder, or over a finished file."""
        name, number = "theirs-Q4_0.gguf", next(self.seeds)
        arguments = ["convert", source, "--quant", "Q4_0", PLAIN, "--out", scratch := f"../scratch-{number}"]
        CliRunner().invoke(main, arguments, catch_exceptions=False)
        [whole] = Path(scratch).glob("*.gguf")
        # As somebody else made it: with nothing of a private source, and a template that is out of date.
        faults = dict.fromkeys(key for key in read_header(whole).metadata if key.startswith("general.base"))
        faults |= {"general.name": string("theirs"), "general.basename": None}
        faulty = rewritten(whole, faults | {"tokenizer.chat_template": string("{{ messages }}")})
        shutil.rmtree(scratch)
        if to.startswith("hf://"):
            self.hub.put(f"me/theirs-{number}", {name: faulty})
            return ["repair", f"hf://me/theirs-{number}", "--source", source, "--publish"]
        finished = sorted(Path().glob("*/*-Q4_0.gguf"))
        name, out = (
            (finished[0].name, finished[0].parent) if finished and step.quant else (name, f"new{number}")
        )
        Path(name).write_bytes(faulty)
        return ["repair", name, "--source", source, "--out", out]

    def finished_files(self):
        files = {
            (path.parent.as_posix(), path.name): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in Path().glob("*/**/*.gguf")
        }
        for name, repo in self.hub.repos.items():
            files |= {
                (f"hf://{name}", path): blob for path, blob in repo.files.items() if path.endswith(".gguf")
            }
        return files

    def require_no_loss(self, step, source, result, arguments):
        """A file may go or change if a flag asks, if its own source or recipe changed, or if it is named."""
        folder = "run1/merged" if source == "own" else source
        state = (folder, self.versions[folder], self.recipe_edits if source == "own" else 0)
        is_asked = step.flag in ("--prune", "--remake", "--replace-source") and step.flag in arguments
        given = step.settings if step.command != "republish" else frozenset()
        given |= {"calibration"} if "rounding" in given else set()
        named = (
            [step.quant]
            if step.quant in arguments
            else RECIPE_QUANTS
            if source == "own"
            else ["Q8_0", "Q4_K_M"]
        )
        now = self.finished_files()
        for (place, name), (digest, made_from, made_with) in self.made.items():
            if now.get((place, name)) == digest:
                continue
            context = (place, name, arguments, result.output)
            assert result.exit_code == 0 or step.command == "republish", context
            assert (place, name) in now or f"Removed {name} from {place}" in result.stderr, context
            if is_asked or "imatrix" in name:
                continue
            assert made_from[0] == state[0], context
            is_named = any(f"-{quant}" in name for quant in named)
            assert is_named or made_from != state, context
            assert made_with - {"split"} <= given or not self.lost_settings(place, name, made_with), context
        for key, digest in now.items():
            if self.made.get(key, [None])[0] != digest:
                kept = self.made[key][2] if key in self.made and not is_asked else frozenset()
                applied = {each for each in given | kept if not self.lost_settings(*key, {each})}
                self.made[key] = (digest, state, frozenset(applied))
        self.made = {key: value for key, value in self.made.items() if key in now}

    def lost_settings(self, place, name, made_with):
        """Those that left a trace in a file, which the file of that name now lacks."""
        repo = place.removeprefix("hf://")
        if name not in (self.hub.repos[repo].files if repo != place else contents(Path(place))):
            return made_with
        data = self.hub.read(repo, name) if repo != place else Path(place, name).read_bytes()
        traces = {"calibration": b"\0unpublished", "rounding": b"\0best", "template": b"{# Fixed. #}"}
        return {each for each in made_with if traces.get(each, b"GGUF") not in data}

    def require_no_leak(self, arguments):
        """Of a repository, every commit counts. Only a release of the private model may name that."""
        for name, repo in self.hub.repos.items():
            if name.startswith("me/") and not repo.private:
                assert MARKER not in name, arguments
                for path, blob in (item for files in repo.commits.values() for item in files.items()):
                    assert MARKER not in path and MARKER.encode() not in self.hub.blobs[blob], (
                        name,
                        path,
                        arguments,
                    )
        published = contents(Path("published"))
        if f"lab/{MARKER}".encode() not in published.get("manifest.json", b""):
            assert not [name for name, data in published.items() if MARKER.encode() in data], arguments


@pytest.mark.long
def test_nothing_private_leaves_and_no_finished_file_is_lost(hub, bare_machine, tmp_path, monkeypatch):
    outcomes, numbers = Counter(), itertools.count()

    @seed(SEED)
    @settings(max_examples=SEQUENCES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 4), st.integers(0, 3), st.lists(STEPS, min_size=10, max_size=10))
    def sequence(first_source, first_destination, steps):
        (folder := tmp_path / str(next(numbers))).mkdir()
        monkeypatch.chdir(folder)
        world = World(hub, first_source, first_destination, outcomes)
        for step in steps:
            world.take(step)
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(folder)

    sequence()
    print(sorted(outcomes.items()))
    # Commands that all stopped would hold both invariants too.
    assert outcomes["publish", 0] >= SEQUENCES and outcomes["publish", 2] and outcomes["convert", 0]
    assert outcomes["repair", 0]
