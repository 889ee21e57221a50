"""`make coverage`: prove each type, and write the table or hold a sample to it."""

import json
import multiprocessing
import re
import signal
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from random import Random
from types import SimpleNamespace

import click
import transformers

from ggufpress.convert.mapping.families import map_model, unmapped_because
from ggufpress.convert.script.conversion import script_model
from ggufpress.core.errors import GgufpressError
from ggufpress.core.source import FolderFiles
from ggufpress.runtime import script
from support.fork_server import run_script_in_a_fork
from support.parts import llama_cpp_tree
from support.proofs import prove

from .models import shared_types, write_checkpoint
from .page import cause_of, read_results, write_results

SECONDS_A_TYPE = 120


def outcome(class_name, folder):
    try:
        source = write_checkpoint(class_name, folder / "source")
    except Exception as error:
        return "", "not tried", f"No tiny model: {type(error).__name__}: {error}"
    files = FolderFiles(source)
    mapper = "converter" if unmapped_because(files) else "ggufpress"
    try:
        if mapper == "ggufpress":
            model = map_model(files)
        else:
            model = script_model(script.Script(llama_cpp_tree()), files, folder, header_only=False)
        check = prove(source, folder, model)
    except GgufpressError as error:
        return mapper, "refused", error.cause
    except Exception as error:
        return (
            mapper,
            "not tried",
            f"transformers does not run the tiny model: {type(error).__name__}: {error}",
        )
    if check.status == "failed" and not check.figures:
        return mapper, "does not run", check.summary.partition(": ")[2]
    result = {"passed": "proved", "failed": "wrong", "not_run": "not tried"}.get(check.status, check.status)
    if result == "proved":
        return mapper, result, ""
    return (
        mapper,
        result,
        " ".join(limit.description for limit in check.limits) or check.summary.partition(" against")[0],
    )


def trial(class_name):
    """In a process of its own, which some types crash or fill."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def work():
            signal.alarm(SECONDS_A_TYPE)
            in_place = nullcontext(SimpleNamespace(call=lambda function, *arguments: function(*arguments)))
            script.Child, script._complaint = lambda *_, **__: in_place, run_script_in_a_fork
            (folder / "result").write_text(json.dumps(outcome(class_name, folder)))

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        if process.exitcode:
            return "", "not tried", "the trial crashed, or ran out of time"
        mapper, result, detail = json.loads((folder / "result").read_text())
    return mapper, result, " ".join(re.sub(r"/\S*/", "", detail).split())


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--sample", type=int, help="Try so many types, and fail if one has another result than the table."
)
@click.option("--seed", type=int, default=0)
def main(names, sample, seed):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018 - imported once, before the forks
    types = shared_types(llama_cpp_tree())
    results = {name: result for name, result in read_results().items() if name in types}
    chosen = Random(seed).sample(sorted(types), sample) if sample else names or types
    changed = []
    for model_type in chosen:
        mapper, result, detail = trial(types[model_type])
        click.echo(f"{model_type}: {result}. {detail:.200}")
        found, listed = (result, cause_of(mapper, result, detail)), results.get(model_type, ("", ""))
        if found[0] != listed[0] or (result == "proved" and found != listed):
            changed.append(model_type)
        results[model_type] = found
    if sample and changed:
        raise SystemExit(f"The table is out of date for {', '.join(changed)}. Run `make coverage`.")
    if not sample:
        write_results(results)


main()
