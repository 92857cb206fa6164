"""Converts any kind of tensor to the dense, real, detached tensor that this rank holds."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import compat
from .trace import Piece, ValueFlag

PLAIN_TYPES = (Tensor, nn.Parameter)


class NotMeasurableError(Exception):
    """The message is the reason that the trace gives."""


class LocalTensor(NamedTuple):
    """With a `piece`, `tensor` is a vector of only those elements."""

    tensor: Tensor
    flags: int = 0
    mesh: tuple[int, ...] = ()
    piece: Piece | None = None


def get_placement_flags(tensor: Tensor) -> int:
    placement = tensor.placements[-1]
    if placement.is_replicate():
        return ValueFlag.DTENSOR
    if not placement.is_partial():
        return ValueFlag.DTENSOR | ValueFlag.SHARDED
    # A subclass, such as that of the vocabulary-parallel embedding, transforms the local tensor before it reduces it.
    if type(placement).__name__ != "Partial" or placement.reduce_op not in ("sum", "avg"):
        raise NotMeasurableError(f"a DTensor with the placement {type(placement).__name__}({placement.reduce_op})")
    return ValueFlag.DTENSOR | (ValueFlag.PARTIAL_SUM if placement.reduce_op == "sum" else ValueFlag.PARTIAL_MEAN)


def unwrap_subclass(tensor: Tensor) -> Tensor:
    tensor = compat.wait_for_async_tensor(tensor)
    if not compat.has_python_dispatch(tensor):
        return tensor
    with torch.no_grad():
        if tensor.is_nested:
            plain = tensor.values()
        elif hasattr(tensor, "to_original_precision"):  # torchao's float8 tensors
            plain = tensor.to_original_precision()
        else:
            plain = tensor.dequantize() if type(tensor).dequantize is not Tensor.dequantize else tensor
    if compat.has_python_dispatch(plain):
        raise NotMeasurableError(f"a tensor of the subclass {type(tensor).__name__}")
    return plain


def make_dense(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise NotMeasurableError("a tensor on the meta device")
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    if tensor.is_quantized:
        return tensor.dequantize()
    # FSDP resizes the storage of a gathered weight to 0, and reading it would crash the process.
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0:
        raise NotMeasurableError("a tensor whose storage was freed")
    return tensor


def to_local_tensor(tensor: Tensor) -> LocalTensor:
    flags: int = ValueFlag.REQUIRES_GRAD if tensor.requires_grad else 0
    mesh: tuple[int, ...] = ()
    if compat.is_transformed(tensor):
        tensor = compat.unwrap_transformed(tensor)
    if type(tensor) not in PLAIN_TYPES:
        local = compat.get_local_tensor(tensor)
        if local is not tensor:
            flags |= get_placement_flags(tensor)
            mesh = compat.get_mesh_ranks(tensor.device_mesh)
        tensor = unwrap_subclass(local)
    return LocalTensor(make_dense(tensor.detach()), flags, mesh)


def view_as_real(tensor: Tensor) -> Tensor:
    """Doubles the last dimension of a complex tensor."""
    return torch.view_as_real(torch.atleast_1d(tensor.resolve_conj())).flatten(-2)
