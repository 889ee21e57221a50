"""The tensors of a checkpoint under plain names, decoded, with a record of which ones were used."""

import re
from collections.abc import Mapping, Sequence

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from . import mlx_layout
from .containers import read_stored
from .lazy import Lazy
from .packing import Packing, known_packings, read_packings
from .stored import UNPACKED, StoredTensors

# What task heads, multimodal wrappers, torch.compile and parallel training put around the same tensors.
PREFIXES = re.compile(
    r"^((model|language_model|llm|transformer|bert|roberta|distilbert|backbone|nomic_bert|module)\.)+"
)
TRAINING_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
OLD_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
ADAPTER_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
CACHE_SCALES = r".*[._]([kv]_scale|kv_scale)"
ACTIVATION_SCALES = rf".*[._](input_(scale|global_scale|scale_ub|zero_point)|activation_scale)|{CACHE_SCALES}"
OTHER_SENSES = (
    r"(vision_tower|visual|vision_model|vision_embedder|multi_modal_projector|mm_projector|embed_vision"
    r"|audio_tower|embed_audio|vision_encoder|connector)\..*"
)
NOT_TEXT = re.compile(rf"{OTHER_SENSES}|mtp\..*")
Renames = tuple[tuple[re.Pattern[str], str], ...]


def plain_name(name: str) -> str:
    name = PREFIXES.sub("", TRAINING_WRAPPERS.sub("", name))
    for old, new in OLD_SUFFIXES.items():
        name = name.replace(old, new)
    return name


def _renamed(name: str, renames: Renames) -> str:
    for old, new in renames:
        name = old.sub(new, name)
    return name


def renames(table: Mapping[str, str]) -> Renames:
    """Each pattern matches whole words between dots. They apply one after the other."""
    return tuple((re.compile(rf"(?<![^.]){old}(?![^.])"), new) for old, new in table.items())


class Weights(StoredTensors):
    """`decoded` has the names of the packings that were met, and `restorers` make tensors from others.

    `renames` lead from a family's published names to transformers', which adapters have too.
    """

    def __init__(self, files: SourceFiles, names: Sequence[str], renames: Renames = ()) -> None:
        super().__init__(files, {}, {})
        self._packings = read_packings(files, read_json(files, "config.json"))
        self.head_is_tied = False
        for tensor in read_stored(files, names):
            if ADAPTER_TENSOR.search(tensor.name):
                raise SourceError(
                    f"{tensor.file} holds an unmerged LoRA adapter: {tensor.name}.",
                    "Save the peft model itself with save_pretrained(), and convert that adapter.",
                )
            twin = self.stored.setdefault(_renamed(plain_name(tensor.name), renames), tensor)
            if twin is not tensor:
                raise SourceError(
                    f"{twin.name} in {twin.file} is there again, as {tensor.name} in {tensor.file}.",
                    "The files come from different saves. Save the model again into an empty folder.",
                )
        self._drop_tied_head()
        self.stored = {self._usual_name(name): t for name, t in mlx_layout.renamed(self.stored).items()}
        self.restorers = mlx_layout.restorers(self.stored)
        self.unused = dict(self.stored)
        self.decoded: set[str] = set()
        self.skip(ACTIVATION_SCALES if self._packings else CACHE_SCALES)

    def has(self, name: str) -> bool:
        if name in self.stored or name in self.restorers:
            return True
        return any(packing.mark(self, name) for packing in known_packings())

    def skip(self, pattern: str) -> int:
        """Account for the tensors whose whole plain name matches, and count them."""
        names = list(filter(re.compile(pattern).fullmatch, self.unused))
        for name in names:
            del self.unused[name]
        return len(names)

    def take(self, name: str) -> Lazy:
        """The values of a tensor that `has` found, as float32, float16 or bfloat16."""
        restore = self.restorers.get(name)
        return restore(self._decode) if restore else self._decode(name)

    def _decode(self, name: str) -> Lazy:
        packing = self._packing_of(name)
        if packing:
            self.decoded.add(packing.name)
            return packing.decode(self, name, packing.scheme)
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
        """The weight's tensors show its packing. Where several groups have that, their targets decide."""
        marked = [(packing, mark) for packing in self._packings if (mark := packing.mark(self, name))]
        if len(marked) > 1:
            module = self.stored[marked[0][1]].name.rpartition(".")[0]
            marked.sort(key=lambda found: found[0].scheme.distance(module))
        if marked:
            return marked[0][0]
        for packing in known_packings():
            if packing.mark(self, name):
                raise SourceError(
                    f"{name} is packed like {packing.name}, which config.json does not declare.", UNPACKED
                )
        return None

    def _usual_name(self, name: str) -> str:
        """DeepSeek-V4 calls a weight's scales `scale`."""
        weight = name.removesuffix("scale") + "weight"
        if name.endswith(".scale") and self.dtype(weight) in ("F8_E4M3", "I8"):
            return f"{weight}_scale"
        return name

    def _drop_tied_head(self) -> None:
        """A pickle lists a tied tensor under both its names, with one storage."""
        head = self.stored.get("lm_head.weight")
        twins = [t for t in self.stored.values() if head and t.file == head.file and t.offset == head.offset]
        if len(twins) > 1 and len({tensor.shape for tensor in twins}) == 1:
            del self.stored["lm_head.weight"]
            self.head_is_tied = True
