"""Maps the tensors that an optimizer updates to the model's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from .frameworks import MasterMapping, find_parameter_mapping, list_calling_objects, list_optimizer_mappings
from .parameters import Parameter
from .shards import Shard, are_probes_equal, get_gradient, take_probe

MAX_WRAPPER_DEPTH = 4


def list_nested_optimizers(optimizer: object, depth: int = 0) -> Iterator[Any]:
    """Yields `optimizer` and every object with a `step` method that it holds, directly or in a list."""
    yield optimizer
    for attribute in getattr(optimizer, "__dict__", {}).values() if depth < MAX_WRAPPER_DEPTH else ():
        for item in attribute if isinstance(attribute, list | tuple) else [attribute]:
            if callable(getattr(type(item), "step", None)):
                yield from list_nested_optimizers(item, depth + 1)


class MasterIndex:
    def __init__(self, parameters: list[Parameter], optimizer: object) -> None:
        self._parameters = parameters
        self._by_tensor_id = {id(parameter.trained.tensor): parameter for parameter in parameters}
        self._shards: dict[int, dict[Parameter, Shard]] = defaultdict(dict)  # By the id of the shard's tensor.
        self._inspected_objects: dict[int, object] = {}
        for parameter in parameters:
            self._shards[id(parameter.trained.tensor)][parameter] = parameter.trained
            if (mapping := find_parameter_mapping(parameter.trained.tensor)) is not None:
                self._add_mapping(mapping)
        self._inspect_optimizers(list_nested_optimizers(optimizer))

    def get_shards(self, tensor: Tensor) -> dict[Parameter, Shard]:
        return self._shards.get(id(tensor), {})

    def inspect_callers(self) -> None:
        self._inspect_optimizers(list_calling_objects())

    def _inspect_optimizers(self, optimizers: Iterable[object]) -> None:
        for optimizer in optimizers:
            if id(optimizer) not in self._inspected_objects:
                self._inspected_objects[id(optimizer)] = optimizer
                for mapping in list_optimizer_mappings(optimizer):
                    self._add_mapping(mapping)

    def _add_mapping(self, mapping: MasterMapping) -> None:
        parameter = self._by_tensor_id.get(id(mapping.model_tensor))
        if parameter is not None:
            parameter.has_master, parameter.find_framework_gradient = True, mapping.find_gradient
            if mapping.master is not None:
                self._shards[id(mapping.master.tensor)][parameter] = mapping.master

    def map_tensors(self, tensors: list[Tensor]) -> bool:
        """Returns False if one of an optimizer's `tensors` has a gradient, and belongs to no parameter."""
        if all(map(self.get_shards, tensors)):
            return True
        self.inspect_callers()
        unknown_tensors = [each for each in tensors if not self.get_shards(each) and get_gradient(each) is not None]
        tensor_ids = set(map(id, tensors))
        candidates: dict[object, dict[Parameter, Tensor | None]] = defaultdict(dict)  # With their probes, by shape.
        for parameter in self._parameters if unknown_tensors else ():
            tensor = parameter.trained.tensor
            if tensor.requires_grad and id(tensor) not in tensor_ids and not parameter.has_master:
                candidates[tensor.shape][parameter] = take_probe(tensor, parameter.trained)
        return all([self._map_copy(tensor, candidates[tensor.shape]) for tensor in unknown_tensors])

    def _map_copy(self, tensor: Tensor, candidates: dict[Parameter, Tensor | None]) -> bool:
        """Takes the first candidate that has the values of `tensor`. Waits for the device.

        Among candidates with equal values, such as norms' initial weights, it prefers one with an equal gradient.
        """
        match: tuple[Parameter, Shard] | None = None
        for parameter, probe in candidates.items():
            shard = replace(parameter.trained, tensor=tensor)
            if are_probes_equal(take_probe(tensor, shard), probe):
                match = match or (parameter, shard)
                gradient = parameter.find_gradient()
                gradient_probe = gradient and take_probe(gradient.tensor, gradient.shard)
                if are_probes_equal(take_probe(get_gradient(tensor), shard), gradient_probe):
                    match = (parameter, shard)
                    break
        if match is not None:
            parameter, shard = match
            self._shards[id(tensor)][parameter] = shard
            parameter.has_master = True
            del candidates[parameter]
        return match is not None
