"""Quantized weights, decoded to float32 apart from the converter. This imports torch.

bitsandbytes, compressed-tensors and transformers unpack their own formats. The other makers' libraries need a
GPU or one kind of machine, or round to 16 bits, so their formats are decoded a second time here.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .unread import Origin, Unread

# A weight's stored tensors, by what follows its name, or by what stands in place of the word "weight".
Parts = Mapping[str, Any]
Settings = Mapping[str, Any]
Decoder = Callable[[Parts], Any]

BITSANDBYTES_PARTS = r"\.(nested_)?(absmax|quant_map)|\.quant_state\.bitsandbytes__\w+"
AFTER_THE_WEIGHT = re.compile(
    rf"(.*\.weight)(_packed|_shape|_scale(_inv|_2)?|_global_scale|_zero_point|_g_idx|{BITSANDBYTES_PARTS})"
    r"|(.*\.experts\.(?:\w+_proj|w\d+_weight))(_blocks|_scales?|_scale_inv|_amax|_outer_scale_denominator)"
)
BESIDE_THE_WEIGHT = ("qweight", "qzeros", "scales", "biases", "g_idx", "SCB")
BYTES = (torch.uint8, torch.int8)
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# What GPTQModel before version 7 took from each three words of 3-bit zero points.
EARLY_3_BIT_OFFSETS = (0x24924924, 0x92492492, 0x49249249)


def unpacked(stored: Mapping[str, Unread], settings: Settings) -> dict[str, Unread]:
    weights: dict[str, dict[str, Unread]] = {}
    for name, tensor in stored.items():
        weight, part = _weight_and_part(name)
        deepseeks = stored.get(name.removesuffix("scale") + "weight")
        if name.endswith(".scale") and deepseeks is not None and deepseeks.dtype.itemsize == 1:
            weight, part = name.removesuffix("scale") + "weight", "_scale"
        weights.setdefault(weight, {})[part] = tensor
    for name, parts in list(weights.items()):  # The shards of Qwen4's table share one scale.
        if "" not in parts and name.endswith(".ngram_embedding.weight"):
            for shard in filter(re.compile(rf"{name[:-7]}\.shard_\d+\.weight").fullmatch, weights):
                weights[shard] |= parts
            del weights[name]
    return {name: _decoded(name, parts, settings) for name, parts in weights.items()}


def _weight_and_part(name: str) -> tuple[str, str]:
    module, _, last = name.rpartition(".")
    if last in BESIDE_THE_WEIGHT:
        return f"{module}.weight", last
    found = AFTER_THE_WEIGHT.fullmatch(name)
    if not found:
        return name, ""
    weight = found[1] or found[6]
    return weight, name.removeprefix(weight)


def _decoded(name: str, parts: Mapping[str, Unread], settings: Settings) -> Unread:
    if list(parts) == [""] and not parts[""].is_floating_point():
        return parts[""]
    shape, decode = _packing_of(name, parts, settings)

    def whole() -> Any:
        return decode({part: tensor.origin.whole() for part, tensor in parts.items()}).float().contiguous()

    def rows(start: int, stop: int) -> Any:
        some = {part: _share_of(tensor, start, stop) for part, tensor in parts.items()}
        return decode(some).float().contiguous()

    # Plain tensors, MLX's rows and stacked experts can be decoded in pieces.
    by_row = [tensor for tensor in parts.values() if tensor.numel() > 1]
    has_rows = bool(by_row) and all(tensor.origin.rows and len(tensor) == shape[0] for tensor in by_row)
    is_separable = len(by_row) == 1 or {"", "scales"} <= parts.keys() or len(shape) == 3
    return Unread(shape, torch.float32, Origin(whole, rows if has_rows and is_separable else None))


def _share_of(tensor: Unread, start: int, stop: int) -> Any:
    """A single number holds for all rows."""
    return (
        tensor.origin.rows(start, stop)
        if tensor.origin.rows and tensor.numel() > 1
        else tensor.origin.whole()
    )


def _packing_of(name: str, parts: Parts, settings: Settings) -> tuple[tuple[int, ...], Decoder]:
    """The weight's shape, and the function that decodes it. Its tensors show how it is packed."""
    if "qweight" in parts:
        (rows, _), (_, outputs) = parts["qweight"].shape, parts["scales"].shape
        if str(settings.get("quant_method")).lower() == "awq":
            return (outputs, rows), partial(_awq, settings)
        bits = 32 * parts["qzeros"].shape[1] // outputs
        return (outputs, 32 * rows // bits), partial(_gptq, bits, settings)
    if "_blocks" in parts:
        experts, outputs, blocks, pairs = parts["_blocks"].shape
        return (experts, 2 * blocks * pairs, outputs), _mxfp4
    if ".quant_map" in parts:
        [state] = [tensor for part, tensor in parts.items() if part.startswith(".quant_state")]
        return tuple(json.loads(bytes(state.origin.whole().tolist()))["shape"]), _bitsandbytes_4bit
    if "SCB" in parts:
        return parts[""].shape, _bitsandbytes_8bit
    main = parts["_packed"] if "_packed" in parts else parts[""]
    if "scales" in parts:
        module = name.removesuffix(".weight")
        own = settings.get(module) or settings.get(f"language_model.{module}")
        own = own if isinstance(own, dict) else settings
        return (*main.shape[:-1], 32 * main.shape[-1] // own["bits"]), partial(_mlx, own)
    if "_scale" in parts and main.dtype == torch.int32:
        bits = _bits_of(parts, settings)
        shape = (*main.shape[:-1], 32 * main.shape[-1] // bits)
        return shape, partial(_packed_integers, bits, shape, settings)
    if "_scale" in parts and main.dtype in BYTES and parts["_scale"].dtype.itemsize == 1:
        return (*main.shape[:-1], 2 * main.shape[-1]), _fp4
    if "_scale" in parts or "_scale_inv" in parts:
        return main.shape, partial(_eight_bits, settings)
    return main.shape, lambda plain: plain[""]


def _bits_of(parts: Parts, settings: Settings) -> int:
    """Groups may differ in them. compressed-tensors saves each weight's shape, which then tells."""
    if "_shape" in parts:
        return int(32 * parts["_packed"].shape[-1] // parts["_shape"].origin.whole()[-1])
    [bits] = {group["weights"]["num_bits"] for group in settings["config_groups"].values()}
    return int(bits)


def _gptq(bits: int, settings: Settings, parts: Parts) -> Any:
    levels, zeros, scales = _numbers(parts["qweight"].T, bits), parts["qzeros"], parts["scales"].float()
    quantizer = re.search(r"gptqmodel:(\d+)", str(settings.get("meta")))
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        points = _numbers(zeros, bits)
    elif bits != 3:  # The first format stores one less, taken from whole words.
        points = _numbers(zeros + sum(1 << shift for shift in range(0, 32, bits)), bits)
    elif quantizer and int(quantizer[1]) < 7:
        offsets = torch.tensor(EARLY_3_BIT_OFFSETS).repeat(zeros.shape[1] // 3)
        points = _numbers((zeros.long() + offsets).int(), bits)
    else:
        points = (_numbers(zeros, bits) + 1) % 8
    group = parts["g_idx"].long() if "g_idx" in parts else _groups(levels, scales.T, settings)
    return (levels - points[group].T) * scales[group].T


def _awq(settings: Settings, parts: Parts) -> Any:
    """A word holds its even outputs first, and then its odd ones."""
    levels, zeros = (
        _numbers(parts[part], 4).unflatten(1, (-1, 2, 4)).mT.flatten(1) for part in ("qweight", "qzeros")
    )
    group = _groups(levels.T, parts["scales"].T, settings)
    return ((levels - zeros[group]) * parts["scales"].float()[group]).T


def _mxfp4(parts: Parts) -> Any:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32)


def _bitsandbytes_4bit(parts: Parts) -> Any:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict({part[1:]: tensor for part, tensor in parts.items() if part}, "cpu")
    state.dtype = torch.float32
    return dequantize_4bit(parts[""].view(torch.uint8), state)


def _bitsandbytes_8bit(parts: Parts) -> Any:
    from bitsandbytes.functional import int8_vectorwise_dequant

    return int8_vectorwise_dequant(parts[""], parts["SCB"].float())


def _mlx(settings: Settings, parts: Parts) -> Any:
    data, scales = parts[""].view(torch.uint8), parts["scales"]
    if "biases" in parts:
        levels = _numbers(parts[""], settings["bits"])
        group = _groups(levels, scales, {})
        return levels * scales.float()[..., group] + parts["biases"].float()[..., group]
    if settings["mode"] == "mxfp8":
        return _eight_bits({}, {"": data.view(torch.float8_e4m3fn), "_scale": scales})
    return _fp4(
        {"": data, "_scale": scales.view(torch.float8_e4m3fn) if settings["mode"] == "nvfp4" else scales}
    )


def _packed_integers(bits: int, shape: tuple[int, ...], settings: Settings, parts: Parts) -> Any:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    words, scales = parts["_packed"], parts["_scale"].float()
    values = unpack_from_int32(words, bits, torch.Size((*words.shape[:-1], shape[-1]))).float()
    if parts.keys().isdisjoint(("_zero_point", "_g_idx")):
        return _scaled(values, scales, settings)
    group = parts["_g_idx"].long() if "_g_idx" in parts else _groups(values, scales, settings)
    if "_zero_point" in parts:
        values -= unpack_from_int32(parts["_zero_point"], bits, scales.shape, packed_dim=0)[:, group]
    return values * scales[:, group]


def _fp4(parts: Parts) -> Any:
    pairs = (parts["_packed"] if "_packed" in parts else parts[""]).view(torch.uint8).long()
    codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(-2)
    values = torch.tensor(FP4_MAGNITUDES)[codes % 8] * (1 - 2 * (codes // 8))
    scales = parts["_scale"].float()
    if parts["_scale"].dtype == torch.uint8:
        scales = 2 ** (scales - 127)
    scales = scales * parts.get("_scale_2", 1) / parts.get("_global_scale", 1)
    if "_amax" in parts:
        scales = scales * parts["_amax"].reshape(-1, 1, 1) / parts["_outer_scale_denominator"]
    return values * scales[..., _groups(values, scales, {})]


def _eight_bits(settings: Settings, parts: Parts) -> Any:
    values, scales = parts[""].float(), parts["_scale_inv"] if "_scale_inv" in parts else parts["_scale"]
    if scales.dtype == torch.uint8:  # MXFP8's exponents
        return values * 2 ** (scales.float() - 127)[..., _groups(values, scales, {})]
    if "_zero_point" in parts:
        values -= _scaled(torch.ones_like(values), parts["_zero_point"].float(), settings)
    return _scaled(values, scales.float(), settings)


def _scaled(values: Any, scales: Any, settings: Settings) -> Any:
    """By a scale for each block, each row, or the whole matrix. The last blocks may be short."""
    *outer, height, width = values.shape
    blocks = [settings.get("weight_block_size")]
    for group in settings.get("config_groups", {}).values():
        weights = group.get("weights") or {}
        blocks += [weights.get("block_structure"), weights.get("group_size") and (1, weights["group_size"])]
    for rows, columns in filter(None, blocks):
        if scales.shape == (*outer, -(-height // rows), -(-width // columns)):
            return values.mul_(
                scales[..., torch.arange(height) // rows, :][..., torch.arange(width) // columns]
            )
    return values.mul_(scales.reshape(*outer, -1, 1))


def _numbers(words: Any, bits: int) -> Any:
    """Each row is one stream of bits, whose first number lies lowest."""
    words = words.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    starts = torch.arange(0, words.shape[-1] * 32, bits)
    word, shift = starts // 32, starts % 32
    following = (word + 1).clamp(max=words.shape[-1] - 1)
    return (words[..., word] >> shift | words[..., following] << 32 - shift) & 2**bits - 1


def _groups(values: Any, scales: Any, settings: Settings) -> Any:
    """Each column's. Where the settings give a size that fits, the last group may be short."""
    columns, count = torch.arange(values.shape[-1]), scales.shape[-1]
    tables = [settings, *(group.get("weights") or {} for group in settings.get("config_groups", {}).values())]
    for size in (table.get("group_size") or table.get("q_group_size") for table in tables):
        if size and -(-len(columns) // size) == count:
            return columns // size
    return columns * count // len(columns)
