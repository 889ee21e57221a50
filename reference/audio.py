"""What transformers makes of a sound, in a child process: the encoder's features, and the ids around them."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.ggml import Floats
from ..runtime.vision import MARKER, Encoded
from .checkpoint import Checkpoint
from .multimodal import whole_model
from .vision import Expected

QUESTION = "Write down what is said."


def expected(
    source: Checkpoint, folder: Path, sound: Floats, rate: int, rounding_error: float = 0
) -> Expected:
    """`folder` has the settings of the feature extractor and the tokenizer."""
    import torch
    from transformers import AutoFeatureExtractor

    options = {"padding": "max_length", "return_attention_mask": True, "return_tensors": "pt"}
    inputs = AutoFeatureExtractor.from_pretrained(folder)(sound, sampling_rate=rate, **options)
    model = whole_model(source, folder, rounding_error)
    with torch.no_grad():
        rows = _features(model.base_model, inputs["input_features"], inputs["attention_mask"])
    return Expected(rows.numpy(), *_chat(folder, model.config.audio_token_id))


def word_logits(source: Checkpoint, folder: Path, heard: Encoded, words: str) -> tuple[list[int], Floats]:
    """The ids of these words, and the text model's logits for each as its answer to what was `heard`."""
    import torch
    from transformers import AutoTokenizer

    model, ids = (
        whole_model(source, folder),
        AutoTokenizer.from_pretrained(folder).encode(words, add_special_tokens=False),
    )
    embedded = model.get_input_embeddings()(torch.tensor([*heard.before, *heard.after, *ids[:-1]]))
    before, after = embedded.tensor_split([len(heard.before)])
    with torch.no_grad():
        joined = torch.cat([before, torch.from_numpy(heard.rows), after])
        states = model.base_model.language_model(
            inputs_embeds=joined[None], use_cache=False
        ).last_hidden_state
        return ids, np.asarray(model.get_output_embeddings()(states[0, -len(ids) :]))


class _Caught(Exception):
    """Carries what the text model would have been given."""


def _features(model: Any, spectrum: Any, mask: Any) -> Any:
    import torch

    if hasattr(model, "get_audio_features"):
        takes_mask = "input_features_mask" in inspect.signature(model.get_audio_features).parameters
        return model.get_audio_features(spectrum, *[mask] * takes_mask).pooler_output

    def catch(_: Any, __: Any, options: dict[str, Any]) -> None:
        raise _Caught(options["inputs_embeds"][0])

    # Qwen2-Audio makes its features only on the way to its text model.
    _, count = model.audio_tower._get_feat_extract_output_lengths(mask.sum())
    ids = torch.full((1, int(count)), model.config.audio_token_id)
    with model.language_model.register_forward_pre_hook(catch, with_kwargs=True):
        try:
            model(input_ids=ids, input_features=spectrum, feature_attention_mask=mask)
        except _Caught as caught:
            return caught.args[0]


def _chat(folder: Path, audio_token: int) -> tuple[str, tuple[list[int], list[int]] | None]:
    """A chat for libmtmd, and the source's ids around its sound if its template has a place for one."""
    from jinja2 import TemplateError
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def rendered(content: object) -> str:
        chat = [{"role": "user", "content": content}]
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))

    if not tokenizer.chat_template:
        return MARKER + QUESTION, None
    try:
        with_sound = rendered([{"type": "audio", "audio": ""}, {"type": "text", "text": QUESTION}])
        ids = tokenizer.encode(with_sound, add_special_tokens=False)
        place = ids.index(audio_token)
    except (TemplateError, TypeError, ValueError):
        return rendered(MARKER + QUESTION), None
    return rendered(MARKER + QUESTION), (ids[:place], ids[place + 1 :])
