"""How a packing is declared, and which one a source comes in, judged from its config alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.plugins import load_modules
from ...core.source import SourceFiles
from .lazy import Lazy
from .scales import Blocks
from .stored import StoredTensors

ORIGINAL = (
    "Convert the 16-bit model that it was made from. If these weights are 16-bit already, "
    "remove quantization_config from config.json."
)
MERGE = "Merge the fine-tune into the 16-bit base model, save that in 16 bits, and convert the result."
METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "modelopt": "NVIDIA ModelOpt (NVFP4 or FP8)"}
# Some tools describe their packing beside the config and not in it.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class Scheme:
    """What a config says of its quantized weights. Only compressed-tensors has a `number` and a `layout`."""

    method: str
    blocks: Blocks = ()
    number: tuple[object, object] | None = None
    layout: object = None


@dataclass(frozen=True)
class Packing:
    """A weight is stored under its name with `suffix`, in one of `dtypes` if the name alone does not tell.

    `decode_in_torch` takes a weight's tensors out of a state dict, and returns the weight in float32. It is
    the proof's reference, so it shares no arithmetic with `decode`. `blocks` are those of one source.
    """

    name: str
    title: str
    suffix: str
    dtypes: tuple[str, ...]
    declared_by: Callable[[Scheme], bool]
    decode: Callable[[StoredTensors, str], Lazy]
    decode_in_torch: Callable[[dict[str, Any], str, Blocks], Any]
    blocks: Blocks = ()

    def holds(self, dtype: str) -> bool:
        return not self.dtypes or dtype in self.dtypes


@cache
def known_packings() -> tuple[Packing, ...]:
    found = [module.PACKING for module in load_modules(f"{__package__}.packings")]
    return tuple(sorted(found, key=lambda packing: packing.name))


def read_packing(files: SourceFiles, config: dict[str, Any]) -> Packing | None:
    """The packing of a source that can be decoded exactly. Any other is refused."""
    settings = config.get("quantization_config") or _table(config, "text_config").get("quantization_config")
    settings = settings or config.get("compression_config")
    if config.get("quantization"):
        raise _refusal("config.json", "MLX")
    if not settings:
        for name, method in SIDE_FILES.items():
            if read_json(files, name):
                raise _refusal(name, METHOD_NAMES[method], "Convert the 16-bit model that it was made from.")
        return None
    if not isinstance(settings, dict):
        raise _refusal("config.json", "a method that it does not name")
    method = str(settings.get("quant_method", "a method that it does not name")).lower()
    if method == "bitsandbytes" or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        raise _refusal("config.json", "bitsandbytes", f"{MERGE} Or: {ORIGINAL}")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    scheme = Scheme(method, _blocks(settings.get("weight_block_size")))
    return _packing_for(scheme, METHOD_NAMES.get(method, method))


def _packing_for(scheme: Scheme, description: str) -> Packing:
    for packing in known_packings():
        if packing.declared_by(scheme):
            return replace(packing, blocks=scheme.blocks)
    raise _refusal("config.json", description)


def _compressed_tensors(settings: dict[str, Any]) -> Packing:
    sparse = _table(settings, "sparsity_config").get("format", "dense") != "dense"
    if sparse or settings.get("transform_config"):
        raise _refusal("config.json", "compressed-tensors, with transforms or sparse storage")
    groups = _table(settings, "config_groups")
    packings = [_group_packing(_table(groups, name), settings.get("format")) for name in groups]
    if len({packing.name for packing in packings}) != 1:
        raise _refusal("config.json", "compressed-tensors, with no scheme or with several types")
    return replace(packings[0], blocks=tuple(block for packing in packings for block in packing.blocks))


def _group_packing(group: dict[str, Any], default_format: object) -> Packing:
    weights, layout = _table(group, "weights"), group.get("format") or default_format
    number = (weights.get("type", "int"), weights.get("num_bits"))
    grouped = weights.get("strategy") == "group"
    blocks = _blocks([1, weights.get("group_size")] if grouped else weights.get("block_structure"))
    if weights.get("symmetric") is False or weights.get("actorder") in ("group", "dynamic", True):
        raise _refusal("config.json", "compressed-tensors, with zero points or reordered groups")
    description = f"compressed-tensors as {number[0]}{number[1]} in the format {layout}"
    return _packing_for(Scheme("compressed-tensors", blocks, number, layout), description)


def _blocks(size: Any) -> Blocks:
    if size is None:
        return ()
    if not (
        isinstance(size, list) and len(size) == 2 and all(type(n) is int and 0 < n < 2**31 for n in size)
    ):
        raise SourceError(
            f"quantization_config in config.json has the block size {size!r:.60}.",
            "It must be two positive numbers. Restore the file from its origin.",
        )
    return ((size[0], size[1]),)


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _refusal(file: str, method: str, advice: str = ORIGINAL) -> SourceError:
    *others, last = (packing.title for packing in known_packings())
    return SourceError(
        f"{file} says that the weights are quantized with {method:.120}. "
        f"ggufpress decodes only {', '.join(others)} and {last}.",
        advice,
    )
