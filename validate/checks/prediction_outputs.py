"""A layer that predicts a further token gives what transformers' `MtpModel` does, from the same states.

These layers take no part in an ordinary run, so `source_outputs` cannot see a fault in them. Both sides get
the states that transformers computed, which leaves the prediction layer as the only thing that can differ.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...convert.script.staging import stage
from ...core.child import ChildFailed
from ...core.errors import OldRuntimeError
from ...core.events import step
from ...core.files import scratch_folder
from ...formats.header import Metadata
from ...formats.mapped import PREDICTION_LAYERS
from ...formats.report import Check, not_run, of_disk, of_memory
from ...formats.vocab import vocabulary_keys
from ...measure.scratch_model import EXACT, write_scratch_model
from ...measure.texts import builtin_prose
from ...runtime.ggml import Floats
from ...runtime.library import runtime_child
from ...runtime.prediction import drafted_logits
from ..definition import CheckDefinition
from ..mapping.distance import Answer, measure
from ..mapping.inputs import Input
from ..mapping.reference import reference_child
from ..mapping.unmapped import memory_needed
from ..subject import Resources, Source

NAME = "prediction_outputs"
TOKENS = 64


def prediction_outputs(source: Source, metadata: Metadata, resources: Resources) -> list[Check]:
    model, files = source.model, source.files
    assert model
    if model.packing or model.adapted:
        return [not_run(NAME, "The source is packed, or an adapter.")]
    needed = memory_needed(files)
    if needed > resources.memory:
        return [not_run(NAME, "The source is too large for the memory allowed.", shortage=of_memory(needed))]
    if resources.proof_disk:
        weights = sum(files.sizes[name] for name in model.weight_files)
        return [not_run(NAME, "The disk does not hold the whole source.", shortage=of_disk(2 * weights))]
    given = Input(tuple(source.encode(builtin_prose())[:TOKENS]))
    with scratch_folder(resources.scratch) as folder, step("Proving the prediction layer"):
        stage(files, folder / "source", header_only=False)
        try:
            with reference_child() as child:
                states, expected = child.call(_drafted_by_transformers, folder / "source", given.ids)
        except ChildFailed:
            return [
                not_run(
                    NAME,
                    "transformers does not run this family's prediction layer.",
                )
            ]
        write_scratch_model(model, vocabulary_keys(metadata), EXACT, folder / "model.gguf", resources.threads)
        try:
            with runtime_child() as child:
                found = child.call(
                    drafted_logits, folder / "model.gguf", given.ids[1:], states, resources.threads
                )
        except OldRuntimeError as error:
            return [not_run(NAME, error.cause)]
        except ChildFailed as failure:
            return [Check(name=NAME, status="failed", summary=failure.cause, effect="weights")]
    [distance] = measure("causal", [given], [Answer(found)], [[Answer(expected)]])
    # Where two experts all but tie, rounding picks the other one for that token.
    is_right = distance.close or distance.mostly_close
    summary = f"In F32, the first prediction layer gives {distance.text} against transformers."
    return [
        Check(
            name=NAME,
            status="passed" if is_right else "failed",
            summary=summary,
            figures=distance.figures,
            effect=None if is_right else "weights",
        )
    ]


def _drafted_by_transformers(folder: Path, ids: Sequence[int]) -> tuple[Floats, Floats]:
    import torch
    import transformers
    from transformers import modeling_layers

    layers: Any = modeling_layers
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    tokens = torch.tensor([ids])
    # The class looks for the layer's weights under the number that the published model gives it.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    drafter = layers.MtpModel.from_pretrained(model)
    with torch.no_grad():
        states = model.model(tokens[:, :-1]).last_hidden_state
        positions = torch.arange(len(ids) - 1)[None]
        cache = transformers.cache_utils.MtpCache(config=drafter.config)
        drafted = drafter.forward_layer(0, states, positions, cache, input_ids=tokens[:, 1:])
        return states[0].numpy(), model.lm_head(drafted)[0].numpy()


CHECK = CheckDefinition(
    name=NAME,
    stage="mapping",
    order=4,
    revision=2,
    in_each_runtime=False,
    run=lambda subject, _: prediction_outputs(subject.source, subject.built.metadata, subject.resources),
    applies=lambda subject: subject.source.model and subject.source.model.setting(PREDICTION_LAYERS),
    needs=("torch",),
    needed_to_publish=True,
    leave_out="--leave-out prediction_layers",
)
