"""What an architecture's file writes to: it takes the source's tensors, and puts GGUF's keys and tensors."""

import re
from collections.abc import Iterator

import numpy as np

from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import Value, string
from ...formats.mapped import IgnoredSetting, MappedModel, MappedTensor, ModelKind
from ..checkpoint.config import LARGEST_SIZE, Config
from ..checkpoint.lazy import Lazy
from ..checkpoint.pooling import read_pooling
from ..checkpoint.weights import Weights

Shape = tuple[int, ...]

NAMES_SHOWN = 3
# The files alone do not tell the two causes apart.
TWO_CAUSES = (
    "Either config.json describes other weights, or the tool that saved them has a layout that ggufpress "
    "does not know. If transformers loads the model without warnings, save it again with save_pretrained()."
)


class UnfitPredictionError(SourceError):
    """The model itself may well be whole: pruning often leaves these layers as they were."""


class Block:
    """The tensors under one prefix of the source and one of the GGUF file.

    One that `predicts` belongs to a layer for predicting a further token.
    """

    def __init__(
        self, model: "Mapper", source: str, target: str, index: int = 0, *, predicts: bool = False
    ) -> None:
        self.model, self.source, self.target, self.index = model, source, target, index
        self.predicts = predicts
        self._error = UnfitPredictionError if predicts else SourceError

    def has(self, name: str) -> bool:
        return self.model.weights is not None and self.model.weights.has(self.source + name)

    def stored_shape(self, name: str) -> Shape | None:
        stored = self.model.weights.stored.get(self.source + name) if self.model.weights else None
        return stored.shape if stored else None

    def take(self, name: str, shape: Shape) -> Lazy:
        """A source tensor, which must be there with the shape that the config implies."""
        weights, name = self.model.weights, self.source + name
        if max(shape) > LARGEST_SIZE and not (weights and name in weights.stored):
            raise SourceError(f"config.json implies the shape {shape} for {name}.", "Check the config.")
        if weights is None:
            return Lazy(shape, name, lambda start, stop: np.empty(0))
        if not weights.has(name):
            raise self._error(f"The weights lack the tensor {name}.", TWO_CAUSES)
        tensor = weights.take(name)
        if tensor.shape != shape:
            raise self._error(*_wrong_shape(tensor, shape, self.model.config))
        return tensor

    def take_integers(self, name: str, shape: Shape) -> Lazy:
        weights, name = self.model.weights, self.source + name
        if weights is None:
            return Lazy(shape, name, lambda start, stop: np.zeros((stop - start, shape[-1]), np.int64))
        if name not in weights.stored:
            raise self._error(f"The weights lack the tensor {name}.", TWO_CAUSES)
        tensor = weights.raw(name, ("I64", "I32"))
        if tensor.shape != shape:
            raise self._error(*_wrong_shape(tensor, shape, self.model.config))
        return tensor

    def put(self, name: str, tensor: Lazy, fixed_type: str | None = None) -> None:
        if self.model.weights is None:
            return
        self.model.tensors.append(
            MappedTensor(
                self.target + name,
                tensor.shape,
                tensor.derivation,
                tensor.read,
                fixed_type=fixed_type or ("MXFP4" if tensor.packed and not tensor.grid_type else None),
                grid_type=tensor.grid_type,
                read_packed=tensor.packed.read if tensor.packed and fixed_type != "F32" else None,
            )
        )

    def module(self, name: str, shape: Shape, bias: bool = False) -> Iterator[tuple[str, Lazy]]:
        """A module's weight and perhaps its bias, each with that word."""
        yield "weight", self.take(f"{name}.weight", shape)
        if bias:
            yield "bias", self.take(f"{name}.bias", shape[:1])

    def copy(self, target: str, source: str, shape: Shape, bias: bool = False, plus: float = 0) -> None:
        for part, tensor in self.module(source, shape, bias):
            self.put(f"{target}.{part}", tensor.plus(plus))


class Mapper(Block):
    """Without `weights`, it is a dry run: the config is judged, and every tensor is taken to be there.

    `head` is the end of the source's class name, such as ForCausalLM. `pooling` is sentence-transformers'.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights | None,
        head: str,
        files: SourceFiles,
        with_prediction_layers: bool = True,
    ) -> None:
        super().__init__(self, "", "")
        self.with_prediction_layers = with_prediction_layers
        self.config, self.weights, self.head, self.files = config, weights, head, files
        self.pooling = read_pooling(files)
        self.architecture = ""
        # Whether llama.cpp can run this decoder as a reranker.
        self.may_rank = False
        self.kind: ModelKind = "causal"
        self.metadata: dict[str, Value] = {}
        self.implied: dict[str, Value] = {}
        self.free_keys: set[str] = set()
        self.spare_tensors: set[str] = set()
        self.tensors: list[MappedTensor] = []
        self.notes: list[str] = []
        self.ignored: list[IgnoredSetting] = []
        self.layer_kinds: list[str] = []

    def begin(self, architecture: str, kind: ModelKind) -> None:
        self.architecture, self.kind = architecture, kind
        self.metadata["general.architecture"] = string(architecture)

    def key(self, name: str, value: Value | None, implied: Value | None = None) -> None:
        """Write a hyperparameter, unless it is None. `implied` is what llama.cpp assumes without it."""
        if value is not None:
            self.metadata[f"{self.architecture}.{name}"] = value
        if implied is not None:
            self.implied[f"{self.architecture}.{name}"] = implied

    def skip(self, pattern: str, what: str = "") -> None:
        """Leave out the source tensors that match. `what` names them in a note, if there are any."""
        count = self.weights.skip(pattern) if self.weights else 0
        if count and what:
            self.notes.append(f"Left out {what} ({count} tensor{'s' * (count > 1)}).")

    def blocks(
        self, source: str = "layers", target: str = "blk", key: str = "num_hidden_layers", spare: int = 0
    ) -> list[Block]:
        """One block for each layer. The weights may have up to `spare` layers more."""
        count = self.config.size(key)
        if self.weights:
            numbers = map(re.compile(rf"{re.escape(source)}\.(\d{{1,9}})\.").match, self.weights.stored)
            found = max((int(match[1]) + 1 for match in numbers if match), default=0)
            if not count <= found <= count + spare:
                raise SourceError(
                    f"{self.config.spelling(key)} in config.json is {count}, "
                    f"but the weights have {found} under `{source}`.",
                    TWO_CAUSES,
                )
        return [Block(self, f"{source}.{n}.", f"{target}.{n}.", n) for n in range(count)]

    def require_all_used(self) -> None:
        if self.weights and (left := [tensor.name for tensor in self.weights.unused.values()]):
            more = f" and {len(left) - NAMES_SHOWN} more" if len(left) > NAMES_SHOWN else ""
            raise SourceError(
                f"The weights hold {', '.join(left[:NAMES_SHOWN]):.600}{more}, "
                f"for which this config of {self.config.type} has no place.",
                f"If that is left over from training, save the model again without it. {TWO_CAUSES}",
            )

    def finish(self, weight_files: tuple[str, ...]) -> MappedModel:
        self.require_all_used()
        return MappedModel(
            self.kind,
            self.metadata,
            tuple(self.tensors),
            next(t.shape[0] for t in self.tensors if t.name == "token_embd.weight"),
            weight_files,
            notes=tuple(self.notes),
            ignored=tuple(self.ignored),
            packings=tuple(sorted(self.weights.decoded if self.weights else ())),
            implied=self.implied,
            free_keys=frozenset(self.free_keys),
            spare_tensors=frozenset(self.spare_tensors),
        )


def _wrong_shape(tensor: Lazy, shape: Shape, config: Config) -> tuple[str, str]:
    wrong = [wanted for wanted, found in zip(shape, tensor.shape, strict=False) if wanted != found]
    sizes = {key: size for key, size in config.sizes.items() if size > 1 and "layer" not in key}
    factors = [f"{key} = {size}" for key, size in sizes.items() if any(n % size == 0 for n in wrong)]
    return (
        f"The tensor {tensor.derivation.partition(',')[0]} has the shape {tensor.shape}, but config.json "
        f"implies {shape}" + (f" (see {', '.join(factors)})." if factors else "."),
        "This is one process's share of a sharded training run. Gather the full weights and save them again."
        if len(tensor.shape) < len(shape) or 0 in tensor.shape
        else TWO_CAUSES,
    )
