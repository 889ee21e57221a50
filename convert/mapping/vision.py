"""From a source to its projector, and the parts that its towers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.plugins import load_modules
from ...core.source import SourceFiles
from ...formats.header import Header, Metadata, TensorInfo, f32, flag, lay_out, string, u32
from ...formats.mapped import MappedModel, MappedTensor
from ...formats.quants import FILE_TYPES
from ...formats.tensor_types import block_weights
from ..checkpoint.config import Config
from ..checkpoint.images import image_settings
from ..checkpoint.merged import open_weights
from ..checkpoint.parts import hears, sees
from ..checkpoint.select import COMPLETE_COPY, weight_files
from .feed_forward import TANH_GELU
from .mapper import Block, Mapper

TOWER = r"(vision_tower|visual|multi_modal_projector|embed_vision)\..*"


@dataclass(frozen=True)
class Tower:
    """`m.config` is the whole model's, and `config` the tower's.

    `images` are the image processor's settings.
    """

    m: Mapper
    config: Config
    images: Mapping[str, Any]

    def begin(
        self, kind: str, *, width: int, inner: int, depth: int, heads: int, image_size: int, epsilon: float
    ) -> None:
        self.m.begin("clip", "embedding")
        self.m.metadata["general.type"] = string("mmproj")
        self.m.key("has_vision_encoder", flag(True))
        self.m.key("projector_type", string(kind))
        sizes = {"projection_dim": self.text_width, "image_size": image_size, "patch_size": self.patch}
        sizes |= {"embedding_length": width, "feed_forward_length": inner, "block_count": depth}
        for key, size in (sizes | {"attention.head_count": heads}).items():
            self.m.key(f"vision.{key}", u32(size))
        self.m.key("vision.attention.layer_norm_epsilon", f32(epsilon))
        normalizes = self.images.get("do_normalize", True)
        for key, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
            values = self.images.get(key) if normalizes else [neutral] * 3
            if not (
                isinstance(values, list)
                and len(values) == 3
                and all(isinstance(v, int | float) for v in values)
            ):
                raise SourceError(
                    f"The source's image processor gives no {key} of three numbers.", COMPLETE_COPY
                )
            self.m.key(f"vision.{key}", f32([float(value) for value in values]))

    @property
    def patch(self) -> int:
        return self.config.size("patch_size")

    @property
    def text_width(self) -> int:
        return self.m.config.part("text_config").size("hidden_size")

    def blocks(self, source: str, depth: int) -> list[Block]:
        return [Block(self.m, f"{source}.{n}.", f"v.blk.{n}.", n) for n in range(depth)]

    def map_pixel_range(self, fewest: object, most: object) -> None:
        for key, count in (("image_min_pixels", fewest), ("image_max_pixels", most)):
            if type(count) is not int or not 0 < count < 2**31:
                raise SourceError("The source's image processor gives no range of sizes.", COMPLETE_COPY)
            self.m.key(f"vision.{key}", u32(count))

    def map_activation(self, key: str) -> None:
        activation = self.config.require(key, "gelu", "silu", "quick_gelu", *TANH_GELU)
        if activation != "quick_gelu":
            self.m.key("use_silu" if activation == "silu" else "use_gelu", flag(True))


def tower_mapping(files: SourceFiles) -> ModuleType | None:
    model_type = read_json(files, "config.json").get("model_type")
    modules = load_modules(f"{__package__.rpartition('.')[0]}.projectors")
    return next((module for module in modules if model_type in module.MODEL_TYPES), None)


def has_audio_projector(files: SourceFiles) -> bool:
    """A model that also sees gets a projector for its images alone."""
    return hears(files) and not sees(files) and tower_mapping(files) is not None


def map_projector(files: SourceFiles) -> MappedModel:
    mapping = tower_mapping(files)
    written = read_json(files, "config.json")
    assert mapping
    names = weight_files(files)
    config = Config(written["model_type"], written)
    weights = open_weights(files, names, getattr(mapping, "RENAMES", ()))
    weights.skip(rf"(?!{getattr(mapping, 'TENSORS', TOWER)}).*")
    m = Mapper(config, weights, "", files)
    mapping.map_tower(Tower(m, config.part("vision_config"), image_settings(files)))
    m.require_all_used()
    return MappedModel(m.kind, m.metadata, tuple(m.tensors), 0, names)


def projector_header(model: MappedModel, tensor_type: str, keys: Metadata) -> Header:
    def type_of(tensor: MappedTensor) -> str:
        if tensor.fixed_type or len(tensor.shape) != 2:
            return "F32"
        if tensor.shape[-1] % block_weights(tensor_type):
            return "F16"
        return tensor_type

    metadata = {**keys, **model.metadata, "general.file_type": u32(FILE_TYPES[tensor_type])}
    return Header(
        metadata, lay_out(TensorInfo(tensor.name, tensor.shape, type_of(tensor)) for tensor in model.tensors)
    )
