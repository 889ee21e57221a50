"""A model with its towers, loaded once for all the trials of a child process."""

from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .settings import make_config

_models: dict[tuple[Path, float], Any] = {}


def whole_model(source: Checkpoint, folder: Path, rounding_error: float = 0) -> Any:
    """With a `rounding_error`, it gets noise as from a type that loses this share of the energy."""
    import transformers

    from .changes import add_noise_to_inputs, with_noisy_weights
    from .model import load_model
    from .weights import load_state

    if (folder, rounding_error) not in _models:
        config = make_config(source.written["model_type"], source.written)
        # transformers lists some models that hear only among those from sequence to sequence.
        whole = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
        whole = whole or transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
        state = load_state(source, as_text_model=False)
        if rounding_error:
            state = with_noisy_weights(state, rounding_error)
        model = _models[folder, rounding_error] = load_model(source, whole, config, state, with_towers=True)
        if rounding_error:
            add_noise_to_inputs(model, rounding_error)
    return _models[folder, rounding_error]
