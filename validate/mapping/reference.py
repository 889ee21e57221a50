"""What transformers computes from the source, in a child process that knows nothing of the mapping."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...convert.checkpoint.defaults import transformers_config
from ...convert.checkpoint.scales import Blocks
from ...core.child import ChildFailed
from ...formats.mapped import ModelKind
from .inputs import Input
from .plan import TOKENS
from .reference_weights import load_state

MODEL_CLASSES = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "reranker": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "embedding": "MODEL_MAPPING",
}


@dataclass(frozen=True)
class Checkpoint:
    """`settings` is the text model's part of config.json. `blocks` are the sizes of a packing's blocks."""

    kind: ModelKind
    config_type: str
    settings: dict[str, Any]
    paths: tuple[Path, ...]
    packing: str | None = None
    blocks: Blocks = ()


def save_answers(
    source: Checkpoint, changes: Mapping[str, Any], inputs: Sequence[Input], path: Path, threads: int
) -> None:
    """Save the logits, token states or scores of all inputs as the rows of one array."""
    import torch

    torch.set_num_threads(threads)
    gc.collect()  # The model of an earlier call must go before this one comes.
    model = _load(source, changes)
    with torch.inference_mode():
        answers = [_answer(model, source.kind, each) for each in inputs]
    np.save(path, answers[0] if len(answers) == 1 else np.concatenate(answers))


def _load(source: Checkpoint, changes: Mapping[str, Any]) -> Any:
    import torch
    import transformers

    config = transformers_config(source.config_type, source.settings)
    config.update(dict(changes) | {"use_cache": False, "return_dict": True, "output_router_logits": False})
    encoder_alone = source.kind == "embedding" and hasattr(config, "num_decoder_layers")
    classes = "MODEL_FOR_TEXT_ENCODING_MAPPING" if encoder_alone else MODEL_CLASSES[source.kind]
    model, loading = getattr(transformers, classes)[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=load_state(source.paths, source.packing, source.blocks),
        dtype=torch.float32,
        attn_implementation="eager",  # The others leave out softcaps and sinks.
        experts_implementation="eager",
        output_loading_info=True,
    )
    # transformers fills what it does not find with noise. BERT's pooler plays no part in token states.
    unused = "pooler." if source.kind == "embedding" else ()
    if missing := sorted(name for name in loading["missing_keys"] if not name.startswith(unused)):
        raise ChildFailed(f"transformers does not find {missing[0]} in the weights.")
    return model.eval()


def _answer(model: Any, kind: ModelKind, given: Input) -> Any:
    import torch

    ids = torch.tensor([given.ids])
    if kind == "causal":
        some = {"logits_to_keep": torch.tensor(given.positions)} if len(given.ids) > TOKENS else {}
        return model(ids, **some).logits[0].numpy()
    if kind == "seq2seq":
        start = getattr(model.config, "decoder_start_token_id", None)
        shifted = [model.config.pad_token_id if start is None else start, *given.ids[:-1]]
        return model(ids, decoder_input_ids=torch.tensor([shifted])).logits[0, given.positions].numpy()
    if kind == "embedding":
        return model(ids).last_hidden_state[0].numpy()
    if given.second_text_from is None:
        return model(ids).logits.numpy()
    types = (torch.arange(len(given.ids)) >= given.second_text_from).long()
    return model(ids, token_type_ids=types[None]).logits.numpy()
