"""Print the counts, and each fault that the gate missed."""

import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import get_args

import click

from .beside import MODELFILES, TOWERS, modelfile_trials, projector_trials
from .outcomes import Kind, Outcome, Sample
from .trials import FAMILIES, TEMPLATES, family_trials, template_trials

LEAST_CAUGHT = 0.99


@click.command()
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Plant this share of the faults.")
@click.option("--models", type=int, help="Draw so many of the families, the towers and the templates.")
@click.option("--only", multiple=True, help="A family or a template, by name.")
@click.option("--seed", type=int, default=0)
def main(share: float, models: int | None, only: Sequence[str], seed: int) -> None:
    jobs = []
    for trials, names in (
        (family_trials, list(FAMILIES)),
        (projector_trials, list(TOWERS)),
        (template_trials, list(TEMPLATES)),
        (modelfile_trials, list(MODELFILES)),
    ):
        drawn = Random(seed).sample(names, min(models, len(names))) if models else names
        jobs += [(trials, name, Sample(share, seed)) for name in drawn if name in only or not only]
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        outcomes = [outcome for found in pool.map(_run, *zip(*jobs, strict=True)) for outcome in found]
    click.echo("| Faults in | Planted | With an effect | Caught |\n| --- | ---: | ---: | ---: |")
    for kind in get_args(Kind):
        click.echo(_row(kind, [outcome for outcome in outcomes if outcome.kind == kind]))
    click.echo(_row("all", outcomes))
    kept = [outcome for outcome in outcomes if outcome.caught_by is not None]
    if not kept or sum(bool(outcome.caught_by) for outcome in kept) < LEAST_CAUGHT * len(kept):
        raise SystemExit(f"The gate must catch {LEAST_CAUGHT:.0%} of the faults that have an effect.")


def _run(trials: Callable[[str, Path, Sample], list[Outcome]], name: str, sample: Sample) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        outcomes = trials(name, Path(folder), sample)
    click.echo(_row(name, outcomes), err=True)
    for outcome in outcomes:
        if outcome.caught_by == "":
            click.echo(f"Missed: {outcome.fault}")
    return outcomes


def _row(title: str, outcomes: Sequence[Outcome]) -> str:
    kept = [outcome for outcome in outcomes if outcome.caught_by is not None]
    return f"| {title} | {len(outcomes):,} | {len(kept):,} | {sum(bool(each.caught_by) for each in kept):,} |"
