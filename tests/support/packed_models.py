"""Tiny checkpoints in the quantized forms that labs ship. Each packer returns what the weights now mean."""

import json
import re
from pathlib import Path

from support.tiny_models import VOCABULARY, edit_config, edit_weights, rope, tiny_checkpoint, write_json

PROJECTIONS = r".*(_proj|_with_mqa)\.weight"
EXPERTS = r".*\.experts\.\d+\.\w+\.weight"
INT4_GROUP = 32
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": INT4_GROUP}
NVFP4 = {
    "type": "float",
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def compressed_tensors_config(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def _pack(folder, pattern, pack_one, settings):
    meanings = {}

    def change(tensors):
        for name in list(filter(re.compile(pattern).fullmatch, tensors)):
            stored, meanings[name] = pack_one(tensors.pop(name).float())
            for suffix, tensor in stored.items():  # One that starts with a slash replaces `weight`.
                tensors[(name + suffix).replace("weight/", "")] = tensor.contiguous()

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


def pack_with_compressed_tensors(folder, layout, **weights):
    """Packed and decoded by the library's own compressors."""
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = QuantizationArgs(**weights)
    scheme, compressor = (
        QuantizationScheme(targets=["Linear"], weights=arguments),
        BaseCompressor.get_value_from_registry(layout),
    )

    def pack_one(weight):
        groups = weight.unflatten(1, (-1, weights["group_size"]))
        overall = generate_gparam(weight.min(), weight.max()) if "nvfp4" in layout else None
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
        state = {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
        stored = compressor.compress(
            state | ({} if overall is None else {"weight_global_scale": overall}), scheme
        )
        meaning = compressor.decompress(stored, scheme)["weight"].to(torch.float32)
        return {name.removeprefix("weight"): tensor for name, tensor in stored.items()}, meaning

    return _pack(folder, PROJECTIONS, pack_one, compressed_tensors_config(layout, **weights))


def save_with_compressed_tensors(folder, groups, with_inputs=False):
    """As llm-compressor does without calibration. Returns a plain model with the rounded weights."""
    import torch
    import transformers
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for _ in "ab"
    )
    inputs = (
        {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}} if with_inputs else {}
    )
    schemes = {
        target: {"targets": [target], "weights": weights, **inputs} for target, weights in groups.items()
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, arguments = module.weight, module.quantization_scheme.weights
        overall = (
            generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
        )
        blocks = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, overall)
        for part, value in {"scale": scales, "zero_point": zeros, "global_scale": overall}.items():
            if hasattr(module, f"weight_{part}"):
                getattr(module, f"weight_{part}").data.copy_(value)
        rounded.get_submodule(name).weight.copy_(
            fake_quantize(weight, scales, zeros, arguments, global_scale=overall)
        )
    with torch.no_grad():
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return rounded


def pack_modelopt(folder):
    """ModelOpt stores the same numbers under other names, with the reciprocal of the tensor's scale."""
    meanings = pack_with_compressed_tensors(folder, "nvfp4-pack-quantized", **NVFP4)

    def rename(tensors):
        for name in meanings:
            tensors[name], tensors[f"{name}_scale_2"] = (
                tensors.pop(f"{name}_packed"),
                1 / tensors.pop(f"{name}_global_scale")[0],
            )

    edit_weights(folder, rename)
    edit_config(folder, remove=["quantization_config"])
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    return meanings


def pack_bitsandbytes(folder, **settings):
    """Saved by transformers, and decoded by bitsandbytes."""
    import torch
    import transformers
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder)
    meanings = {}
    for name, weight in model.named_parameters():
        if getattr(weight, "quant_state", None):
            meanings[name] = functional.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            meanings[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return meanings


def pack_mlx(folder, bits, **own_bits):
    """Packed and decoded by MLX, embedding and all. `own_bits` are by the last word of a module's name."""
    import mlx.core as mx
    import torch

    path, meanings, settings = str(folder / "model.safetensors"), {}, {"group_size": 32, "bits": bits}
    tensors = mx.load(path)
    mx.eval(tensors)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        module = name.removesuffix(".weight")
        grid = {"group_size": 32, "bits": own_bits.get(module.rpartition(".")[2], bits)}
        words, scales, biases = mx.quantize(tensors[name].astype(mx.float16), **grid)
        tensors |= {name: words, f"{module}.scales": scales, f"{module}.biases": biases}
        meaning = mx.dequantize(words, scales.astype(mx.float32), biases.astype(mx.float32), **grid)
        meanings[name] = torch.tensor(meaning.tolist())
        settings |= {module: grid} if grid["bits"] != bits else {}
    mx.save_safetensors(path, tensors, {"format": "mlx"})
    edit_config(folder, quantization=settings, quantization_config=settings)
    return meanings


def _words(levels, bits):
    """Each row's numbers in words of 32 bits, the first lowest."""
    import torch

    streams = [sum(level << bits * n for n, level in enumerate(row)) for row in levels.int().tolist()]
    data = b"".join(stream.to_bytes(levels.shape[1] * bits // 8, "little") for stream in streams)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).reshape(len(levels), -1)


def _on_grid(weight, bits, symmetric, shuffled):
    """Levels, scales and zero points with the outputs last, each input's group, and what they mean."""
    import torch

    width, generator = weight.shape[1], torch.Generator().manual_seed(0)
    group = (torch.randperm(width, generator=generator) if shuffled else torch.arange(width)) // INT4_GROUP
    scales = torch.stack([weight[:, group == n].abs().amax(1) for n in range(width // INT4_GROUP)])
    scales = (scales / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-1, 2, scales.shape, generator=generator) * (not symmetric)
    levels = (weight.T / scales[group] + zeros[group]).round().clamp(0, 2**bits - 1)
    return levels, scales, zeros, group, ((levels - zeros[group]) * scales[group]).T


def pack_gptq(folder, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    """In the layout of AutoGPTQ's and GPTQModel's torch modules."""
    import torch

    def pack_one(weight):
        levels, scales, zeros, group, meaning = _on_grid(weight, bits, sym, desc_act)
        stored = {
            "/qweight": _words(levels.T, bits).T,
            "/qzeros": _words(zeros - int(checkpoint_format == "gptq"), bits),
        }
        return stored | {"/scales": scales, "/g_idx": group.int(), "/bias": torch.zeros(len(weight))}, meaning

    settings = {"bits": bits, "sym": sym, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return _pack(
        folder, PROJECTIONS, pack_one, {"quant_method": "gptq", "group_size": INT4_GROUP, **settings}
    )


def pack_awq(folder):
    """In the layout of AutoAWQ's GEMM module."""

    def pack_one(weight):
        levels, scales, zeros, _, meaning = _on_grid(weight, 4, symmetric=False, shuffled=False)
        words = [
            _words(part.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
            for part in (levels, zeros)
        ]
        return {"/qweight": words[0], "/qzeros": words[1], "/scales": scales}, meaning

    return _pack(
        folder,
        PROJECTIONS,
        pack_one,
        {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True},
    )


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
