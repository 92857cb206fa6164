"""Measures parameters and buffers when a step begins, when a module is called, and when the step ends."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import compat
from .model import ModelIndex, ModuleEntry, read_settings
from .parameters import Parameter, get_current_tensor
from .shards import measure_shard, take_probe
from .trace import Call, CallKind, Value
from .values import ValueCache, are_tensors_equal, are_values_equal, measure_tensor, subtract_values

# Kernels such as batch normalization write small buffers without incrementing their versions.
MAX_REMEASURED_BUFFER_SIZE = 1 << 16


class InitialParameter(NamedTuple):
    value: Value
    version: int
    probe: Tensor | None  # Shows a write through `.data`, which leaves the version unchanged.


class WeightRecorder:
    def __init__(self, index: ModelIndex, parameters: list[Parameter]) -> None:
        self._entries = [entry for entry in index.entries.values() if entry.is_selected]
        self._parameters = [parameter for parameter in parameters if parameter.is_selected]
        self._cache = ValueCache()
        self._initial_parameters: dict[Parameter, InitialParameter] = {}
        self._initial_buffers: dict[tuple[ModuleEntry, str], Value] = {}

    def measure_initial_state(self) -> None:
        """Which modules the step will call is not yet known. The calls reuse these values."""
        for parameter in self._parameters:
            shard, tensor = parameter.stored, parameter.stored.tensor
            if shard.is_empty() or torch.nn.parameter.is_lazy(tensor):
                continue
            value = measure_shard(tensor, shard)
            self._initial_parameters[parameter] = InitialParameter(
                value, compat.get_version(tensor), take_probe(tensor, shard)
            )
            if shard.piece is None and not any(entry.follows_pre_hooks for entry, _ in parameter.owners):
                self._cache.store(tensor, value)
        for entry in self._entries:
            for name, value in self._measure_buffers(entry):
                self._initial_buffers[entry, name] = value

    def invalidate_cache(self) -> None:
        """Fused optimizers write weights without incrementing their versions."""
        self._cache.clear()

    def find_value(self, tensor: Tensor) -> Value | None:
        return self._cache.find(tensor)

    def measure_weights(self, entry: ModuleEntry, slots: dict[str, Value]) -> None:
        for name in entry.parameters:
            tensor = get_current_tensor(entry.module, name)
            if tensor is not None:
                slots["parameters." + name] = self._measure_cached(tensor, True)
        for name, value in self._measure_buffers(entry):
            slots["buffers." + name] = value

    def _measure_cached(self, tensor: Tensor, is_parameter: bool) -> Value:
        return self._cache.find(tensor) or self._cache.store(tensor, measure_tensor(tensor, is_parameter))

    def _measure_buffers(self, entry: ModuleEntry) -> Iterator[tuple[str, Value]]:
        for name, buffer in compat.get_own_buffers(entry.module).items():
            if buffer is not None and not torch.nn.parameter.is_lazy(buffer):
                is_small = buffer.numel() <= MAX_REMEASURED_BUFFER_SIZE or buffer.is_inference()
                yield name, measure_tensor(buffer) if is_small else self._measure_cached(buffer, False)

    def create_state_calls(self) -> Iterator[Call]:
        for entry in (entry for entry in self._entries if not entry.was_called):
            slots = {}
            for name, parameter in entry.parameters.items():
                if parameter in self._initial_parameters:
                    slots["parameters." + name] = self._initial_parameters[parameter].value
            for name in compat.get_own_buffers(entry.module):
                if (entry, name) in self._initial_buffers:
                    slots["buffers." + name] = self._initial_buffers[entry, name]
            if slots:
                yield Call(CallKind.STATE, entry.row, slots=slots | read_settings(entry.module))

    def list_changed_buffers(self) -> Iterator[tuple[ModuleEntry, str, Value]]:
        """Waits for the device."""
        for entry in self._entries:
            for name, value in self._measure_buffers(entry):
                initial = self._initial_buffers.get((entry, name))
                if initial is None or not are_values_equal(initial, value):
                    yield entry, name, value

    def measure_change(self, parameter: Parameter) -> Value | None:
        """Returns the update since the step began, from float32 sketches, if there is one. Waits for the device."""
        initial, shard = self._initial_parameters.get(parameter), parameter.stored
        if initial is None or initial.probe is None:
            return None
        if initial.version == compat.get_version(shard.tensor):
            probe = take_probe(shard.tensor, shard)
            if probe is None or are_tensors_equal(probe, initial.probe):
                return None
        value = measure_shard(shard.tensor, shard)
        return None if are_values_equal(initial.value, value) else subtract_values(value, initial.value)
