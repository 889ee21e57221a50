"""The options that several commands take."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

FILE = click.Path(dir_okay=False)
FOLDER = click.Path(file_okay=False)


def taking(*decorators: Decorator) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def complete_source(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    from ..recipes.catalogue import recipe_paths

    names = [CompletionItem(name) for name in recipe_paths() if name.startswith(start.lower())]
    return names or [CompletionItem(start, type="file")]


def _complete_quant(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    from ..formats.quants import FILE_TYPES

    return [name for name in FILE_TYPES if name.startswith(start.upper())]


def _parse_waivers(context: click.Context, _: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    waivers = {
        check.strip(): reason.strip() for check, _, reason in (value.partition(":") for value in values)
    }
    if not all(waivers.values()):
        raise click.BadParameter(
            'a waiver needs a reason, as in --waive "round_trip:the source is lossy too".'
        )
    return waivers


def flag(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, help=text)


def source_option(text: str, *, required: bool = False) -> Decorator:
    return click.option(
        "--source", metavar="SOURCE", required=required, shell_complete=complete_source, help=text
    )


SOURCE = click.argument("source", shell_complete=complete_source)
RECIPES = click.option("--recipes", type=FOLDER, help="The folder of your recipes.  [default: ./recipes]")
THREADS = click.option("--threads", type=click.IntRange(min=1), metavar="N", help="[default: all cores]")
QUANT = click.option(
    "--quant",
    "quants",
    metavar="Q",
    multiple=True,
    shell_complete=_complete_quant,
    help="A quant, or the ladder short, medium or full; repeat for more.  "
    "[default: the recipe's, else Q8_0 and Q4_K_M]",
)
ADOPT = flag("--adopt", "Replace files of the same name that no manifest of ggufpress lists.")
PRUNE = flag("--prune", "Remove quants that are no longer asked for.")
REMAKE = flag("--remake", "Make standing files again with this command's settings, in place of their own.")
ALLOW_PUBLIC = flag("--allow-public", "Publish openly although the source is gated or private.")
PULL_REQUEST = flag("--pr", "Open a pull request instead of committing.")
MAX_DISK = click.option(
    "--max-disk", metavar="SIZE", help="Work in batches that fit this much disk, such as 80G."
)

RUNTIME = click.option(
    "--runtime",
    metavar="DIR",
    multiple=True,
    help="A llama.cpp to judge with: a folder, an added tag or `pin`. Repeat for more; the first produces.",
)
GPU_LAYERS = click.option(
    "--gpu-layers",
    type=click.IntRange(min=-1),
    metavar="N",
    help="Put so many layers, or with -1 all, on the GPU for importance matrices and quality.",
)

SOURCE_OPTIONS = (
    click.option("--revision", metavar="REV", help="The source's branch, tag or commit."),
    click.option(
        "--base",
        metavar="MODEL",
        help="The model that a fine-tune was trained from.  [default: the adapter's]",
    ),
    click.option(
        "--chat-template",
        type=FILE,
        help='A Jinja file to use in place of the source\'s template. In a recipe: chat.template = "FILE".',
    ),
    flag("--trust-remote-code", "Run the source's own tokenizer and model code. This is no sandbox."),
    RECIPES,
)
GATE_OPTIONS = (
    *SOURCE_OPTIONS,
    THREADS,
    RUNTIME,
    click.option(
        "--waive",
        "waivers",
        metavar="NAME:REASON",
        multiple=True,
        callback=_parse_waivers,
        help="Accept a limit, or let a check fail or not run. The card shows the reason.",
    ),
    click.option("--seed", type=int, metavar="N", help="The seed of the probes.  [default: 0]"),
    click.option("--corpus", type=FILE, help="Probe with each line and paragraph of this text too."),
    flag("--deep", "Probe every code point and every token, and random mixes of them."),
    click.option(
        "--memory", metavar="SIZE", help="The gate's cap on memory.  [default: 75% of this machine's]"
    ),
)
REQUIRE = click.option(
    "--require", metavar="CHECK", multiple=True, help="Fail if this check does not run; repeat for more."
)
VALIDATE_OPTIONS = (
    *GATE_OPTIONS,
    REQUIRE,
    GPU_LAYERS,
    click.option(
        "--quality-tokens",
        type=click.IntRange(min=16),
        metavar="N",
        help="Measure each quant on so many tokens.  [default: 256, and 8192 to publish]",
    ),
)
BUILD_OPTIONS = (
    SOURCE,
    QUANT,
    click.option("--out", type=FOLDER, help="The build folder.  [default: dist/<name>]"),
    click.option("--name", help="The model's name, in its files and on its card.  [default: the source's]"),
    flag("--vocab-only", "Write one GGUF with no tensors."),
    flag("--text-only", "Leave out a model's vision and audio."),
    click.option(
        "--leave-out",
        type=click.Choice(["audio", "prediction_layers"]),
        multiple=True,
        help="Build without this part of the model; repeat for more.",
    ),
    flag("--adapter-only", "Write an adapter as a LoRA GGUF, to be loaded on top of its base."),
    click.option("--imatrix", type=FILE, help="An importance matrix in one of llama.cpp's formats."),
    click.option("--fit", metavar="SIZE", help="Make the best file of this size, such as 4.5G or Q4_K_M."),
    flag("--sample-calibration", "Have the model write a calibration text, alone or beside --calibration."),
    click.option(
        "--rounding",
        type=click.Choice(["ggml", "compensated"]),
        help="compensated gives less error at the same size, and takes longer.  [default: ggml]",
    ),
    click.option("--calibration", type=FILE, help="A text to compute an importance matrix from."),
    click.option("--split-size", metavar="SIZE", help="The largest shard, such as 40G.  [default: 200G]"),
    click.option(
        "--kernels", type=click.Choice(["numba", "ggml"]), help="Whose quantizers.  [default: numba]"
    ),
    click.option(
        "--llama-cpp", type=FOLDER, help="A llama.cpp tree, whose converter replaces the runtime's."
    ),
    click.option(
        "--llama-cpp-python", type=FILE, metavar="PYTHON", help="An interpreter that can run that script."
    ),
    ADOPT,
    PRUNE,
    REMAKE,
    flag("--replace-source", "Replace a release that was made from another source."),
    *VALIDATE_OPTIONS,
)


FOUND_SOURCE = source_option("The source model.  [default: the card's base_model, else the header's]")
NAMES = click.argument("names", metavar="[RECIPE]...", nargs=-1, shell_complete=complete_source)
