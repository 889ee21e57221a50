"""What transformers computes from the source, in a child process that knows nothing of the mapping."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from ..core.turns import run_in_turns
from ..formats.proof import TOKENS, Answer, Input
from .checkpoint import Checkpoint


@dataclass(frozen=True)
class Variation:
    """What is changed for one run."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    # Noise as from a type that loses this share of the weights' energy.
    rounding_error: float = 0.0
    # How many experts there are, and how many a token uses. With these, the routers are watched.
    experts: tuple[int, int] | None = None
    # This prediction layer runs in place of the model.
    prediction_layer: int | None = None


def load_answers(source: Checkpoint, folder: Path, count: int) -> list[Answer]:
    """What `save_answers` saved."""
    answers = []
    for number in range(count):
        rows = np.load(folder / f"{number}.npy", mmap_mode="r")
        for path in source.dense:  # They are linear, and llama.cpp applies them to single tokens too.
            rows = rows @ load_file(path)["linear.weight"].astype(np.float32).T
        if source.kind == "embedding" and source.pooling == "mean":
            answers.append(Answer(rows, rows.mean(axis=0)))
        else:
            answers.append(Answer(rows, rows[0 if source.pooling == "cls" else -1]))
    return answers


def save_answers(
    source: Checkpoint, variation: Variation, inputs: Sequence[Input], folder: Path, threads: int
) -> None:
    """Each input's logits, token states or scores. The weights are read once for all of them."""
    import torch

    from .changes import masks_by_position
    from .routers import Routers

    torch.set_num_threads(threads)
    model, answer = _load(source, variation)
    folder.mkdir(exist_ok=True)

    def save(number: int, given: Input) -> None:
        torch.set_num_threads(threads)
        experts = variation.experts
        with torch.no_grad(), Routers(model, experts, given, folder, number) if experts else nullcontext():
            np.save(folder / f"{number}.npy", answer(given).numpy())

    with masks_by_position():
        run_in_turns([partial(save, *numbered) for numbered in enumerate(inputs)])


def _load(source: Checkpoint, variation: Variation) -> tuple[Any, Callable[[Input], Any]]:
    """The model, and the function that has it answer."""
    from .changes import add_noise_to_inputs, with_noisy_weights
    from .model import class_and_config, load_model
    from .prediction import PredictionLayer
    from .weights import load_state

    if variation.prediction_layer is not None:
        layer = PredictionLayer(source, variation.settings, variation.prediction_layer)
        return layer.model, layer.logits
    model_class, config = class_and_config(source, variation.settings)
    state = load_state(source, as_text_model=not source.code and not hasattr(config, "text_config"))
    if variation.rounding_error:
        state = with_noisy_weights(state, variation.rounding_error)
    model = load_model(source, model_class, config, state)
    if variation.rounding_error:
        add_noise_to_inputs(model, variation.rounding_error)
    return model, partial(_answer, model, source)


def _answer(model: Any, source: Checkpoint, given: Input) -> Any:
    import torch

    from .changes import position_options

    ids = torch.tensor([given.ids])
    accepted = inspect.signature(model.forward).parameters
    if source.verdict_tokens:
        yes, no = model(ids, logits_to_keep=1).logits[0, -1, list(source.verdict_tokens)]
        return (yes - no).reshape(1, 1)
    if source.kind == "causal":
        options = position_options(given)
        if len(given.ids) > TOKENS and "logits_to_keep" in accepted:
            options["logits_to_keep"] = torch.tensor(given.compared_rows)
        logits = model(input_ids=ids, **options).logits[0, :, given.compared_logits]
        return logits if len(logits) == len(given.compared_rows) else logits[given.compared_rows]
    if source.kind == "seq2seq":
        start = getattr(model.config, "decoder_start_token_id", None)
        shifted = [model.config.pad_token_id if start is None else start, *given.ids[:-1]]
        logits = model(ids, decoder_input_ids=torch.tensor([shifted])).logits[0]
        return logits[given.compared_rows, given.compared_logits]
    if source.kind == "embedding":
        return model(ids).last_hidden_state[0]
    if given.second_text_from is None or "token_type_ids" not in accepted:
        return model(ids).logits
    types = (torch.arange(len(given.ids)) >= given.second_text_from).long()
    return model(ids, token_type_ids=types[None]).logits
