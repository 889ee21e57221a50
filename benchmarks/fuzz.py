"""Fuzz one parser with atheris: fuzz.py PARSER [libFuzzer's options]. Its inputs are kept in .cache/fuzz."""

import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggufpress"]):
    from support.parsers import PARSERS, parses

warnings.simplefilter("ignore")
program, name, *options = sys.argv
corpus = Path(".cache/fuzz", name, "corpus")
corpus.mkdir(parents=True, exist_ok=True)
path = corpus.with_name("tried") / "file"
path.parent.mkdir(exist_ok=True)
for number, seed in enumerate(PARSERS[name][0](path)):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(
    [program, str(corpus), f"-artifact_prefix={corpus.parent}/", *options],
    lambda data: parses(name, data, path),
)
atheris.Fuzz()
