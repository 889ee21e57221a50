"""Random Llamas as mapped models, with no checkpoint behind them, and llama.cpp's quantizer as a judge."""

import ctypes
from dataclasses import replace

import ml_dtypes
import numpy as np

from ggufpress.convert.quantize.plan import Mix, plan_types
from ggufpress.convert.quantize.shards import plan_files
from ggufpress.convert.quantize.write import write_files
from ggufpress.formats.header import f32, i32, string, u32
from ggufpress.formats.header_reader import read_header
from ggufpress.formats.imatrix import Activations, ImportanceMatrix, imatrix_metadata
from ggufpress.formats.mapped import MappedModel, MappedTensor
from ggufpress.formats.output import Output
from ggufpress.formats.quants import FILE_TYPES
from ggufpress.runtime.library import llama
from ggufpress.validate.quants.right_quant import own_importance

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|turn|>"]
TOKENS = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
VOCAB = {
    "tokenizer.ggml.model": string("llama"),
    "tokenizer.ggml.tokens": string(TOKENS),
    "tokenizer.ggml.scores": f32([0.0] * len(TOKENS)),
    "tokenizer.ggml.token_type": i32([2, 3, 3, 3] + [6] * 256),
}


def encode(text):
    return [1, *(len(SPECIAL_TOKENS) + byte for byte in text.encode())]


def in_memory(name, values):
    rows = values.reshape(-1, values.shape[-1])
    return MappedTensor(name, values.shape, f"source.{name}", lambda start, stop: rows[start:stop])


def values_of(tensor):
    return np.concatenate([tensor.read(*span) for span in tensor.chunks()]).reshape(tensor.shape)


def with_tensor(model, tensor):
    return replace(model, tensors=tuple(tensor if t.name == tensor.name else t for t in model.tensors))


def random_llama(*, width=256, hidden=256, layers=2, experts=0, dtype=ml_dtypes.bfloat16):
    stack = (experts,) if experts else ()
    suffix = "_exps" if experts else ""
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (width // 4, width),
        "attn_v": (width // 4, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, hidden, width),
        f"ffn_up{suffix}": (*stack, hidden, width),
        f"ffn_down{suffix}": (*stack, width, hidden),
    } | ({"ffn_gate_inp": (experts, width)} if experts else {})
    shapes = {"token_embd": (len(TOKENS), width), "output_norm": (width,), "output": (len(TOKENS), width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = [
        in_memory(f"{name}.weight", random.normal(len(shape) == 1, 0.06, shape).astype(dtype))
        for name, shape in shapes.items()
    ]
    settings = {
        "vocab_size": u32(len(TOKENS)),
        "context_length": u32(512),
        "embedding_length": u32(width),
        "feed_forward_length": u32(hidden),
        "block_count": u32(layers),
        "attention.head_count": u32(4),
        "attention.head_count_kv": u32(1),
        "attention.layer_norm_rms_epsilon": f32(1e-5),
    } | ({"expert_count": u32(experts), "expert_used_count": u32(2)} if experts else {})
    metadata = {"general.architecture": string("llama")} | {f"llama.{k}": v for k, v in settings.items()}
    return MappedModel("causal", metadata, tuple(tensors), len(TOKENS), ())


def random_imatrix(model):
    random = np.random.default_rng(1)
    entries = {}
    for tensor in model.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            shape = (tensor.rows // tensor.rows_per_matrix, tensor.shape[-1])
            sums = random.lognormal(3, 2, shape).astype(np.float32)
            entries[tensor.name] = Activations(sums, np.full(shape[0], 96, np.float32))
    return ImportanceMatrix(entries, "random.txt", 3, 32)


def own_imatrix(model, folder):
    """From the model's real inputs. The gate takes a random matrix for another model's."""
    [path] = write_quants(model, folder, ["BF16"])["BF16"].paths
    ids = np.random.default_rng(2).integers(model.embedding_rows, size=256).tolist()
    return ImportanceMatrix(own_importance(path, model, ids, 1), "random tokens", 1, len(ids))


def write_quants(model, folder, quants, *, vocab=VOCAB, imatrix=None, kernels="ggml", **splitting):
    """Each quant's `Output`, by name."""
    mixes = [Mix(quant, quant) if isinstance(quant, str) else quant for quant in quants]
    plans = plan_types(model, mixes, imatrix or False)
    files, outputs = {}, {}
    for mix in mixes:
        metadata = {
            **model.metadata,
            **vocab,
            **(imatrix_metadata(imatrix, "matrix.gguf") if imatrix else {}),
        }
        headers = plan_files("model", mix, metadata, plans[mix.name], **{"split_size": None} | splitting)
        files |= {folder / name: header for name, header in headers.items()}
        outputs[mix.name] = Output(mix.name, tuple(folder / name for name in headers))
    write_files(model, files, threads=2, kernels=kernels, imatrix=imatrix)
    return outputs


def stored_tensors(*paths):
    """Each tensor's type and bytes, by name."""
    tensors = {}
    for path in paths:
        header = read_header(path)
        data = path.read_bytes()[header.data_start :]
        tensors |= {t.name: (t.type, data[t.offset : t.offset + t.size]) for t in header.tensors}
    return tensors


def llama_quantize(source, target, quant, imatrix=None):
    """What `llama-quantize` does, with the pinned library."""
    params = llama().llama_model_quantize_default_params()
    params.ftype, params.nthread = FILE_TYPES[quant], 2
    if imatrix:
        values = {name.encode(): entry.importance() for name, entry in imatrix.entries.items()}
        floats = ctypes.POINTER(ctypes.c_float)
        rows = [(name, array.ctypes.data_as(floats), array.size) for name, array in values.items()]
        params.imatrix = ctypes.cast(
            (llama().llama_model_imatrix_data * (len(rows) + 1))(*rows), ctypes.c_void_p
        )
    assert llama().llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)) == 0
    return target


def overwrite(output, name, data, offset=0):
    """Damage a tensor in place."""
    tensor = output.tensors[name]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.start + offset)
        file.write(data)
