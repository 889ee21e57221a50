"""The tensors of a checkpoint under plain names, decoded, with a record of which ones were used."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...core.errors import SourceError
from ...core.source import SourceFiles
from . import decoders
from .lazy import Lazy
from .packing import Packing
from .pickle_header import read_pickle_headers
from .safetensors_header import read_safetensors_header
from .select import MERGE_ADAPTER
from .stored import Stored

PARALLEL_HEADERS = 16
# What task heads, multimodal wrappers, torch.compile and parallel training put around the same tensors.
PREFIXES = re.compile(r"^((model|language_model|transformer|bert|roberta|module)\.)+")
TRAINING_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
OLD_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
ADAPTER_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
ACTIVATION_SCALES = r".*[._](input_scale|input_scale_ub|activation_scale|[kv]_scale|kv_scale)"
OTHER_SENSES = (
    r"(vision_tower|visual|vision_model|vision_embedder|multi_modal_projector|mm_projector|embed_vision"
    r"|audio_tower|embed_audio)\..*"
)
NOT_TEXT = re.compile(rf"{OTHER_SENSES}|mtp\..*")
FLOATS = ("F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2")
UNPACKED = "Convert the 16-bit model that it was made from, or restore config.json from its origin."


def read_stored(files: SourceFiles, names: Sequence[str]) -> list[Stored]:
    """The tensors of all weight files, from their headers."""
    if names[0].endswith(".bin"):
        return read_pickle_headers(files, names)
    with ThreadPoolExecutor(PARALLEL_HEADERS) as pool:
        return [
            tensor for shard in pool.map(partial(read_safetensors_header, files), names) for tensor in shard
        ]


def plain_name(name: str) -> str:
    name = PREFIXES.sub("", TRAINING_WRAPPERS.sub("", name))
    for old, new in OLD_SUFFIXES.items():
        name = name.replace(old, new)
    return name


class Weights:
    """`unused` holds the stored tensors that nobody has taken or skipped yet, by plain name."""

    def __init__(self, files: SourceFiles, names: Sequence[str], packing: Packing | None) -> None:
        self._files, self._packing = files, packing
        self.stored: dict[str, Stored] = {}
        self.head_is_tied = False
        for tensor in read_stored(files, names):
            if ADAPTER_TENSOR.search(tensor.name):
                raise SourceError(
                    f"{tensor.file} holds an unmerged LoRA adapter: {tensor.name}.", MERGE_ADAPTER
                )
            if (twin := self.stored.setdefault(plain_name(tensor.name), tensor)) is not tensor:
                raise SourceError(
                    f"{twin.name} in {twin.file} is there again, as {tensor.name} in {tensor.file}.",
                    "The files come from different saves. Save the model again into an empty folder.",
                )
        self._drop_tied_head()
        self.unused = dict(self.stored)
        self.decoded = False
        if packing:
            self.skip(ACTIVATION_SCALES)

    def has(self, name: str) -> bool:
        return any(name + suffix in self.stored for suffix in ("", "_packed", "_blocks"))

    def skip(self, pattern: str) -> int:
        """Account for the tensors whose whole plain name matches, and count them."""
        names = list(filter(re.compile(pattern).fullmatch, self.unused))
        for name in names:
            del self.unused[name]
        return len(names)

    def take(self, name: str) -> Lazy:
        """The values of a tensor that `has` found, as float32, float16 or bfloat16."""
        if name not in self.stored:
            return self._int4(name) if f"{name}_packed" in self.stored else self._mxfp4(name)
        dtype = self.stored[name].dtype
        if dtype in FP8:
            self._expect("FP8", name)
            scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self.stored else f"{name}_scale"
            return self._scaled(decoders.fp8_values(self._raw(name, FP8)), scales)
        tensor = self._raw(name, (*FLOATS, "F64"))
        return tensor.apply("rounded to F32", lambda values: values) if dtype == "F64" else tensor

    def _drop_tied_head(self) -> None:
        """A pickle lists a tied tensor under both its names, with one storage."""
        head = self.stored.get("lm_head.weight")
        twins = [t for t in self.stored.values() if head and t.file == head.file and t.offset == head.offset]
        if len(twins) > 1 and len({tensor.shape for tensor in twins}) == 1:
            del self.stored["lm_head.weight"]
            self.head_is_tied = True

    def _raw(self, name: str, dtypes: tuple[str, ...]) -> Lazy:
        if name not in self.stored:
            raise SourceError(f"The scales {name} of a quantized tensor are missing.", UNPACKED)
        tensor = self.stored[name]
        if tensor.dtype not in dtypes:
            raise SourceError(
                f"The tensor {tensor.name} has the type {tensor.dtype}, not {dtypes[0]}.", UNPACKED
            )
        self.unused.pop(name, None)
        return tensor.lazy(self._files)

    def _expect(self, packing: str, name: str) -> None:
        if not self._packing or self._packing.name != packing:
            raise SourceError(f"{name} is stored as {packing}, which config.json does not declare.", UNPACKED)
        self.decoded = True

    def _int4(self, name: str) -> Lazy:
        self._expect("int4", name)
        self.unused.pop(f"{name}_shape", None)
        return self._scaled(decoders.int4_values(self._raw(f"{name}_packed", ("I32",))), f"{name}_scale")

    def _mxfp4(self, name: str) -> Lazy:
        self._expect("MXFP4", name)
        blocks, exponents = self._raw(f"{name}_blocks", ("U8",)), self._raw(f"{name}_scales", ("U8",))
        if blocks.shape != (*exponents.shape, decoders.MXFP4_BLOCK // 2):
            raise SourceError(f"{exponents.derivation} does not fit the shape of its blocks.", UNPACKED)
        return decoders.mxfp4(blocks, exponents)

    def _scaled(self, values: Lazy, name: str) -> Lazy:
        scales = self._raw(name, (*FLOATS, "F8_E8M0"))
        if self._packing and len(values.shape) > 1 and 0 not in values.shape:
            height, width = values.shape[-2:]
            for block in self._packing.blocks:
                if scales.shape == decoders.scale_grid(values.shape, block):
                    return decoders.with_scales(values, scales, block)
            for block in ((height, width), (1, width)):  # One scale for a matrix, or one for each row.
                grid = decoders.scale_grid(values.shape, block)
                if [n for n in scales.shape if n != 1] == [n for n in grid if n != 1]:
                    return decoders.with_scales(values, scales.reshaped(*grid), block)
        raise SourceError(
            f"The scales {scales.derivation} have the shape {scales.shape}, which fits neither the tensor's "
            f"{values.shape} nor the block size in config.json.",
            UNPACKED,
        )
