"""A base model's tensors with an adapter merged in, a few rows at a time."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ...core.errors import SourceError
from ...core.overlay import AdaptedFiles
from ...core.source import SourceFiles
from .adapter import Adapter
from .lazy import Lazy, stacked
from .lora_sums import are_equal, factors_of_expert, misfit, with_lora, with_rows
from .select import COMPLETE_COPY
from .weights import Renames, Weights

EMBEDDINGS = ("embed_tokens", "wte", "shared", "embeddings.word_embeddings", "embeddings.tok_embeddings")
HEAD = "lm_head"
FACTORS = ("lora_A.weight", "lora_B.weight")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")
MAGNITUDES, TOKEN_ROWS = "lora_magnitude_vector", "trainable_tokens_delta"
IN_ADAPTER = " of the adapter"
ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.(?P<number>\d+)\.(?P<matrix>\w+)")
# transformers 5 stacks a checkpoint's experts as it loads them. These become the halves of one stack.
HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
# It also renames these modules of Mixtral's and Granite's kinds, and an adapter has the new names.
RENAMED_IN_LOADING = {
    ".block_sparse_moe.": ".mlp.",
    "_moe.input_linear": "_moe.experts.gate_up_proj",
    "_moe.output_linear": "_moe.experts.down_proj",
    ".router.layer": ".router",
}


def open_weights(files: SourceFiles, names: Sequence[str], renames: Renames = ()) -> Weights:
    if isinstance(files, AdaptedFiles):
        return MergedWeights(files, names, renames)
    return Weights(files, names, renames)


class MergedWeights(Weights):
    """Where the adapter changes only one of a tied embedding and head, the two are tied no longer."""

    def __init__(self, files: AdaptedFiles, names: Sequence[str], renames: Renames = ()) -> None:
        super().__init__(files, names, renames)
        self.adapter = Adapter(files)
        self.unused |= {name + IN_ADAPTER: tensor for name, tensor in self.adapter.tensors.items()}
        self._embedding = next((name for name in EMBEDDINGS if Weights.has(self, f"{name}.weight")), HEAD)
        self._shares_head = not super().has(f"{HEAD}.weight")
        self.unties = self._shares_head and self._head_differs()
        if self._shares_head and not self.unties:
            self.skip(rf"{HEAD}\.(weight|lora_.*|{TOKEN_ROWS}){IN_ADAPTER}")

    @property
    def embedding_rows(self) -> int | None:
        """If the fine-tune has resized it."""
        saved = self.adapter.tensors.get(f"{self._embedding}.weight")
        if saved:
            return saved.shape[0]
        base = self.stored.get(f"{self._embedding}.weight")
        if base and f"{self._embedding}.{TOKEN_ROWS}" in self.adapter.tensors:
            return max(base.shape[0], 1 + max(self.adapter.trained_tokens(self._embedding), default=0))
        return None

    def has(self, name: str) -> bool:
        return super().has(name) or (self.unties and name == f"{HEAD}.weight")

    def take(self, name: str) -> Lazy:
        module = name.removesuffix(".weight")
        borrowed = self.unties and name == f"{HEAD}.weight"
        tensor = super().take(f"{self._embedding}.weight" if borrowed else name)
        under_adapter = borrowed and self._saves_shared_matrix
        saved = self._own(name) or (self._own(f"{self._embedding}.weight") if under_adapter else None)
        if saved:
            tensor = replace(saved, derivation=saved.derivation + IN_ADAPTER)
        # peft gives a tied head the rows that it trains in the embedding.
        owner = self._embedding if borrowed and f"{HEAD}.{TOKEN_ROWS}" not in self.adapter.tensors else module
        rows = self._own(f"{owner}.{TOKEN_ROWS}")
        if rows:
            tensor = with_rows(tensor, self.adapter.trained_tokens(owner), rows)
        module = self._as_loaded(module)
        for names in (FACTORS, EMBEDDING_FACTORS):
            factors = self._factors(module, names)
            if factors and len(tensor.shape) == 3:
                return self._merged_stack(tensor, module, *factors)
            if factors:
                transposed = names == EMBEDDING_FACTORS or self._is_transposed(tensor, factors[0])
                scaling = self.adapter.scaling(f"{module}.{names[0]}")
                return with_lora(tensor, *factors, scaling, self._magnitudes(module), transposed)
        expert = ONE_EXPERT.fullmatch(name.removesuffix(".weight"))
        return self._merged_expert(tensor, expert) if expert else tensor

    def _as_loaded(self, module: str) -> str:
        names = (module.replace(saved, loaded) for saved, loaded in RENAMED_IN_LOADING.items())
        return next((name for name in names if f"{name}.{FACTORS[0]}" in self.adapter.tensors), module)

    def _factors(self, module: str, names: tuple[str, str] = FACTORS) -> tuple[Lazy, Lazy] | None:
        first, second = (self._own(f"{module}.{part}") for part in names)
        if first and second:
            return first, second
        lone = first or second
        if lone:
            raise SourceError(
                f"The adapter has {lone.derivation:.200} without its other half.", COMPLETE_COPY
            )
        return None

    def _merged_stack(self, stack: Lazy, name: str, first: Lazy, second: Lazy) -> Lazy:
        count, height, width = stack.shape
        scaling = self.adapter.scaling(f"{name}.{FACTORS[0]}", count)
        transposed = first.shape[-1] == height
        if height == width:
            # Only gpt-oss has biases. transformers holds its stacks with the inputs first, unlike MXFP4.
            is_flagged = super().has(f"{name}_bias")
            transposed = self.adapter.trains_inputs_first(is_flagged) != super().has(f"{name}_blocks")

        def merged(expert: int) -> Lazy:
            factors = factors_of_expert(first, second, expert, count)
            return with_lora(stack.matrix(expert), *factors, scaling, None, transposed)

        return stacked(count, merged)

    def _merged_expert(self, matrix: Lazy, expert: re.Match[str]) -> Lazy:
        """The base has a module for each expert, and the adapter was trained on their stacks."""
        half = HALVES.get(expert["matrix"])
        stack = self._as_loaded(f"{expert['module']}.{'down_proj' if half is None else 'gate_up_proj'}")
        factors = self._factors(stack)
        if not factors and expert["matrix"] == "up_proj":  # Nemotron's experts have no gate.
            half, stack = None, f"{expert['module']}.up_proj"
            factors = self._factors(stack)
        if not factors:
            return matrix
        count = self._expert_counts[expert["module"]]
        first, second = factors_of_expert(*factors, int(expert["number"]), count)
        transposed = self.adapter.trains_inputs_first(is_flagged=False)
        if half is not None:
            if 2 * matrix.height != (first.shape[-1] if transposed else second.height):
                raise misfit(matrix, first if transposed else second)
            outputs = range(half * matrix.height, (half + 1) * matrix.height)
            if transposed:
                first = first.columns(outputs, f"half {half}")
            else:
                second = second.outputs(outputs, f"half {half}")
        scaling = self.adapter.scaling(f"{stack}.{FACTORS[0]}", count)
        return with_lora(matrix, first, second, scaling, None, transposed)

    @cached_property
    def _expert_counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for expert in filter(None, map(ONE_EXPERT.match, self.stored)):
            counts[expert["module"]] = max(counts.get(expert["module"], 0), int(expert["number"]) + 1)
        return counts

    @property
    def _saves_shared_matrix(self) -> bool:
        """The matrix under an embedding's LoRA is the tied head's too.

        A copy that was trained whole is not.
        """
        saved = self.adapter.tensors.get(f"{self._embedding}.weight")
        return saved is not None and ".base_layer." in saved.name

    def _own(self, name: str) -> Lazy | None:
        self.unused.pop(name + IN_ADAPTER, None)
        return self.adapter.get(name)

    def _magnitudes(self, module: str) -> Lazy | None:
        if not self.adapter.settings.get("use_dora"):
            return None
        found = self._own(f"{module}.{MAGNITUDES}") or self._own(f"{module}.{MAGNITUDES}.weight")
        if not found:
            raise SourceError(f"The adapter uses DoRA, and lacks the magnitudes of {module}.", COMPLETE_COPY)
        return found

    def _is_transposed(self, tensor: Lazy, first: Lazy) -> bool:
        """GPT-2 stores a matrix with its inputs first."""
        if tensor.shape[0] == tensor.shape[-1]:
            return bool(self.adapter.settings.get("fan_in_fan_out"))
        return tensor.shape[0] == first.shape[-1]

    def _head_differs(self) -> bool:
        ends, held = (self._embedding, HEAD), self.adapter.tensors
        if any(name.startswith(f"{end}.lora_") for end in ends for name in held):
            return not self.adapter.settings.get("ensure_weight_tying")
        for part in ("weight", TOKEN_ROWS):
            embedding, head = (self.adapter.get(f"{end}.{part}") for end in ends)
            if embedding and head:
                if not are_equal(embedding, head):
                    return True
            elif head or (embedding and part == "weight"):
                return True
        return False
