"""What the front matter of a repository's README says about its model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import yaml

from ..core import events
from ..core.documents import read_text
from ..core.errors import SourceError
from ..core.source import SourceFiles

README = "README.md"
SEEING_TASKS = (
    "image-text-to-text",
    "image-to-text",
    "any-to-any",
    "visual-question-answering",
    "video-text-to-text",
)
VISION_TAG = re.compile(r"(?i).*\b(image|images|video|vision|visual|vlm|ocr|multimodal|any-to-any)\b.*")
AUDIO_TAG = re.compile(r"(?i).*\b(audio|speech|asr|voice|any-to-any)\b.*")
# These say how the source is stored, which is not true of its GGUF files.
FORMAT_TAG = re.compile(
    r"(?i)safetensors|onnx|openvino|pytorch|tf|jax|flax|rust|coreml|mlx|(sentence-)?transformers(\.js)?|peft|lora"
    r"|gptq|awq|bitsandbytes|compressed-tensors|fp8|\d+-bit|base_model:.*"
)
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)


@dataclass(frozen=True)
class SourceCard:
    """Several licences are joined by commas, as in a GGUF header."""

    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    language: tuple[str, ...] = ()
    pipeline_tag: str | None = None
    base_model: tuple[str, ...] = ()
    relation: str = "quantized"
    tags: tuple[str, ...] = ()
    quantized_by: str | None = None

    @property
    def licences(self) -> list[str]:
        return self.license.split(",") if self.license else []

    def without_claims(self, sense: re.Pattern[str], task: str) -> Self:
        """For files that lack that sense. `task` is what they can do in place of one that needs it."""
        is_lost = self.pipeline_tag and sense.fullmatch(self.pipeline_tag)
        tags = tuple(tag for tag in self.tags if not sense.fullmatch(tag))
        return replace(self, tags=tags, pipeline_tag=task if is_lost else self.pipeline_tag)


def joined_licences(licences: Iterable[str]) -> str | None:
    """The Hub knows its licences in lower case alone."""
    names = [name.strip().lower() for text in licences for name in text.split(",")]
    return ",".join(dict.fromkeys(filter(None, names))) or None


def read_source_card(files: SourceFiles) -> SourceCard:
    fields = _front_matter(files)

    def texts(key: str) -> tuple[str, ...]:
        items = fields[key] if isinstance(fields.get(key), list) else [fields.get(key)]
        return tuple(item for item in items if isinstance(item, str) and item not in ("", "null", "~"))

    def text(key: str) -> str | None:
        return next(iter(texts(key)), None)

    return SourceCard(
        license=joined_licences(texts("license")),
        license_name=" and ".join(texts("license_name")) or None,
        license_link=text("license_link"),
        language=texts("language"),
        pipeline_tag=text("pipeline_tag"),
        base_model=texts("base_model"),
        relation=text("base_model_relation") or "quantized",
        tags=tuple(tag for tag in texts("tags") if not FORMAT_TAG.fullmatch(tag)),
    )


def _front_matter(files: SourceFiles) -> dict[str, Any]:
    try:
        block = FRONT_MATTER.match(read_text(files, README)) if README in files.sizes else None
        # BaseLoader keeps every scalar as text. Other loaders read Norwegian's code, `no`, as false.
        fields = yaml.load(block[1], yaml.BaseLoader) if block else {}
    except (yaml.YAMLError, SourceError, RecursionError):
        events.warn(
            f"The front matter of {README} in {files.label} is unreadable, so its licence is unknown."
        )
        return {}
    return fields if isinstance(fields, dict) else {}
