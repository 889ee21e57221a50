"""How a packing is declared, and which one a source comes in, judged from its config alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.plugins import load_modules
from ...core.source import SourceFiles
from .lazy import Lazy
from .scales import Blocks
from .stored import StoredTensors

# Never the base model: a fine-tune may exist only in its packed form.
ORIGINAL = (
    "Have the library that packed it save it in 16 bits, and convert that. If these weights are 16-bit "
    "already, remove quantization_config from config.json."
)
DEQUANTIZE_MLX = "Save it in 16 bits with `mlx_lm.convert --dequantize`, and convert that."
# Under these keys GPTQ, AWQ and ModelOpt name their formats.
LAYOUT_KEYS = ("checkpoint_format", "version", "quant_algo", "format")
# Some tools describe their packing beside the config and not in it.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class Scheme:
    """What a config says of its quantized weights. Only compressed-tensors has a `number`.

    `settings` are all that it says; of compressed-tensors, those of the weights.
    """

    method: str
    settings: Mapping[str, Any]
    blocks: Blocks = ()
    number: tuple[object, object] | None = None
    layout: object = None


@dataclass(frozen=True)
class Packing:
    """One way of storing quantized weights.

    A packed weight shows by a tensor of its name with `suffix` in place of the ending `replaces`, in one of
    `dtypes` if the name alone does not tell. `scheme` is that of one source.
    """

    name: str
    title: str
    suffix: str
    dtypes: tuple[str, ...]
    declared_by: Callable[[Scheme], bool]
    decode: Callable[[StoredTensors, str], Lazy]
    replaces: str = ""
    scheme: Scheme = field(default_factory=lambda: Scheme("", {}))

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
        mlx = _table(config, "quantization")
        scheme = Scheme("mlx", mlx, layout=mlx.get("mode", "affine"))
        return _packing_for(scheme, f"MLX in the mode {scheme.layout}", DEQUANTIZE_MLX)
    if not settings:
        for name, method in SIDE_FILES.items():
            beside = read_json(files, name)
            if beside:
                return _declared({"quant_method": method, **beside}, name)
        return None
    if not isinstance(settings, dict):
        raise _refusal("config.json", "a method that it does not name")
    return _declared(settings, "config.json")


def _declared(settings: dict[str, Any], file: str) -> Packing:
    settings = settings | _table(settings, "quantization")  # ModelOpt's own file nests them.
    method = str(settings.get("quant_method", "a method that it does not name")).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    layout = next(filter(None, map(settings.get, LAYOUT_KEYS)), None)
    scheme = Scheme(
        method, settings, _blocks(settings.get("weight_block_size")), layout=layout and str(layout).lower()
    )
    return _packing_for(scheme, f"{method} in the format {layout}" if layout else method, file=file)


def _packing_for(
    scheme: Scheme, description: str, advice: str = ORIGINAL, file: str = "config.json"
) -> Packing:
    for packing in known_packings():
        if packing.declared_by(scheme):
            return replace(packing, scheme=scheme)
    raise _refusal(file, description, advice)


def _compressed_tensors(settings: dict[str, Any]) -> Packing:
    sparse = _table(settings, "sparsity_config").get("format", "dense") != "dense"
    if sparse or settings.get("transform_config"):
        raise _refusal("config.json", "compressed-tensors, with transforms or sparse storage")
    groups = _table(settings, "config_groups")
    packings = [_group_packing(_table(groups, name), settings.get("format")) for name in groups]
    if len({(packing.name, packing.scheme.number) for packing in packings}) != 1:
        raise _refusal("config.json", "compressed-tensors, with no scheme or with several types")
    blocks = tuple(block for packing in packings for block in packing.scheme.blocks)
    return replace(packings[0], scheme=replace(packings[0].scheme, blocks=blocks))


def _group_packing(group: dict[str, Any], default_format: object) -> Packing:
    weights = _table(group, "weights")
    layout = group.get("format") or default_format
    number = (weights.get("type", "int"), weights.get("num_bits"))
    grouped = weights.get("strategy") == "group"
    blocks = _blocks([1, weights.get("group_size")] if grouped else weights.get("block_structure"))
    description = f"compressed-tensors as {number[0]}{number[1]} in the format {layout}"
    return _packing_for(Scheme("compressed-tensors", weights, blocks, number, layout), description)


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
    *others, last = dict.fromkeys(packing.title for packing in known_packings())
    return SourceError(
        f"{file} says that the weights are quantized with {method:.120}. "
        f"ggufpress decodes only {', '.join(others)} and {last}.",
        advice,
    )
