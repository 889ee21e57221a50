"""Every option, declared once. The command line, the API's keywords and the manual's table come from this.

An option that has a `key` is laid over that key of the recipe, and makes stale what the key does.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ..core.errors import UsageError, did_you_mean

PathLike = str | os.PathLike[str]

# The commands that share options. Each group is part of the next.
BUILDING = ("build", "convert", "check", "publish")
VALIDATING = (*BUILDING, "validate")
JUDGING = (*VALIDATING, "audit", "repair")
READING = (*JUDGING, "count", "init", "compare")


@dataclass(frozen=True)
class Option:
    """`name` is its keyword in the API. Its `help` may differ by command, with "" for all the others.

    `value` is what the help calls its value. FILE and FOLDER are paths, N is a whole number of at least
    `least`, and an option with neither a `value` nor `choices` is a switch. `when_absent` is the default in
    words.
    """

    commands: Sequence[str]
    help: str | Mapping[str, str]
    value: str = ""
    choices: Sequence[str] = ()
    least: int | None = None
    repeats: bool = False
    key: str = ""
    when_absent: str = ""
    spelling: str = ""
    name: str = ""

    @property
    def flag(self) -> str:
        return self.spelling or "--" + self.name.replace("_", "-")

    def help_for(self, command: str) -> str:
        if isinstance(self.help, str):
            return self.help
        return self.help.get(command) or self.help[""]


def _option(default: Any, commands: Sequence[str], help: str | Mapping[str, str], **more: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"commands": commands, "help": help, **more})


@dataclass(frozen=True)
class Options:
    """What one command was given. The order here is that of `--help`."""

    # What is built.
    quants: Sequence[str] = _option(
        (),
        (*BUILDING, "init"),
        "A quant, or one of the ladders short, medium and full.",
        value="Q",
        repeats=True,
        spelling="--quant",
        key="quants",
        when_absent="the recipe's, or else Q8_0 and Q4_K_M",
    )
    out: Path | None = _option(
        None,
        (*BUILDING, "repair", "republish", "compare"),
        {
            "compare": "Write the page and the plot to this folder, which is dist unless you choose another.",
            "": "The build folder, which is dist/NAME unless you choose another.",
            "repair": "Write the repaired files to this folder.",
            "republish": "The folder that holds the build folders, which is dist unless you choose another.",
        },
        value="FOLDER",
    )
    name: str | None = _option(
        None,
        BUILDING,
        "The model's name, in its files and on its card.",
        value="NAME",
        key="name",
        when_absent="the source's",
    )
    vocab_only: bool = _option(
        False, BUILDING, "Write one GGUF file that holds the vocabulary and no tensors."
    )
    text_only: bool = _option(False, BUILDING, "Leave out a model's vision and audio.", key="text_only")
    leave_out: Sequence[str] = _option(
        (),
        BUILDING,
        "Build without this part of the model.",
        choices=("audio", "prediction_layers", "drafts"),
        repeats=True,
        key="leave_out",
    )
    draft: PathLike | None = _option(
        None,
        BUILDING,
        "Ship a draft for speculative decoding: a source, or prediction_layers for the model's own.",
        value="SOURCE",
        key="draft",
    )
    adapter_only: bool = _option(
        False, BUILDING, "Write an adapter as a LoRA file, to be loaded on top of its base."
    )

    # How it is quantized.
    fit: int | str | None = _option(
        None, BUILDING, "Make the best file of this size, such as 4.5G or Q4_K_M.", value="SIZE"
    )
    layout: PathLike | None = _option(
        None, BUILDING, "Make a quant with the tensor types of this file, here or on the Hub.", value="GGUF"
    )
    rounding: Literal["ggml", "compensated", "best"] | None = _option(
        None,
        BUILDING,
        "Each of these gives less error at the same size than the one before, and takes longer.",
        choices=("ggml", "compensated", "best"),
        key="rounding",
        when_absent="compensated",
    )
    imatrix: Path | None = _option(
        None,
        BUILDING,
        "An importance matrix in one of llama.cpp's formats.",
        value="FILE",
        key="imatrix.file",
    )
    calibration: Path | None = _option(
        None,
        BUILDING,
        "A text or chats to compute an importance matrix from.",
        value="FILE",
        key="imatrix.calibration",
    )
    sample_calibration: bool = _option(
        False,
        BUILDING,
        "Calibrate on the default text, alone or beside --calibration.",
        key="imatrix.sample",
    )
    split_size: int | str | None = _option(
        None,
        BUILDING,
        "The size of the largest shard, such as 40G.",
        value="SIZE",
        key="split_size",
        when_absent="200G",
    )
    kernels: Literal["numba", "ggml"] = _option(
        "numba",
        BUILDING,
        "Quantize with ggufpress's own kernels, or with ggml's slower ones.",
        choices=("numba", "ggml"),
        when_absent="numba",
    )

    # The source.
    source: PathLike | None = _option(
        None,
        ("audit", "repair", "compare"),
        "The model that the files were made from.",
        value="SOURCE",
        when_absent="the one that the card or the header names",
    )
    revision: str | None = _option(
        None, READING, "The source's branch, tag or commit.", value="REV", key="revision", when_absent="main"
    )
    checkpoint: PathLike | None = _option(
        None,
        (*VALIDATING, "init"),
        "The checkpoint that a GGUF source was made from, for the gate to compare with.",
        value="MODEL",
        key="checkpoint",
    )
    requantize: bool = _option(
        False, (*BUILDING, "init"), "Take a GGUF source that is a quant of under 8 bits.", key="requantize"
    )
    base: PathLike | None = _option(
        None,
        READING,
        "The model that a fine-tune was trained from.",
        value="MODEL",
        key="base",
        when_absent="the one that the adapter names",
    )
    chat_template: Path | None = _option(
        None, READING, "A Jinja template to use in place of the source's.", value="FILE", key="chat.template"
    )
    trust_remote_code: bool = _option(
        False, READING, "Run the source's own tokenizer and model code. This is no sandbox."
    )
    recipes: Path | None = _option(
        None,
        (*READING, "list", "watch", "republish"),
        "The folder of your recipes.",
        value="FOLDER",
        when_absent="./recipes",
    )

    # Where it goes, and what it may replace there.
    private: bool = _option(
        False, ("publish",), "Create the repository as a private one.", key="destination.private"
    )
    allow_public: bool = _option(
        False,
        ("publish", "repair"),
        "Publish openly although the source is gated or private.",
        key="destination.allow_public",
    )
    pr: bool = _option(
        False, ("publish", "repair", "republish"), "Open a pull request instead of committing."
    )
    publish: bool = _option(False, ("repair",), "Replace the files where they stand, in one commit.")
    dry_run: bool = _option(
        False,
        ("publish", "repair", "republish"),
        {
            "": "List every file that would be sent or removed, and who can read the destination.",
            "repair": "Only show the keys that would change.",
            "republish": "Only show what is stale, with the sizes of its files.",
        },
    )
    only: str | None = _option(
        None, ("republish",), "Publish just this one of the models that the recipes cover.", value="SOURCE"
    )
    adopt: bool = _option(
        False,
        (*BUILDING, "repair", "republish"),
        "Replace files of the same name that no manifest of ggufpress lists.",
    )
    prune: bool = _option(
        False,
        (*BUILDING, "republish", "watch"),
        {
            "": "Remove quants that are no longer asked for.",
            "watch": "Count a quant that its recipe no longer lists as stale.",
        },
    )
    remake: bool = _option(
        False,
        (*BUILDING, "republish"),
        "Make the files that are already there again with this command's settings, in place of their own.",
    )
    replace_source: bool = _option(False, BUILDING, "Replace a release that was made from another source.")
    remove: Sequence[str] = _option(
        (),
        ("publish",),
        "Delete a GGUF file at the destination that no manifest lists.",
        value="NAME",
        repeats=True,
    )

    # The gate.
    waivers: Mapping[str, str] = _option(
        {},
        JUDGING,
        "Accept a limit, or let a check fail or not run. The card shows the reason.",
        value="NAME:REASON",
        repeats=True,
        spelling="--waive",
        key="waivers",
    )
    require: Sequence[str] = _option(
        (), (*VALIDATING, "republish"), "Fail if this check does not run.", value="CHECK", repeats=True
    )
    seed: int = _option(
        0, JUDGING, "The seed of the texts that probe the tokenizer.", value="N", when_absent="0"
    )
    corpus: Path | None = _option(
        None,
        JUDGING,
        "Probe the tokenizer with each line and paragraph of this text or these chats too.",
        value="FILE",
    )
    deep: bool = _option(False, JUDGING, "Probe every code point and every token, and random mixes of them.")
    quality_tokens: int | None = _option(
        None,
        VALIDATING,
        "Measure each quant on so many tokens.",
        value="N",
        least=16,
        key="quality.tokens",
        when_absent="256, and 8192 to publish",
    )

    # What `compare` measures.
    baseline: PathLike | None = _option(
        None,
        ("compare",),
        "Measure against this file, here or on the Hub.",
        value="GGUF",
        when_absent="the source's own weights",
    )
    texts: Sequence[str] = _option(
        (),
        ("compare",),
        "Measure on your own prose or chats. Of a chat, only the assistant's tokens are scored.",
        value="TEXT",
        repeats=True,
        spelling="--text",
        when_absent="prose, code, chat and other languages",
    )
    tokens: int = _option(
        8192, ("compare",), "Run each file on about so many tokens.", value="N", least=256, when_absent="8192"
    )

    # The machine, and llama.cpp.
    threads: int | None = _option(
        None,
        (*JUDGING, "count", "republish", "compare"),
        "Use so many threads.",
        value="N",
        least=1,
        when_absent="one for each core",
    )
    memory: int | str | None = _option(
        None,
        JUDGING,
        "The most memory that the gate may use.",
        value="SIZE",
        key="memory",
        when_absent="75% of this machine's",
    )
    # Unlike `memory`, it makes no verdict stale: `watch` runs on another machine.
    machine_memory: int | None = _option(
        None,
        ("republish",),
        "The most memory that the gate may use, where a recipe sets none.",
        value="SIZE",
        spelling="--memory",
        when_absent="75% of this machine's",
    )
    max_disk: int | None = _option(
        None,
        ("check", "publish", "republish", "compare"),
        {
            "": "Work in batches that fit this much disk, such as 80G.",
            "compare": "The most disk to use for the baseline and a download, such as 80G.",
        },
        value="SIZE",
    )
    gpu_layers: int | None = _option(
        None,
        (*VALIDATING, "republish", "compare"),
        "Run so many layers, or with -1 all, on the GPU for sampling and quality. With 0 no GPU is used.",
        value="N",
        least=-1,
        when_absent="none, and only calibration uses a GPU",
    )
    cluster: str | None = _option(
        None,
        ("republish",),
        "Run each model on this Dask scheduler, or with `local` on two workers here.",
        value="ADDRESS",
    )
    runtime: Sequence[str] = _option(
        (),
        (*JUDGING, "republish", "watch", "doctor", "compare"),
        "A llama.cpp to judge with: a folder, an added tag or `pin`. The first one also makes the files.",
        value="RUNTIME",
        repeats=True,
        when_absent="GGUFPRESS_RUNTIME, the recipe's, or else pin",
    )
    llama_cpp: Path | None = _option(
        None,
        BUILDING,
        "A llama.cpp source tree, whose converter replaces the runtime's.",
        value="FOLDER",
        key="llama_cpp.tree",
    )
    llama_cpp_python: Path | None = _option(
        None,
        BUILDING,
        "A Python interpreter that can run that converter.",
        value="FILE",
        key="llama_cpp.python",
    )

    @property
    def thread_count(self) -> int:
        """Found late, since on a cluster the cores that count are the worker's."""
        if self.threads:
            return self.threads
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1


OPTIONS = tuple(Option(name=each.name, **each.metadata) for each in fields(Options))


def options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS if command in option.commands]


def parse_options(keywords: Mapping[str, Any], command: str) -> Options:
    """From the keywords that the API or the command line got. An empty value counts as left out."""
    known = {option.name: option for option in options_of(command)}
    given = {}
    for name, value in sorted(keywords.items()):
        if name not in known:
            raise UsageError(f"{name} is not an option here.", did_you_mean(name, known).strip())
        least = known[name].least
        if value or (value == 0 and least is not None and least <= 0):
            given[name] = _typed(known[name], value)
    return Options(**given)


def _typed(option: Option, value: Any) -> Any:
    if option.value in ("FILE", "FOLDER"):
        return Path(value)
    if option.repeats and not isinstance(value, Mapping):
        if isinstance(value, str | os.PathLike):
            value = [value]
        return tuple(map(os.fspath, value))
    if Options.__annotations__[option.name] == int | None and option.value == "SIZE":
        from .table import parse_size  # It imports pydantic, which `--help` does not need.

        return parse_size(value, option.flag)
    return value
