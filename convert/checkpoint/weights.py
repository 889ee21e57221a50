"""The tensors of a checkpoint under plain names, decoded, with a record of which ones were used."""

import re
from collections.abc import Sequence

from ...core.errors import SourceError
from ...core.source import SourceFiles
from .containers import read_stored
from .lazy import Lazy
from .packing import Packing, Scheme, known_packings
from .stored import UNPACKED, StoredTensors

# What task heads, multimodal wrappers, torch.compile and parallel training put around the same tensors.
PREFIXES = re.compile(r"^((model|language_model|transformer|bert|roberta|backbone|nomic_bert|module)\.)+")
TRAINING_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
OLD_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
ADAPTER_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
ACTIVATION_SCALES = (
    r".*[._](input_scale|input_global_scale|input_scale_ub|activation_scale|[kv]_scale|kv_scale)"
)
OTHER_SENSES = (
    r"(vision_tower|visual|vision_model|vision_embedder|multi_modal_projector|mm_projector|embed_vision"
    r"|audio_tower|embed_audio|vision_encoder|connector)\..*"
)
NOT_TEXT = re.compile(rf"{OTHER_SENSES}|mtp\..*")


def plain_name(name: str) -> str:
    name = PREFIXES.sub("", TRAINING_WRAPPERS.sub("", name))
    for old, new in OLD_SUFFIXES.items():
        name = name.replace(old, new)
    return name


class Weights(StoredTensors):
    def __init__(self, files: SourceFiles, names: Sequence[str], packing: Packing | None) -> None:
        scheme = packing.scheme if packing else Scheme("", {})
        super().__init__(files, {}, {}, scheme.blocks, scheme.settings)
        self._packing = packing
        self.head_is_tied = False
        for tensor in read_stored(files, names):
            if ADAPTER_TENSOR.search(tensor.name):
                raise SourceError(
                    f"{tensor.file} holds an unmerged LoRA adapter: {tensor.name}.",
                    "Save the peft model itself with save_pretrained(), and convert that adapter.",
                )
            twin = self.stored.setdefault(plain_name(tensor.name), tensor)
            if twin is not tensor:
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
        return name in self.stored or self._packing_of(name) is not None

    def skip(self, pattern: str) -> int:
        """Account for the tensors whose whole plain name matches, and count them."""
        names = list(filter(re.compile(pattern).fullmatch, self.unused))
        for name in names:
            del self.unused[name]
        return len(names)

    def take(self, name: str) -> Lazy:
        """The values of a tensor that `has` found, as float32, float16 or bfloat16."""
        packing = self._packing_of(name)
        if packing:
            if not self._packing or self._packing.name != packing.name:
                raise SourceError(
                    f"{name} is packed like {packing.name}, which config.json does not declare.", UNPACKED
                )
            self.decoded = True
            return packing.decode(self, name)
        tensor = self.raw(name, ("F32", "F16", "BF16", "F64"))
        if self.stored[name].dtype == "F64":
            return tensor.apply("rounded to F32", lambda values: values)
        return tensor

    def skip_zero_biases(self) -> None:
        """AutoGPTQ gives a bias to every matrix that it packs."""
        for name, tensor in list(self.unused.items()):
            is_packed = name.removesuffix(".bias") + ".qweight" in self.stored
            if is_packed and len(tensor.shape) == 1 and not tensor.lazy(self.files).whole().any():
                del self.unused[name]

    def _packing_of(self, name: str) -> Packing | None:
        """Packings may name their tensors alike, so the declared one comes first."""
        for packing in filter(None, (self._packing, *known_packings())):
            tensor = self.stored.get(name.removesuffix(packing.replaces) + packing.suffix)
            if tensor and packing.holds(tensor.dtype) and name.endswith(packing.replaces):
                return packing
        return None

    def _drop_tied_head(self) -> None:
        """A pickle lists a tied tensor under both its names, with one storage."""
        head = self.stored.get("lm_head.weight")
        twins = [t for t in self.stored.values() if head and t.file == head.file and t.offset == head.offset]
        if len(twins) > 1 and len({tensor.shape for tensor in twins}) == 1:
            del self.stored["lm_head.weight"]
            self.head_is_tied = True
