"""Collects the slots of update calls, and measures the difference of a weight before and after its update."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import MemoryIndex
from .model import ModelIndex, ModuleEntry
from .parameters import Parameter
from .shards import Shard, measure_shard
from .sketch import Difference, RowSummary
from .trace import Call, CallKind, Trace, Value
from .values import create_unmeasured, subtract_values
from .weights import WeightRecorder

GRADIENT_ROLES = ("reduced_grad", "final_grad")
UPDATE_KEY = ("update", "")

# The key (role, suffix) stands for the slot `<role>.<parameter><suffix>`.
UpdateSlots = dict[tuple[str, str], Value]


class Baseline(NamedTuple):
    """A weight before its update. `copy` is set on a device without float64."""

    shard: Shard
    value: Value
    copy: Tensor | None


def take_baseline(shard: Shard) -> Baseline:
    value = measure_shard(shard.tensor, shard, is_precise=True)
    needs_copy = isinstance(value.measurement, RowSummary) and value.measurement.buffer.dtype != torch.float64
    return Baseline(shard, value, shard.tensor.detach().clone() if needs_copy else None)


def measure_update(baseline: Baseline) -> Value:
    shard = baseline.shard
    after = measure_shard(shard.tensor, shard, is_precise=True)
    if baseline.copy is not None and isinstance(after.measurement, RowSummary):
        change = measure_shard(shard.tensor.detach() - baseline.copy, shard).measurement
        if isinstance(change, RowSummary):
            return replace(after, measurement=Difference(change, None, after.measurement))
    return subtract_values(after, baseline.value)


@dataclass(slots=True, eq=False)
class ParameterUpdate:
    """One parameter in one segment."""

    slots: UpdateSlots = field(default_factory=dict)
    baseline: Baseline | None = None
    step_count: int = 0  # Of optimizers.
    is_skipped: Tensor | None = None  # A fused optimizer decides on the device whether the gradients have overflowed.


class UpdateLog:
    def __init__(self, trace: Trace, index: ModelIndex, parameters: list[Parameter], weights: WeightRecorder) -> None:
        self.has_stepped = False  # In this segment.
        self.has_unmapped_tensor = False
        self._trace, self._index, self._weights = trace, index, weights
        self._parameters = [each for each in parameters if each.is_selected and not each.stored.is_empty()]
        self._weight_memory = MemoryIndex((parameter.stored.tensor, parameter) for parameter in self._parameters)
        self._updates: dict[tuple[int, Parameter], ParameterUpdate] = defaultdict(ParameterUpdate)  # By segment.

    def get_update(self, parameter: Parameter) -> ParameterUpdate:
        return self._updates[self._trace.segment, parameter]

    def find_weights(self, tensors: list[Tensor]) -> list[Parameter]:
        """Returns the parameters that share memory with one of `tensors`."""
        return self._weight_memory.find_overlapping(tensors)

    def begin_forward(self) -> None:
        if self.has_stepped:
            self._close_segment()
            self._trace.segment += 1

    def _close_segment(self) -> None:
        """Completes the updates that the job's own code has made."""
        self.has_stepped = False
        for update in self._updates.values():
            if update.baseline is not None and update.step_count == 0:
                update.slots[UPDATE_KEY] = measure_update(update.baseline)
            update.baseline = None

    def finish_updates(self) -> None:
        """Adds the changes that no hook has seen. Waits for the device."""
        self._close_segment()
        updated = {parameter for (_, parameter), update in self._updates.items() if UPDATE_KEY in update.slots}
        for parameter in self._parameters:
            if parameter not in updated and not parameter.has_master:
                value = self._weights.measure_change(parameter)
                if value is None and self.has_unmapped_tensor and parameter.trained.tensor.requires_grad:
                    value = create_unmeasured("an optimizer updated a tensor that matches no parameter of the model")
                if value is not None:
                    self.get_update(parameter).slots[UPDATE_KEY] = value

    def create_calls(self, includes_buffers: bool) -> list[Call]:
        """Returns the update calls, by segment and in the order of the modules. Waits for the device."""
        slots: dict[tuple[int, ModuleEntry], dict[str, Value]] = defaultdict(dict)
        for (segment, parameter), update in self._updates.items():
            is_skipped = update.is_skipped is not None and bool(update.is_skipped)
            for entry, name in parameter.owners:
                for (role, suffix), value in update.slots.items() if entry.is_selected else ():
                    if not is_skipped or role in GRADIENT_ROLES:
                        slots[segment, entry][f"{role}.{name}{suffix}"] = value
        for entry, name, value in self._weights.list_changed_buffers() if includes_buffers else ():
            slots[self._trace.segment, entry]["updated_buffers." + name] = value
        return [
            Call(CallKind.UPDATE, entry.row, segment=segment, slots=slots[segment, entry])
            for segment in range(self._trace.segment + 1)
            for entry in self._index.entries.values()
            if (segment, entry) in slots
        ]
