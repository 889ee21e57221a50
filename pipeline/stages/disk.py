"""How much disk a build needs, and how it fits a small one: in batches of quants, or shard by shard."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...calibrate.search import TRIED_MIXES
from ...convert.quantize.rounding import compensated_tensors
from ...convert.script.conversion import SCRIPT_OUTPUT
from ...core.errors import UsageError
from ...core.overlay import origin_of
from ...core.sizes import human_size
from ...formats.header import Header, encode_header
from ...formats.header_reader import read_header
from ...formats.mapped import MappedModel
from ...formats.tensor_types import byte_count
from ...hub.files import HubFiles
from ...measure.scratch_model import calibration_size
from ...reference.lengths import source_lengths
from ...validate.mapping.plan import plan_proof
from ...validate.quants.baseline import scratch_bytes
from ..release.artifact import PROJECTOR, Artifact
from ..release.reuse import tensors_of
from ..request import Request
from .headers import Headers, file_size, file_sizes
from .model import Model

DISK_BLOCK = 4096
SAMPLED_TEXT_BYTES = 1 << 18


@dataclass(frozen=True)
class Stream:
    """Bytes of disk when one shard is made at a time.

    The proof's room later holds a shard, and more source.
    """

    source_room: int
    proof_room: int
    largest_shard: int
    # The headers of all shards, and the projector.
    held: int
    # What it would take to make and run each quant whole.
    for_whole_quants: int = 0

    @property
    def source_room_after_proof(self) -> int:
        return self.source_room + self.proof_room - self.largest_shard


@dataclass(frozen=True)
class DiskPlan:
    """Bytes. Of the scratch files, `held` stay throughout, `alone` are gone before any output is written, and
    `beside` come and go with each batch. `least_stream` is None if the model cannot be streamed.
    """

    outputs: Mapping[Artifact, int]
    download: int
    held: int
    alone: int
    beside: int
    least_stream: Stream | None = None

    def peak(self, batch: tuple[Artifact, ...]) -> int:
        written = sum(self.outputs[quant] for quant in batch)
        return self.download + self.held + max(self.alone, self.beside + written)

    @property
    def smallest(self) -> int:
        least = self.least_stream
        if not least:
            return self._for_whole_quants
        return min(self._for_whole_quants, self.held + least.held + least.source_room + least.proof_room)

    @property
    def _for_whole_quants(self) -> int:
        return max(map(self.peak, self._units()))

    def stream(self, max_disk: int | None) -> Stream | None:
        """None unless only streaming fits. Spare room holds more of the source, which saves downloads."""
        if not (max_disk and self.least_stream and self.smallest <= max_disk < self._for_whole_quants):
            return None
        source_room = self.least_stream.source_room + max_disk - self.smallest
        return replace(self.least_stream, source_room=source_room, for_whole_quants=self._for_whole_quants)

    def batches(self, max_disk: int | None) -> list[tuple[Artifact, ...]]:
        """Few batches, as each reads the source again: the largest quant goes to the first that has room."""
        if max_disk is None or self.stream(max_disk):
            return [tuple(self.outputs)]
        if max_disk < self.smallest:
            raise UsageError(
                f"--max-disk is {human_size(max_disk)}, and the smallest disk that works is "
                f"{human_size(self.smallest, up=True)}.",
                "Raise it, leave out the largest quant, or lower --memory, which bounds scratch files. "
                "With a small --split-size and --rounding ggml, most models can be made and sent one shard "
                "at a time.",
            )
        batches: list[tuple[Artifact, ...]] = []
        for unit in self._units():
            for number, batch in enumerate(batches):
                if self.peak(batch + unit) <= max_disk:
                    batches[number] += unit
                    break
            else:
                batches.append(unit)
        return batches

    def _units(self) -> list[tuple[Artifact, ...]]:
        """Largest first. A projector and drafts go with the smallest quant, beside which they are loaded."""
        companions = [artifact for artifact in self.outputs if artifact.is_companion]
        quants = self.outputs.keys() - companions
        *larger, smallest = sorted(quants, key=lambda quant: (-self.outputs[quant], quant.label))
        return [*((quant,) for quant in larger), (smallest, *companions)]


def plan_disk(request: Request, model: Model, expected: Headers, scratch: Path, *, gated: bool) -> DiskPlan:
    outputs = {artifact: sum(map(file_size, files.values())) for artifact, files in expected.items()}
    # Each scratch file also has a header, and so has the file on which the vocabulary is judged.
    held = 2 * len(encode_header(Header(model.metadata)))
    mapped = model.mapped
    if not mapped:
        return DiskPlan(outputs, download=0, held=held, alone=0, beside=0)

    alone = beside = 0
    if mapped.scripted:
        # With an adapter, the converter runs on the base too.
        held += read_header(scratch / SCRIPT_OUTPUT).data_size * (2 if mapped.base else 1)
    if gated:
        memory = request.gate.memory
        if not request.checkpoint.reference_file:
            alone = plan_proof(mapped, source_lengths(request.checkpoint.files), memory).disk
        quants = {artifact.label: size for artifact, size in outputs.items() if artifact.mix}
        beside = scratch_bytes(mapped, quants, memory, request.gate.quality_tokens)
    held += _rounded_bytes(mapped, expected)
    if any(artifact.uses_imatrix for artifact in expected):
        held += _matrix_bytes(mapped)
        if not request.recipe.imatrix.file:
            alone = max(alone, calibration_size(mapped))
        if any(artifact.mix and artifact.mix.size for artifact in expected):
            alone = max(alone, 2 * calibration_size(mapped))  # A trial's file lies beside that one.
    downloads = [files.sizes[name] for files, name in missing_weights(request, model)]
    least_stream = _least_stream(request, mapped, expected, downloads)
    return DiskPlan(outputs, sum(downloads), held, alone, beside, least_stream)


def _matrix_bytes(mapped: MappedModel) -> int:
    """The matrix lies in the scratch folder, and for a killed run also in another, beside its text."""
    columns = 0
    for tensor in mapped.tensors:
        columns += math.prod(tensor.shape[:-2]) * tensor.shape[-1]
    return 2 * byte_count("F32", columns) + SAMPLED_TEXT_BYTES


def _rounded_bytes(mapped: MappedModel, expected: Headers) -> int:
    """Compensated tensors wait in files of their own. Standard mixes share those that have the same type."""
    shared: dict[tuple[str, str], int] = {}
    total = 0
    for artifact, files in expected.items():
        if artifact.rounding == "ggml" or not artifact.mix:
            continue
        infos = compensated_tensors(mapped, None, tensors_of(files))
        sizes = {(info.name, info.type): info.size + DISK_BLOCK for info in infos}
        if artifact.mix.size:
            total += TRIED_MIXES * sum(sizes.values())
        if artifact.rounding == "best":
            total += sum(sizes.values())
        elif not artifact.mix.size:
            shared |= sizes
    return total + sum(shared.values())


def missing_weights(request: Request, model: Model) -> list[tuple[HubFiles, str]]:
    """The weight files that are still to be downloaded, each with its repository."""
    missing = []
    for name in model.mapped.weight_files if model.mapped else ():
        files, name_there = origin_of(request.checkpoint.files, name)
        if isinstance(files, HubFiles) and not files.cached(name_there):
            missing.append((files, name_there))
    return missing


def _least_stream(
    request: Request, mapped: MappedModel, expected: Headers, downloads: Sequence[int]
) -> Stream | None:
    """Streaming runs no quant, so it is only for quants that come in shards anyway."""
    if mapped.kind != "causal" or mapped.scripted or not can_stream(request, expected):
        return None
    if all(len(files) == 1 for files in expected.values()):
        return None

    proof = plan_proof(mapped, source_lengths(request.checkpoint.files), request.gate.memory)
    projector = sum(map(file_size, expected.get(PROJECTOR, {}).values()))
    headers = 0
    for files in expected.values():
        headers += sum(len(encode_header(header)) + DISK_BLOCK for header in files.values())
    largest_shard = max(file_sizes(expected).values())
    return Stream(
        source_room=sum(sorted(downloads)[-2:]),  # Threads that work side by side may read two source files.
        proof_room=max(proof.disk, largest_shard),
        largest_shard=largest_shard,
        held=headers + projector,
    )


def can_stream(request: Request, artifacts: Iterable[Artifact]) -> bool:
    """False if making them means running the whole model."""
    for artifact in artifacts:
        is_fitted = artifact.mix and artifact.mix.size
        computes_matrix = artifact.uses_imatrix and not request.recipe.imatrix.file
        if (
            is_fitted
            or computes_matrix
            or artifact.rounding != "ggml"
            or artifact.role in ("adapter", "draft")
        ):
            return False
    return True
