"""Watching, and overruling, the routers of a mixture of experts. This imports torch.

Every router in transformers multiplies by one matrix and then calls `topk`, so no family is named here.
"""

import re
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..formats.proof import TIE, Input, Routes

ROUTER = re.compile(r".*\.(gate|router|router\.proj)\.weight")


class Routers(TorchFunctionMode):  # type: ignore[misc]
    """For one input, in its own thread. It saves the `Routes` of each router that it passes."""

    def __init__(self, model: Any, experts: tuple[int, int], given: Input, folder: Path, number: int) -> None:
        super().__init__()
        self._experts, self._used = experts
        self._tokens = len(given.ids)
        self._overrules = given.topic == "experts"
        self._folder, self._number = folder, number
        self._matrices = {
            id(weight)
            for name, weight in model.named_parameters()
            if ROUTER.fullmatch(name) and len(weight) == self._experts
        }
        # Experts that are not told which were chosen get one score each, so none can be chosen twice.
        self._can_repeat = not any(
            name.endswith(".experts") and [*signature(module.forward).parameters] == ["hidden_states"]
            for name, module in model.named_modules()
        )
        self._passed = 0
        self._begin_router()

    def __torch_function__(
        self,
        function: Any,
        _: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = options or {}
        if self._overrules and function is torch.nn.functional.linear and id(arguments[1]) in self._matrices:
            # An expert that the router shuns would otherwise count for nothing in the sum.
            self._is_silenced = True
            arguments = (arguments[0], torch.zeros(arguments[1].shape), *arguments[2:])
        result = function(*arguments, **options)
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, count = arguments[0], result.indices.shape[-1]
        if scores.shape[:-1] not in ((self._tokens,), (1, self._tokens)):
            return result
        if (scores.shape[-1], count) == (self._experts, self._used):
            return self._choose(scores, result)
        if scores.ndim == 2 and count < scores.shape[-1] < self._experts:
            ranked = scores.sort(descending=True).values
            self._groups_tied = ranked[:, count - 1] - ranked[:, count] <= TIE * scores.std(dim=1)
        return result

    def _choose(self, scores: Any, result: Any) -> Any:
        if self._overrules:
            in_turn = (torch.arange(self._tokens) + self._passed) % self._experts
            steps = torch.arange(self._used) * (not self._can_repeat)
            chosen = ((in_turn[:, None] + steps) % self._experts).reshape(result.indices.shape)
            result = torch.return_types.topk((scores.gather(-1, chosen), chosen))
        routes = Routes(
            result.indices.reshape(self._tokens, -1).numpy(),
            scores.reshape(self._tokens, -1).numpy(),
            self._groups_tied.numpy(),
            self._is_silenced,
        )
        routes.save(self._folder, self._number, self._passed)
        self._passed += 1
        self._begin_router()
        return result

    def _begin_router(self) -> None:
        self._groups_tied = torch.zeros(self._tokens, dtype=torch.bool)
        self._is_silenced = False
