"""Tiny checkpoints in the quantized forms that labs ship. Each packer returns what the weights now mean."""

import json
import re
from pathlib import Path

from support.tiny_models import VOCABULARY, edit_config, edit_weights, rope, tiny_checkpoint, write_json

PROJECTIONS = r".*(_proj|_with_mqa)\.weight"
EXPERTS = r".*\.experts\.\d+\.\w+\.weight"
INT4_GROUP = 32


def compressed_tensors_config(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def _pack(folder, pattern, pack_one, settings):
    meanings = {}

    def change(tensors):
        for name in list(filter(re.compile(pattern).fullmatch, tensors)):
            stored, meanings[name] = pack_one(tensors.pop(name).float())
            tensors |= {name + suffix: tensor.contiguous() for suffix, tensor in stored.items()}

    edit_weights(folder, change)
    edit_config(folder, quantization_config=settings)
    return meanings


def pack_fp8(folder, strategy, block=(32, 24), dtype="float8_e4m3fn", settings=None):
    """Block scales are saved as DeepSeek does, the others as compressed-tensors does. torch decodes them."""
    import torch

    def pack_one(weight):
        height, width = weight.shape
        rows, columns = {"block": block, "channel": (1, width), "tensor": (height, width)}[strategy]
        scales = torch.empty(-(-height // rows), -(-width // columns))
        codes, meaning = torch.empty_like(weight, dtype=getattr(torch, dtype)), torch.empty_like(weight)
        for i in range(scales.shape[0]):
            for j in range(scales.shape[1]):
                tile = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
                scales[i, j] = weight[tile].abs().max() / 448
                codes[tile] = (weight[tile] / scales[i, j]).to(codes.dtype)
                meaning[tile] = codes[tile].float() * scales[i, j]
        suffix = "_scale_inv" if strategy == "block" else "_scale"
        return {"": codes, suffix: scales.reshape(()) if strategy == "tensor" else scales}, meaning

    by_blocks = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
    otherwise = compressed_tensors_config("float-quantized", type="float", num_bits=8, strategy=strategy)
    return _pack(folder, PROJECTIONS, pack_one, settings or (by_blocks if strategy == "block" else otherwise))


def pack_int4(folder):
    """The experts alone, packed and decoded by compressed-tensors."""
    import torch
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}
    scheme = QuantizationArgs(**weights)

    def pack_one(weight):
        groups = weight.unflatten(1, (-1, INT4_GROUP))
        scales = (groups.abs().amax(-1) / 7.5).bfloat16()
        words = pack_to_int32((groups / scales[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8), 4)
        stored = {"_packed": words, "_scale": scales, "_shape": torch.tensor(weight.shape)}
        return stored, dequantize(unpack_from_int32(words, 4, weight.shape), scales.float(), args=scheme)

    return _pack(folder, EXPERTS, pack_one, compressed_tensors_config("pack-quantized", **weights))


def pack_mxfp4(folder):
    """Random blocks in place of gpt-oss's experts, decoded by transformers."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)

    def pack_one(weight):
        experts, inputs, outputs = weight.shape
        grid = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, grid, dtype=torch.uint8, generator=generator)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        )

    return _pack(folder, r".*\.experts\.(gate_up|down)_proj", pack_one, {"quant_method": "mxfp4"})


def nest(folder, model_type, class_name, rename, others):
    """Make a text checkpoint the text model of a multimodal one, beside tensors with the names `others`."""
    import torch

    path = Path(folder, "config.json")
    text = json.loads(path.read_text())
    write_json(
        path,
        {"model_type": model_type, "architectures": [class_name], "text_config": text, "vision_config": {}},
    )
    extra = {name: torch.ones(4, 4) for name in others}
    edit_weights(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()} | extra)


def tiny_kimi_k25(folder, vocab_size=VOCABULARY, width=64):
    """The config and weights in Kimi K2.5's form: a nested text config, int4 experts and vision tensors."""
    yarn = rope(
        "yarn",
        factor=4.0,
        original_max_position_embeddings=256,
        beta_fast=32.0,
        mscale=1.0,
        mscale_all_dim=1.0,
    )
    settings = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "rms_norm_eps": 1e-5, **yarn}
    tiny_checkpoint(folder, "deepseek_v3", dtype="bfloat16", vocab_size=vocab_size, width=width, **settings)
    pack_int4(folder)
    edit_config(
        folder, model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1
    )
    vision = ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"]
    nest(folder, "kimi_k25", "KimiK25ForConditionalGeneration", "language_model.{}".format, vision)
    return Path(folder)
