"""`make configs`: build and gate a tiny random model under each config.json that is named."""

import json
import tempfile
from pathlib import Path

import click
import transformers

from ggufpress import pipeline
from support.shrunk import shrunk_checkpoint

PROOFS = ("source_outputs", "projector_outputs")


def outcome(config, folder):
    source = shrunk_checkpoint(folder / "tiny", config)
    try:
        report = pipeline.build(source, quants=["Q8_0"], out=folder / "out", require=["source_outputs"])
    except pipeline.GateError as error:
        return False, " ".join(check.summary for check in error.report.failures)
    except pipeline.GgufpressError as error:
        return False, error.cause
    proofs = [f"{check.name} {check.status}" for check in report.checks if check.name in PROOFS]
    limits = [limit.name for check in report.checks if check.name in PROOFS for limit in check.limits]
    return True, ", ".join([*proofs, *limits, *(note for note in report.notes if "left out" in note)])


@click.command()
@click.argument("configs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(configs):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = False
    for path in configs:
        with tempfile.TemporaryDirectory() as folder:
            built, detail = outcome(json.loads(path.read_bytes()), Path(folder))
        click.echo(f"{path}: {'built' if built else 'FAILED'}. {detail}")
        failed |= not built
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
