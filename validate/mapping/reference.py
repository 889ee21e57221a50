"""What transformers computes from the source, in a child process that knows nothing of the mapping."""

import gc
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from ...convert.checkpoint.adapter import AdaptedFiles
from ...convert.checkpoint.defaults import transformers_config
from ...convert.checkpoint.lazy import Array
from ...convert.checkpoint.packing import Packing, read_packing
from ...convert.checkpoint.pooling import module_folders
from ...convert.checkpoint.ranking import verdict_tokens
from ...convert.checkpoint.weights import NOT_TEXT, plain_name
from ...convert.mapping.families import text_config
from ...core.child import Child, ChildFailed
from ...core.documents import read_json
from ...core.source import SourceFiles
from ...formats.mapped import ModelKind
from .distance import Answer
from .inputs import Input
from .own_code import load_own_model
from .plan import TOKENS
from .reference_adapter import PeftAdapter, peft_adapter, with_adapter
from .reference_changes import at_positions, imitate_rounding, replace_routers
from .reference_weights import load_state

MODEL_CLASSES = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "reranker": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "embedding": "MODEL_MAPPING",
}


@dataclass(frozen=True)
class Checkpoint:
    """`settings` is the text model's part of config.json."""

    kind: ModelKind
    config_type: str
    settings: dict[str, Any]
    paths: tuple[Path, ...]
    packing: Packing | None = None
    adapter: PeftAdapter | None = None
    # All of config.json, for a text model that transformers runs only inside its multimodal one.
    written: Mapping[str, Any] = field(default_factory=dict)
    # A folder with the source's own classes, if they are the reference.
    code: Path | None = None
    # Of a decoder that ranks: the ids of yes and no.
    verdict_tokens: tuple[int, int] | None = None
    # The files of sentence-transformers' Dense modules.
    dense: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Variation:
    """What is changed for one run: settings, the matrix of every router, or the precision of all matrices."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    router: Array | None = None
    rounding_error: float = 0.0


def read_checkpoint(kind: ModelKind, files: SourceFiles, weight_files: Sequence[str]) -> Checkpoint:
    adapter = None
    if isinstance(files, AdaptedFiles):
        adapter = peft_adapter(files)
        files = files.base
    written = read_json(files, "config.json")
    paths = tuple(map(files.fetch, weight_files))
    answers_in_words = kind == "reranker" and "CausalLM" in str(written.get("architectures"))
    return Checkpoint(
        kind,
        *text_config(written),
        paths,
        read_packing(files, written),
        adapter,
        written,
        verdict_tokens=verdict_tokens(files) if answers_in_words else None,
        dense=tuple(files.fetch(f"{folder}/model.safetensors") for folder in module_folders(files, "Dense")),
    )


def reference_child(code: Path | None = None) -> Child:
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if code:
        return Child(
            "The source's model code", untrusted=True, env=env | {"HF_MODULES_CACHE": str(code / "modules")}
        )
    return Child("transformers", env=env)


def load_answers(folder: Path, count: int, pooling: str, dense: Sequence[Path] = ()) -> list[Answer]:
    """What `save_answers` saved."""
    answers = []
    for number in range(count):
        rows = np.load(folder / f"{number}.npy", mmap_mode="r")
        for path in dense:  # They are linear, and llama.cpp applies them to single tokens too.
            rows = rows @ load_file(path)["linear.weight"].astype(np.float32).T
        pooled = rows.mean(axis=0) if pooling == "mean" else rows[0 if pooling == "cls" else -1]
        answers.append(Answer(rows, pooled))
    return answers


def save_answers(
    source: Checkpoint, variation: Variation, inputs: Sequence[Input], folder: Path, threads: int
) -> int:
    """Save each input's logits, token states or scores. Gives the number of routers that were replaced."""
    import torch

    torch.set_num_threads(threads)
    gc.collect()  # The model of an earlier call must go before this one comes.
    model = _load(source, variation.settings)
    folder.mkdir(exist_ok=True)
    with torch.no_grad():
        routers = 0 if variation.router is None else replace_routers(model, variation.router)
        if variation.rounding_error:
            imitate_rounding(model, variation.rounding_error)
        for number, given in enumerate(inputs):
            np.save(folder / f"{number}.npy", _answer(model, source, given))
    return routers


def _load(source: Checkpoint, changes: Mapping[str, Any]) -> Any:
    model, loading = load_own_model(source.code, source.kind) if source.code else _load_stock(source, changes)
    model.config.update(dict(changes))
    # transformers fills what it does not find with noise. BERT's pooler plays no part in token states.
    unused = "pooler." if source.kind == "embedding" else ()
    needed = (name for name in loading["missing_keys"] if not NOT_TEXT.fullmatch(plain_name(name)))
    missing = sorted(name for name in needed if not name.startswith(unused))
    if missing:
        raise ChildFailed(f"transformers does not find {missing[0]} in the weights.")
    return (with_adapter(model, source.adapter) if source.adapter else model).eval()


def _load_stock(source: Checkpoint, changes: Mapping[str, Any]) -> tuple[Any, Any]:
    import torch
    import transformers

    config = transformers_config(source.config_type, source.settings)
    encoder_alone = source.kind == "embedding" and hasattr(config, "num_decoder_layers")
    classes = getattr(
        transformers,
        "MODEL_FOR_TEXT_ENCODING_MAPPING"
        if encoder_alone
        else MODEL_CLASSES["causal" if source.verdict_tokens else source.kind],
    )
    is_inside = type(config) not in classes
    if is_inside:
        config = transformers_config(source.written["model_type"], dict(source.written))
        classes = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    settings = config.get_text_config() if is_inside else config
    settings.update(dict(changes) | {"use_cache": False, "return_dict": True, "output_router_logits": False})
    model, loading = classes[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=load_state(source.paths, source.packing, as_text_model=not is_inside),
        dtype=torch.float32,
        attn_implementation="eager",  # The others leave out softcaps and sinks.
        experts_implementation="eager",
        output_loading_info=True,
    )
    return model, loading


def _answer(model: Any, source: Checkpoint, given: Input) -> Any:
    import torch

    kind = source.kind
    ids = torch.tensor([given.ids])
    if source.verdict_tokens:
        yes, no = model(ids, logits_to_keep=1).logits[0, -1, list(source.verdict_tokens)]
        return (yes - no).reshape(1, 1).numpy()
    if kind == "causal":
        can_pick = len(given.ids) > TOKENS and "logits_to_keep" in inspect.signature(model.forward).parameters
        options = {"logits_to_keep": torch.tensor(given.compared_rows)} if can_pick else {}
        with at_positions(given.positions) as position_options:
            logits = model(input_ids=ids, **options, **position_options).logits[0, :, given.compared_logits]
        return (logits if can_pick else logits[given.compared_rows]).numpy()
    if kind == "seq2seq":
        start = getattr(model.config, "decoder_start_token_id", None)
        shifted = [model.config.pad_token_id if start is None else start, *given.ids[:-1]]
        logits = model(ids, decoder_input_ids=torch.tensor([shifted])).logits[0]
        return logits[given.compared_rows, given.compared_logits].numpy()
    if kind == "embedding":
        return model(ids).last_hidden_state[0].numpy()
    if given.second_text_from is None or "token_type_ids" not in inspect.signature(model.forward).parameters:
        return model(ids).logits.numpy()
    types = (torch.arange(len(given.ids)) >= given.second_text_from).long()
    return model(ids, token_type_ids=types[None]).logits.numpy()
