"""How much disk a build needs, and how it fits a small one: in batches of quants, or shard by shard."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...convert.quantize.rounding import moments_size
from ...convert.script.conversion import SCRIPT_OUTPUT
from ...core.errors import UsageError
from ...core.overlay import origin_of
from ...core.sizes import human_size
from ...formats.header import Header, encode_header
from ...formats.header_reader import read_header
from ...formats.tensor_types import byte_count
from ...hub.files import HubFiles
from ...validate.mapping.lengths import source_lengths
from ...validate.mapping.plan import plan_proof, proof_plans
from ...validate.quants.baseline import scratch_bytes
from ..release.artifact import LORA, PROJECTOR, Artifact
from ..source import Source
from .plan import Plan

DISK_BLOCK = 4096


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
        # Compensated tensors wait in files of their own until their batch is written.
        written = sum(self.outputs[quant] * (1 if quant.rounding == "ggml" else 2) for quant in batch)
        return self.download + self.held + max(self.alone, self.beside + written)

    @property
    def smallest(self) -> int:
        if not (least := self.least_stream):
            return self._for_whole_quants
        return min(self._for_whole_quants, self.held + least.held + least.source_room + least.proof_room)

    @property
    def _for_whole_quants(self) -> int:
        return max(map(self.peak, self._units()))

    def stream(self, max_disk: int | None) -> Stream | None:
        """None unless only streaming fits.

        Spare room lets the proof run a larger part, and saves downloads.
        """
        if not (max_disk and self.least_stream and self.smallest <= max_disk < self._for_whole_quants):
            return None
        proof_room = self.least_stream.proof_room + max_disk - self.smallest
        return replace(self.least_stream, proof_room=proof_room, for_whole_quants=self._for_whole_quants)

    def batches(self, max_disk: int | None) -> list[tuple[Artifact, ...]]:
        """Few batches, as each reads the source again: the largest quant goes to the first that has room."""
        if max_disk is None or self.stream(max_disk):
            return [tuple(self.outputs)]
        if max_disk < self.smallest:
            raise UsageError(
                f"--max-disk is {human_size(max_disk)}, and the smallest disk that works is "
                f"{human_size(self.smallest, up=True)}.",
                "Raise it, leave out the largest quant, or lower --memory, which bounds scratch files. "
                "With a small --split-size, most models can be made and sent one shard at a time.",
            )
        batches: list[tuple[Artifact, ...]] = []
        for unit in self._units():
            roomy = (n for n, batch in enumerate(batches) if self.peak(batch + unit) <= max_disk)
            if (number := next(roomy, None)) is None:
                batches.append(unit)
            else:
                batches[number] += unit
        return batches

    def _units(self) -> list[tuple[Artifact, ...]]:
        """Largest first. A projector goes with the smallest quant, beside which it is loaded."""
        quants = self.outputs.keys() - {PROJECTOR}
        *larger, smallest = sorted(quants, key=lambda quant: (-self.outputs[quant], quant.label))
        return [*((quant,) for quant in larger), (smallest, *self.outputs.keys() & {PROJECTOR})]


def plan_disk(plan: Plan, *, gated: bool) -> DiskPlan:
    source, model = plan.source, plan.subject.model
    outputs = {artifact: sum(plan.file_sizes(artifact).values()) for artifact in plan.files}
    # Each scratch file also has a header, and so has the file on which the vocabulary is judged.
    held = 2 * len(encode_header(Header(plan.subject.metadata)))
    downloads = [files.sizes[name] for files, name in missing_weights(plan)]
    alone = beside = 0
    if plan.scripted:
        held += read_header(plan.subject.scratch / SCRIPT_OUTPUT).data_size
    if model and gated:
        alone = plan_proof(model, source_lengths(source.files), source.memory).disk
        quants = [artifact.label for artifact in plan.files if artifact.mix]
        beside = scratch_bytes(model, quants, source.memory, source.quality_tokens)
    if model and any(artifact.rounding != "ggml" for artifact in outputs):
        held += moments_size(model)
    if model and plan.uses_imatrix and not source.recipe.imatrix.file:
        alone = max(alone, byte_count("BF16", sum(math.prod(tensor.shape) for tensor in model.tensors)))
    return DiskPlan(outputs, sum(downloads), held, alone, beside, _least_stream(plan, downloads))


def missing_weights(plan: Plan) -> list[tuple[HubFiles, str]]:
    """The weight files that are still to be downloaded, each with its repository."""
    model = plan.subject.model
    places = [origin_of(plan.source.files, name) for name in (model.weight_files if model else ())]
    return [(files, name) for files, name in places if isinstance(files, HubFiles) and not files.cached(name)]


def _least_stream(plan: Plan, downloads: Sequence[int]) -> Stream | None:
    """Streaming runs no quant, so it is only for quants that come in shards anyway."""
    source, model = plan.source, plan.subject.model
    if not model or model.kind != "causal" or plan.scripted or not can_stream(source, plan.files):
        return None
    proofs = proof_plans(model, source_lengths(source.files))
    parts = [proof.disk for proof in proofs if proof.part and proof.memory <= source.memory]
    if not parts or all(len(files) == 1 for files in plan.files.values()):
        return None
    projector = sum(plan.file_sizes(PROJECTOR).values()) if PROJECTOR in plan.files else 0
    headers = sum(
        len(encode_header(header)) + DISK_BLOCK for files in plan.files.values() for header in files.values()
    )
    # Threads that work side by side may read two source files.
    towers = 4 * projector  # The projector's proof copies their tensors, which may be F32 where it is Q8_0.
    shard = max(plan.file_sizes().values())
    return Stream(sum(sorted(downloads)[-2:]), max(min(parts), shard, towers), shard, headers + projector)


def can_stream(source: Source, artifacts: Iterable[Artifact]) -> bool:
    """False if making them means running the whole model."""
    for artifact in artifacts:
        searches = artifact.rounding != "ggml" or (artifact.mix and artifact.mix.size)
        if searches or artifact == LORA or (artifact.uses_imatrix and not source.recipe.imatrix.file):
            return False
    return True
