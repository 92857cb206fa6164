"""Follows each parameter's accumulated gradient from the backward pass to whatever consumes it."""

from __future__ import annotations

import re

from torch import Tensor

from .guard import guarded
from .loss_scale import LossScaleTracker
from .masters import MasterIndex
from .memory import MemoryIndex
from .parameters import Parameter
from .shards import get_gradient, measure_shard
from .trace import Trace, Value
from .updates import UpdateLog

GRADIENT_NORM_FRAME = re.compile(r", in \w*grad_norm\w*,")


class GradientTracker:
    def __init__(self, trace: Trace, parameters: list[Parameter], masters: MasterIndex, updates: UpdateLog) -> None:
        self.trace = trace
        self.loss_scale = LossScaleTracker(trace)
        # The parameters that have received a gradient which nothing has consumed yet.
        self.unconsumed: dict[Parameter, None] = {}
        self._parameter_count, self._masters, self._updates = len(parameters), masters, updates
        self._reduced_gradients: dict[Parameter, Value] | None = None
        self._gradient_memory: MemoryIndex[Parameter] | None = None

    def mark_gradient(self, parameter: Parameter) -> None:
        self.unconsumed[parameter] = None
        self._reduced_gradients = self._gradient_memory = None

    def _measure_gradient(self, parameter: Parameter) -> Value | None:
        gradient = parameter.find_gradient()
        if gradient is None:
            return None
        scale = gradient.scale or self.loss_scale.get_scale(gradient.shard.tensor)
        return measure_shard(gradient.tensor, gradient.shard, divisor=scale)

    def consume_gradient(self, parameter: Parameter, final_gradient: Value | None = None) -> None:
        """Without `final_gradient`, measures the gradient as it is now."""
        self.unconsumed.pop(parameter, None)
        final_gradient = final_gradient or self._measure_gradient(parameter)
        reduced_gradient = self._reduced_gradients.pop(parameter, None) if self._reduced_gradients else None
        for role, value in ("reduced_grad", reduced_gradient), ("final_grad", final_gradient):
            if value is not None:
                self._updates.get_update(parameter).slots[role, ""] = value

    def _find_owners(self, tensors: list[Tensor]) -> list[Parameter]:
        """Returns the parameters whose unconsumed gradients share memory with one of `tensors`."""
        if self._gradient_memory is None:
            gradients = ((get_gradient(parameter.trained.tensor), parameter) for parameter in self.unconsumed)
            self._gradient_memory = MemoryIndex(each for each in gradients if each[0] is not None)
        return [each for each in self._gradient_memory.find_overlapping(tensors) if each in self.unconsumed]

    def _needs_snapshot(self) -> bool:
        return bool(self.unconsumed) and self._reduced_gradients is None

    def _take_snapshot(self) -> None:
        self._masters.inspect_callers()
        values = {parameter: self._measure_gradient(parameter) for parameter in self.unconsumed}
        self._reduced_gradients = {parameter: value for parameter, value in values.items() if value is not None}

    @guarded
    def observe_norm(self, operands: list[Tensor]) -> None:
        """An operand may be a copy or a concatenation of gradients, so only what cannot be one is ignored."""
        for operand in operands if self._needs_snapshot() else ():
            is_numeric = operand.is_floating_point() or operand.is_complex()
            if (
                is_numeric
                and operand.dim() > 0
                and not operand.requires_grad
                and not self._updates.find_weights([operand])
            ):
                self._take_snapshot()
                return

    @guarded
    def observe_reduction(self, tensors: list[Tensor], stack: str, rank_count: int) -> None:
        size = sum(tensor.numel() for tensor in tensors)
        if self._needs_snapshot():
            # A fused kernel's norm passes through no PyTorch function, but its result is reduced.
            if size == 1 and GRADIENT_NORM_FRAME.search(stack):
                self._take_snapshot()
        # A vector of norms has at most one element for each parameter.
        elif rank_count > 1 and (size > self._parameter_count or self._find_owners(tensors)):
            self._reduced_gradients = None

    @guarded
    def observe_zeroing(self, operands: list[Tensor]) -> None:
        for parameter in self._find_owners(operands) if self.unconsumed else ():
            self.consume_gradient(parameter)

    @guarded
    def observe_removal(self, tensor: Tensor) -> None:
        """The job is about to set `tensor.grad` to None."""
        for parameter in self._masters.get_shards(tensor):
            if parameter in self.unconsumed and not parameter.has_master and not hasattr(tensor, "main_grad"):
                self.consume_gradient(parameter)
