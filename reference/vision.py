"""What transformers makes of an image, in a child process: the tower's features, and the ids around them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from ..core.documents import read_json
from ..core.source import FolderFiles
from ..runtime.ggml import Floats
from ..runtime.vision import MARKER
from .checkpoint import Checkpoint
from .multimodal import whole_model
from .settings import make_config

BEFORE, AFTER = "Look:", "What is it?"


@dataclass(frozen=True)
class Expected:
    """`text` is a chat for libmtmd.

    `sides` are the source's ids around its image, if a processor gave them.
    """

    rows: Floats
    text: str
    sides: tuple[list[int], list[int]] | None


def expected(
    source: Checkpoint, folder: Path, image: NDArray[np.uint8], rounding_error: float = 0
) -> Expected:
    """`folder` has the settings of the processor and the tokenizer.

    With a `rounding_error`, the tower gets noise as from a type that loses this share of the energy.
    """
    import torch
    from PIL import Image

    from .image_processors import image_processor

    picture = Image.fromarray(image)
    processor = image_processor(folder)
    inputs = processor(images=picture, return_tensors="pt")
    features = whole_model(source, folder, rounding_error).base_model.get_image_features
    accepted = inspect.signature(features).parameters
    with torch.no_grad():
        output = features(**{name: value for name, value in inputs.items() if name in accepted})
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    columns = [torch.cat([rows.reshape(-1, rows.shape[-1]) for rows in part]) for part in parts]
    return Expected(torch.cat(columns, dim=1).numpy(), *_chat(source, folder, processor, picture))


def _chat(
    source: Checkpoint, folder: Path, images: Any, picture: Any
) -> tuple[str, tuple[list[int], list[int]] | None]:
    try:
        processor, rendered = _processor(source, folder, images)
        text = rendered({"type": "text", "text": BEFORE}, {"type": "image"}, {"type": "text", "text": AFTER})
        ids = list(processor(text=[text], images=[picture], add_special_tokens=False)["input_ids"][0])
        image_token = make_config(source.written["model_type"], source.written).image_token_id
        places = [place for place, token in enumerate(ids) if token == image_token]
        sides = ids[: places[0]], ids[places[-1] + 1 :]
        return rendered({"type": "text", "text": BEFORE + MARKER + AFTER}), sides
    except Exception:  # There is no template, or the processor needs torchvision. The report says so.
        return MARKER, None


def answer_logits(
    source: Checkpoint, folder: Path, image: NDArray[np.uint8], question: str, answer: Sequence[int]
) -> Floats:
    """The whole model's logits for each token of this answer to a question about the image."""
    import torch
    from PIL import Image

    from .image_processors import image_processor

    processor, rendered = _processor(source, folder, image_processor(folder))
    text = rendered({"type": "image"}, {"type": "text", "text": question})
    inputs = processor(
        text=[text], images=[Image.fromarray(image)], add_special_tokens=False, return_tensors="pt"
    )
    for name, values in inputs.items():  # The answer is attended to, and is text.
        if getattr(values, "shape", None) == inputs["input_ids"].shape and name != "input_ids":
            inputs[name] = torch.cat([values, values[:, -1:].repeat(1, len(answer) - 1)], dim=1)
    inputs["input_ids"] = torch.cat(
        [inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], dim=1
    )
    with torch.no_grad():
        return np.asarray(whole_model(source, folder)(**inputs, logits_to_keep=len(answer)).logits[0])


def _processor(source: Checkpoint, folder: Path, images: Any) -> tuple[Any, Callable[..., str]]:
    """And a function that writes the chat for one message of some parts."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    files = FolderFiles(folder)
    template = tokenizer.chat_template or read_json(files, "chat_template.json").get("chat_template")

    def rendered(*parts: dict[str, str]) -> str:
        chat = [{"role": "user", "content": list(parts)}]
        options: dict[str, Any] = {
            "chat_template": template,
            "tokenize": False,
            "add_generation_prompt": True,
        }
        return str(tokenizer.apply_chat_template(chat, **options))

    config = make_config(source.written["model_type"], source.written)
    # Its parts for video and audio need further packages, and an image needs neither.
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor_class = PROCESSOR_MAPPING[type(config)]
        parts = dict.fromkeys(processor_class.get_attributes()) | {
            "image_processor": images,
            "tokenizer": tokenizer,
        }
        own = read_json(files, "processor_config.json")
        settings = {key: own[key] for key in inspect.signature(processor_class).parameters if key in own}
        return processor_class(**settings | parts), rendered
