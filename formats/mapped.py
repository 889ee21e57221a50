"""A checkpoint as llama.cpp wants to see it: hyperparameters, and tensors that are read on demand."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from .header import Header, Metadata, u32
from .report import Limit

CHUNK_WEIGHTS = 1 << 20
# The name of the one ignored setting that lies in the input, and not in the config.
TOKEN_TYPES: Final = "token_types"
# A waiver may name any of these.
SettingName = Literal[
    "activation_function", "dense_act_fn", "dynamic_rope", "hidden_activation", "longrope",
    "no_rope_layers", "norm_topk_prob", "relative_attention_max_distance", "rms_norm_eps", "sliding_window",
    "swiglu_alpha", "swiglu_limit", "token_types", "yarn",
]  # fmt: skip

NOT_BY_LAYER = re.compile(r"sections$|\.ple\.")
PREDICTION_LAYERS = "nextn_predict_layers"
ModelKind = Literal["causal", "embedding", "reranker", "seq2seq"]
RowReader = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class MappedTensor:
    """One GGUF tensor before quantization. `shape` is in numpy's order, and a row is its last axis.

    `read(start, stop)` gives those rows as a C-contiguous 2-D array of float32, float16 or bfloat16. It may
    be called from several threads, with the ranges of `chunks`.

    `derivation` says which source tensors it comes from and what is done to them, with every number that
    is folded in. From the same weights, the same derivation gives the same values.

    `fixed_type` is the type in every output, where llama.cpp needs one (F32 for a convolution) or the source
    is stored in one (MXFP4). In the second case `read_packed` gives the rows' bytes in that type, and only
    an F32 output gets the decoded values. A `grid_type` holds the source's own levels too, but is optional.
    """

    name: str
    shape: tuple[int, ...]
    derivation: str
    read: RowReader
    fixed_type: str | None = None
    read_packed: RowReader | None = None
    grid_type: str | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def rows_per_matrix(self) -> int:
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def exact_type(self) -> str:
        """The type that holds any of its values. A table of ids is no use as floats."""
        return "I32" if self.fixed_type == "I32" else "F32"

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Row ranges of about `CHUNK_WEIGHTS` weights. None spans two experts."""
        stride = max(1, CHUNK_WEIGHTS // self.shape[-1])
        for first in range(0, self.rows, self.rows_per_matrix):
            last = first + self.rows_per_matrix
            for start in range(first, last, stride):
                yield start, min(start + stride, last)


@dataclass(frozen=True)
class IgnoredSetting:
    """A setting of the source that llama.cpp does not honour, and that no tensor can make up for.

    With `runtime_values` in its config, transformers computes what llama.cpp does. The two agree anyway on
    inputs of at most `agrees_up_to` tokens, and whenever llama.cpp's context is at most `above_context`.
    """

    name: SettingName
    description: str
    runtime_values: Mapping[str, Any] = field(default_factory=dict)
    agrees_up_to: int = 0
    above_context: int = 0


@dataclass(frozen=True)
class MappedModel:
    """`metadata` has `general.architecture` and all that the architecture adds, without the vocabulary.

    `weight_files` are the source files that `read` needs. `notes` tell the user what was chosen or left out.
    `packings` name the quantizations that the source came in. Where an adapter is merged in, `base` maps the
    model without it. A `scripted` model comes from llama.cpp's converter. `unfit_prediction` says why the
    source's prediction layers are not among the tensors, if llama.cpp has no place for them.

    Another converter's file may be right without equal keys: `implied` is what llama.cpp assumes for this
    architecture where a key is absent, the source leaves the value of `free_keys` open, and `spare_tensors`
    may be there to no effect.
    """

    kind: ModelKind
    metadata: Metadata
    tensors: tuple[MappedTensor, ...]
    embedding_rows: int
    weight_files: tuple[str, ...]
    notes: tuple[str, ...] = ()
    ignored: tuple[IgnoredSetting, ...] = ()
    packings: tuple[str, ...] = ()
    implied: Metadata = field(default_factory=dict)
    free_keys: frozenset[str] = frozenset()
    spare_tensors: frozenset[str] = frozenset()
    base: "Callable[[], MappedModel] | None" = None
    scripted: bool = False
    unfit_prediction: str = ""

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"].data)

    @property
    def head(self) -> str | None:
        """The tensor that gives the logits. For a model without one, llama.cpp takes the embeddings."""
        if not predicts_tokens(self.kind):
            return None
        has_own = any(tensor.name == "output.weight" for tensor in self.tensors)
        return "output.weight" if has_own else "token_embd.weight"

    @property
    def limits(self) -> tuple[Limit, ...]:
        """The settings that llama.cpp will not honour, before anything is measured."""
        return tuple(Limit(name=setting.name, description=setting.description) for setting in self.ignored)

    def without_prediction_layers(self) -> "MappedModel":
        """They come last, and take no part in the model's own output."""
        extra = self.setting(PREDICTION_LAYERS)
        if not extra:
            return self
        total = self.setting("block_count")
        metadata = dict(self.metadata)
        for key, value in self.metadata.items():
            if isinstance(value.data, tuple) and len(value.data) == total and not NOT_BY_LAYER.search(key):
                metadata[key] = replace(value, data=value.data[:-extra])
        del metadata[f"{self.architecture}.{PREDICTION_LAYERS}"]
        metadata[f"{self.architecture}.block_count"] = u32(total - extra)
        dropped = tuple(f"blk.{number}." for number in range(total - extra, total))
        tensors = tuple(tensor for tensor in self.tensors if not tensor.name.startswith(dropped))
        return replace(self, metadata=metadata, tensors=tensors)

    def setting(self, key: str, default: Any = None) -> Any:
        """A hyperparameter, by its key without the architecture's name."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return default if value is None else value.data

    def cache_bytes(self, tokens: int) -> int:
        """llama.cpp's KV cache for so many tokens. Sliding windows and shared caches make it smaller."""

        def mean(key: str, default: float) -> float:  # Some settings differ by layer.
            return float(np.mean(self.setting(key, default)))

        heads = float(np.max(self.setting("attention.head_count", 0)))
        usual_width = mean("embedding_length", 0) / max(1, heads)
        width = sum(mean(f"attention.{part}_length", usual_width) for part in ("key", "value"))
        layers = mean("block_count", 0) / max(1, mean("full_attention_interval", 1))
        values_a_token = round(layers * mean("attention.head_count_kv", heads) * width)
        return tokens * values_a_token * np.dtype(np.float16).itemsize


def predicts_tokens(kind: ModelKind) -> bool:
    return kind in ("causal", "seq2seq")


def model_kind(header: Header) -> ModelKind:
    """The kind of model in a file, whoever made it."""
    architecture = header.get("general.architecture")
    if any(tensor.name.startswith("dec.") for tensor in header.tensors):
        return "seq2seq"
    if any(tensor.name.startswith("cls.") for tensor in header.tensors):
        return "reranker"
    pools = header.get(f"{architecture}.pooling_type")
    bidirectional = header.get(f"{architecture}.attention.causal") is False or architecture == "t5encoder"
    return "embedding" if pools or bidirectional else "causal"
