"""Addresses one parameter's elements inside a tensor that may hold a part of it, or parts of several."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from . import compat
from .local_tensors import LocalTensor, NotMeasurableError, to_local_tensor
from .trace import Piece, Value, ValueFlag
from .values import are_tensors_equal, measure_local, measure_or_explain

PROBE_SIZE = 256


@dataclass(slots=True, eq=False)
class Shard:
    """All of a parameter as `tensor`, or its `piece` at `offset` in the flattened `tensor`."""

    tensor: Tensor
    piece: Piece | None = None
    offset: int = 0
    is_tensor_parallel: bool = False
    unsupported_reason: str = ""

    def is_empty(self) -> bool:
        return self.piece is not None and self.piece.begin == self.piece.end

    def select_elements(self, tensor: Tensor) -> LocalTensor:
        """`tensor` has the layout of `self.tensor`: it is that tensor, its gradient or an optimizer's state."""
        if self.unsupported_reason:
            raise NotMeasurableError(self.unsupported_reason)
        local = to_local_tensor(tensor)
        if self.piece is None:
            return local
        if local.tensor.numel() != compat.get_local_tensor(self.tensor).numel():
            raise NotMeasurableError("a gradient that is not yet reduced to this rank's shard")
        elements = local.tensor.reshape(-1)[self.offset : self.offset + self.piece.end - self.piece.begin]
        if self.is_tensor_parallel:
            return LocalTensor(elements, local.flags, local.mesh, self.piece)
        return LocalTensor(elements, local.flags & ValueFlag.REQUIRES_GRAD, (), self.piece)


class Gradient(NamedTuple):
    tensor: Tensor
    shard: Shard
    scale: float | None = None  # The loss scale that it carries, if a framework's own scaler applied one.


def get_gradient(tensor: Tensor) -> Tensor | None:
    """Megatron accumulates gradients in `main_grad`, and its precision-aware optimizer reads `decoupled_grad`."""
    for name in "main_grad", "decoupled_grad":
        gradient = getattr(tensor, name, None)
        if isinstance(gradient, Tensor):
            return gradient
    return tensor.grad if tensor.is_leaf else None


@measure_or_explain
def measure_shard(
    tensor: Tensor, shard: Shard, *, divisor: Tensor | float | None = None, is_precise: bool = False
) -> Value:
    local = shard.select_elements(tensor)
    if isinstance(divisor, Tensor):
        divisor = divisor.reshape(()) if divisor.is_cpu else divisor.reshape(()).to(local.tensor.device)
    if divisor is not None:
        local = local._replace(tensor=local.tensor / divisor)
    return measure_local(local, is_parameter=True, is_precise=is_precise)


def take_probe(tensor: Tensor, shard: Shard) -> Tensor | None:
    """Copies about PROBE_SIZE evenly spaced elements. Returns None if `tensor` cannot be read."""
    try:
        elements = shard.select_elements(tensor).tensor.reshape(-1)
        return elements[:: elements.numel() // PROBE_SIZE | 1].clone()
    except (NotMeasurableError, RuntimeError, TypeError, ValueError):
        return None


def are_probes_equal(probe: Tensor | None, reference: Tensor | None) -> bool:
    """Compares in the dtype of `reference`. Waits for the device."""
    if probe is None or reference is None:
        return False
    return are_tensors_equal(probe.to(reference.device, reference.dtype), reference)
