"""Locates this rank's part of each parameter and of its gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from . import compat
from .frameworks import locate_zero3_partition
from .model import ModelIndex, ModuleEntry
from .shards import Gradient, Shard, get_gradient


@dataclass(slots=True, eq=False)
class Parameter:
    """One parameter of the model. A tied parameter has several owners."""

    owners: list[tuple[ModuleEntry, str]]
    stored: Shard  # Its elements between calls.
    trained: Shard  # The tensor that receives its reduced gradient.
    # Set by a framework that keeps the gradient elsewhere. It returns None if this rank has no part of it.
    find_framework_gradient: Callable[[], Gradient | None] | None = None
    has_master: bool = False  # An optimizer updates a copy, on this rank or on another one.
    is_selected: bool = field(init=False, default=False)

    def find_gradient(self) -> Gradient | None:
        if self.find_framework_gradient is not None:
            return self.find_framework_gradient()
        tensor = get_gradient(self.trained.tensor)
        return None if tensor is None or self.trained.is_empty() else Gradient(tensor, self.trained)


def get_current_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Returns the parameter as the module's code sees it now. FSDP 1 assigns a plain attribute for each call."""
    tensor = compat.get_own_parameters(module).get(name)
    return vars(module).get(name) if tensor is None else tensor


def create_fsdp_parameter(managed: compat.FsdpParameter) -> Parameter:
    reason = "" if managed.piece else "a parameter that FSDP shards along another dimension than the first"
    stored = Shard(managed.storage, managed.piece, managed.storage_offset, managed.is_tensor_parallel, reason)
    trained = Shard(managed.trained, managed.piece, managed.trained_offset, managed.is_tensor_parallel, reason)
    return Parameter([], trained if managed.storage is managed.trained else stored, trained)


def index_parameters(index: ModelIndex) -> list[Parameter]:
    """Fills in the entries' parameters, and returns each parameter once, in the order of the modules."""

    def add_owner(parameter: Parameter, entry: ModuleEntry, name: str) -> None:
        parameter.owners.append((entry, name))
        parameter.is_selected |= entry.is_selected
        entry.parameters[name] = parameter

    for module, entry in [*index.wrappers, *((entry.module, entry) for entry in index.entries.values())]:
        for managed in (*compat.list_fsdp1_parameters(module), *compat.list_fsdp2_parameters(module)):
            owners = [(index.entries[id(owner)], name) for owner, name in managed.owners if id(owner) in index.entries]
            parameter = create_fsdp_parameter(managed)
            for owner, name in owners:
                if name not in owner.parameters:
                    add_owner(parameter, owner, name)
            entry.gathered_parameters.extend(owner.parameters[name] for owner, name in owners[:1])
    by_tensor_id: dict[int, Parameter] = {}
    for entry in index.entries.values():
        for name, tensor in compat.get_own_parameters(entry.module).items():
            if tensor is not None and name not in entry.parameters and not compat.is_flat_parameter(tensor):
                if id(tensor) not in by_tensor_id:
                    shard = Shard(tensor)
                    by_tensor_id[id(tensor)] = Parameter([], locate_zero3_partition(tensor) or shard, shard)
                add_owner(by_tensor_id[id(tensor)], entry, name)
    return list(dict.fromkeys(each for entry in index.entries.values() for each in entry.parameters.values()))
