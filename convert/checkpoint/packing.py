"""How a packing is declared, and which ones a source comes in, judged from its config alone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import regex

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.plugins import load_modules
from ...core.source import SourceFiles
from .lazy import Lazy
from .scales import Blocks
from .stored import UNPACKED, StoredTensors, beside

# Never the base model: a fine-tune may exist only in its packed form.
ORIGINAL = f"{UNPACKED} If these weights are 16-bit already, remove quantization_config from config.json."
DEQUANTIZE_MLX = "Save it in 16 bits with `mlx_lm.convert --dequantize`, and convert that."
# Under these keys GPTQ, AWQ and ModelOpt name their formats.
LAYOUT_KEYS = ("checkpoint_format", "version", "quant_algo", "format")
# Some tools describe their packing beside the config and not in it.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
CLASS_NAME = re.compile(r"[A-Z]\w*")


@dataclass(frozen=True)
class Scheme:
    """What a config says of its quantized weights. Only compressed-tensors has a `number` and `targets`.

    `settings` are all that it says; of compressed-tensors, those of one group's weights.
    """

    method: str
    settings: Mapping[str, Any]
    blocks: Blocks = ()
    number: tuple[object, object] | None = None
    layout: object = None
    targets: tuple[str, ...] = ()

    def distance(self, module: str) -> int:
        """A module belongs to the group that names it, else to one with a pattern, else to its class's."""
        if module in self.targets:
            return 0
        patterns = [target.removeprefix("re:") for target in self.targets if target.startswith("re:")]
        try:
            if any(regex.match(pattern, module, timeout=1) for pattern in patterns):
                return 1
        except (regex.error, TimeoutError):
            raise SourceError("A pattern in the targets of config.json is not valid.", UNPACKED) from None
        return 2 if any(map(CLASS_NAME.fullmatch, self.targets)) else 3


@dataclass(frozen=True)
class Packing:
    """One way of storing quantized weights. `scheme` is that of one source, or of one group in it.

    `mark` gives the name of the tensor by which a weight shows to be packed like this, if it is.
    """

    name: str
    title: str
    declared_by: Callable[[Scheme], bool]
    mark: Callable[[StoredTensors, str], str | None]
    decode: Callable[[StoredTensors, str, Scheme], Lazy]
    scheme: Scheme = field(default_factory=lambda: Scheme("", {}))


def marked_by(part: str) -> Callable[[StoredTensors, str], str | None]:
    """For a packing that keeps a tensor of this name beside the weight."""
    return lambda tensors, name: beside(name, part) if beside(name, part) in tensors.stored else None


@cache
def known_packings() -> tuple[Packing, ...]:
    found = [module.PACKING for module in load_modules(f"{__package__}.packings")]
    return tuple(sorted(found, key=lambda packing: packing.name))


def read_packings(files: SourceFiles, config: dict[str, Any]) -> tuple[Packing, ...]:
    """Those that the source declares. One that cannot be decoded exactly is refused."""
    settings = config.get("quantization_config") or _table(config, "text_config").get("quantization_config")
    settings = settings or config.get("compression_config")
    if config.get("quantization"):
        mlx = _table(config, "quantization")
        scheme = Scheme("mlx", mlx, layout=mlx.get("mode", "affine"))
        return (_packing_for(scheme, f"MLX in the mode {scheme.layout}", DEQUANTIZE_MLX),)
    # Inkling's own file has the name of ModelOpt's, and says more than the config does.
    groups = _table(read_json(files, "hf_quant_config.json"), "model").get("parameter_groups")
    if isinstance(groups, list):
        ways = {str(group.get("weight_transform")) for group in groups if isinstance(group, dict)}
        return tuple(_packing_for(Scheme("inkling", {}, layout=way), way) for way in sorted(ways - {"None"}))
    if not settings:
        for name, method in SIDE_FILES.items():
            in_file = read_json(files, name)
            if in_file:
                return _declared({"quant_method": method, **in_file}, name)
        return ()
    if not isinstance(settings, dict):
        raise _refusal("config.json", "a method that it does not name")
    packings = _declared(settings, "config.json")
    if config.get("model_type") == "deepseek_v4":  # It declares its experts apart, or not at all.
        packings += (_packing_for(Scheme("deepseek", {}, layout="fp4"), "FP4"),)
    return packings


def _declared(settings: dict[str, Any], file: str) -> tuple[Packing, ...]:
    settings = settings | _table(settings, "quantization")  # ModelOpt's own file nests them.
    method = str(settings.get("quant_method", "a method that it does not name")).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    layouts: list[Any] = [next(filter(None, map(settings.get, LAYOUT_KEYS)), None)]
    if layouts == ["MIXED_PRECISION"] and (layers := _table(settings, "quantized_layers")):
        layouts = sorted({str(_table(layers, name).get("quant_algo")) for name in layers})
    blocks = _blocks(settings.get("weight_block_size"))
    packings = []
    for layout in layouts:
        scheme = Scheme(method, settings, blocks, layout=layout and str(layout).lower())
        description = f"{method} in the format {layout}" if layout else method
        packings.append(_packing_for(scheme, description, file=file))
    return tuple(packings)


def _packing_for(
    scheme: Scheme, description: str, advice: str = ORIGINAL, file: str = "config.json"
) -> Packing:
    for packing in known_packings():
        if packing.declared_by(scheme):
            return replace(packing, scheme=scheme)
    raise _refusal(file, description, advice)


def _compressed_tensors(settings: dict[str, Any]) -> tuple[Packing, ...]:
    sparse = _table(settings, "sparsity_config").get("format", "dense") != "dense"
    if sparse or settings.get("transform_config"):
        raise _refusal("config.json", "compressed-tensors, with transforms or sparse storage")
    groups = [_table(settings["config_groups"], name) for name in _table(settings, "config_groups")]
    if not groups and not settings.get("kv_cache_scheme"):
        raise _refusal("config.json", "compressed-tensors, with no scheme")
    # A group without `weights` quantizes activations alone.
    return tuple(_group_packing(group, settings.get("format")) for group in groups if group.get("weights"))


def _group_packing(group: dict[str, Any], default_format: object) -> Packing:
    weights = _table(group, "weights")
    layout = group.get("format") or default_format
    number = (weights.get("type", "int"), weights.get("num_bits"))
    grouped = weights.get("strategy") == "group"
    blocks = _blocks([1, weights.get("group_size")] if grouped else weights.get("block_structure"))
    targets = tuple(map(str, group["targets"])) if isinstance(group.get("targets"), list) else ()
    description = f"compressed-tensors as {number[0]}{number[1]} in the format {layout}"
    return _packing_for(Scheme("compressed-tensors", weights, blocks, number, layout, targets), description)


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
