"""Which quantization a source comes in, judged from its config alone."""

from dataclasses import dataclass
from typing import Any, Literal

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles

ORIGINAL = (
    "Convert the 16-bit model that it was made from. If these weights are 16-bit already, "
    "remove quantization_config from config.json."
)
MERGE = "Merge the fine-tune into the 16-bit base model, save that in 16 bits, and convert the result."
METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "modelopt": "NVIDIA ModelOpt (NVFP4 or FP8)"}
# Some tools describe their packing beside the config and not in it.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True)
class Packing:
    """`blocks` are the sizes (rows, columns) that the config gives for the weights under one scale."""

    name: Literal["FP8", "MXFP4", "int4"]
    blocks: tuple[tuple[int, int], ...] = ()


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
    if method in ("fp8", "fbgemm_fp8"):
        return Packing("FP8", _blocks(settings.get("weight_block_size")))
    if method == "mxfp4":
        return Packing("MXFP4")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    raise _refusal("config.json", METHOD_NAMES.get(method, method))


def _compressed_tensors(settings: dict[str, Any]) -> Packing:
    if (
        settings.get("transform_config")
        or _table(settings, "sparsity_config").get("format", "dense") != "dense"
    ):
        raise _refusal("config.json", "compressed-tensors, with transforms or sparse storage")
    groups = _table(settings, "config_groups")
    packings = [_scheme(_table(groups, name), settings.get("format")) for name in groups]
    if len({packing.name for packing in packings}) != 1:
        raise _refusal("config.json", "compressed-tensors, with no scheme or with several types")
    return Packing(packings[0].name, tuple(block for packing in packings for block in packing.blocks))


def _scheme(group: dict[str, Any], default_format: object) -> Packing:
    weights, layout = _table(group, "weights"), group.get("format") or default_format
    number = (weights.get("type", "int"), weights.get("num_bits"))
    grouped = weights.get("strategy") == "group"
    blocks = _blocks([1, weights.get("group_size")] if grouped else weights.get("block_structure"))
    if weights.get("symmetric") is False or weights.get("actorder") in ("group", "dynamic", True):
        raise _refusal("config.json", "compressed-tensors, with zero points or reordered groups")
    if number == ("float", 8) and layout in ("float-quantized", "naive-quantized"):
        return Packing("FP8", blocks)
    if number == ("int", 4) and layout == "pack-quantized":
        return Packing("int4", blocks)
    raise _refusal("config.json", f"compressed-tensors as {number[0]}{number[1]} in the format {layout}")


def _blocks(size: Any) -> tuple[tuple[int, int], ...]:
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
    return SourceError(
        f"{file} says that the weights are quantized with {method:.120}. "
        "ggufpress decodes only FP8, MXFP4 and compressed-tensors int4.",
        advice,
    )
