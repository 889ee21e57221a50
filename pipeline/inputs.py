"""Hashes of everything that an output, a verdict or the card depends on. No weight is downloaded for them."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from ..convert.checkpoint.select import config_files, weight_files
from ..convert.script.conversion import script_inputs
from ..core.digests import digest_of, file_digest
from ..core.documents import read_user_text
from ..core.errors import UsageError
from ..formats.manifest import Hashes
from ..runtime.library import runtime_version
from ..text.tokenizer_files import tokenizer_files
from .job import PROJECTOR, VOCAB, Job
from .provenance import descriptive_keys

# Raise a stage's number when its output changes. The golden tests fail until that is done.
STAGES = {"header": 1, "tensors": 1, "imatrix": 1, "gate": 1, "card": 1}


class Inputs:
    def __init__(self, job: Job) -> None:
        self.job = job

    def of_quant(self, quant: str) -> Hashes:
        job, recipe = self.job, self.job.recipe
        header = self._vocabulary | {
            "metadata": digest_of(job.name, {k: v.data for k, v in descriptive_keys(job).items()}),
            "header_stage": str(STAGES["header"]),
        }
        if quant == VOCAB:
            return header
        tensors = {
            "weights": self.weights,
            **({"script": script_inputs(job.script, job.files)} if job.script else {}),
        }
        if quant == PROJECTOR:
            return tensors | {"mix": digest_of(recipe.llama_cpp.mmproj, job.stem)}
        mix = job.mix(quant)
        return {
            **tensors,
            **header,
            "mix": digest_of(mix.base, list(mix.types.items())),
            "layout": digest_of(recipe.split_size, recipe.bare_first_shard),
            "tensors_stage": str(STAGES["tensors"]),
            **(self._imatrix if job.uses_imatrix(quant) else {}),
        }

    def of_verdict(self, quant: str) -> Hashes:
        recipe, probes = self.job.recipe, self.job.probes
        quality = recipe.quality
        return {
            "file": digest_of(self.of_quant(quant)),
            "thresholds": digest_of(quality.tokens, quality.cap(quant), _text(quality.text), recipe.memory),
            "waivers": digest_of(recipe.waivers),
            "probes": digest_of(probes.seed, probes.deep, probes.corpus),
            "runtime": runtime_version(),
            "gate_stage": str(STAGES["gate"]),
        }

    def of_card(self, repo: str | None) -> str:
        return digest_of(asdict(self.job.card), self.job.recipe.card.text, repo, STAGES["card"])

    @cached_property
    def weights(self) -> str:
        return self._of_files(weight_files(self.job.files))

    @cached_property
    def _vocabulary(self) -> dict[str, str]:
        names, recipe = self.job.files.sizes, self.job.recipe
        configs = config_files(names)
        # Only what the recipe says counts, so that a key added in a later release makes nothing stale.
        tables = [t.model_dump(exclude_defaults=True) for t in (recipe.tokenizer, recipe.chat, recipe.infill)]
        own_files = [name for name in tokenizer_files(names) if name not in configs]
        return {"config": self._of_files(configs), "tokenizer": digest_of(self._of_files(own_files), tables)}

    @cached_property
    def _imatrix(self) -> dict[str, str]:
        table = self.job.recipe.imatrix
        if table.file and not table.file.is_file():
            raise UsageError(f"The importance matrix {table.file} is not a file.", "Check the path.")
        origin = file_digest(table.file) if table.file else _text(table.calibration)
        return {
            "calibration": digest_of(origin, table.chunk_tokens, table.chunks),
            "imatrix_stage": str(STAGES["imatrix"]),
        }

    def _of_files(self, names: Iterable[str]) -> str:
        return digest_of({name: self.job.files.digest(name) for name in names})


def _text(path: Path | None) -> str | None:
    return read_user_text(path) if path else None
