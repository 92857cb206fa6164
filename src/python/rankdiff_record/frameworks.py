"""Reads where Megatron's and DeepSpeed's optimizers keep master weights and gradients. Neither is imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from . import compat
from .shards import Gradient, Shard, get_gradient
from .trace import Piece

FRAMEWORK_PACKAGES = ("megatron.", "deepspeed.")


class MasterMapping(NamedTuple):
    """`master` is None if other ranks update all of `model_tensor`."""

    model_tensor: Tensor
    master: Shard | None
    find_gradient: Callable[[], Gradient | None] = lambda: None


def list_calling_objects() -> Iterator[Any]:
    """Yields `self` of each framework method on the stack, so that the recorder need not be given the optimizer."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(FRAMEWORK_PACKAGES) and "self" in frame.f_code.co_varnames:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def list_optimizer_mappings(optimizer: Any) -> Iterator[MasterMapping]:
    attributes = getattr(optimizer, "__dict__", {})
    if "shard_fp32_from_float16_groups" in attributes:
        yield from list_megatron_shards(optimizer)
    elif "fp32_groups_flat" in attributes and "fp16_groups" in attributes:
        yield from list_deepspeed_flat_masters(optimizer)


def find_parameter_mapping(tensor: Tensor) -> MasterMapping | None:
    """Returns the mapping that a framework has attached to the parameter itself."""
    master = getattr(tensor, "main_param", None)
    if isinstance(master, Tensor) and not getattr(tensor, "main_param_sharded", False) and master.shape == tensor.shape:
        shard = Shard(master)
        return MasterMapping(tensor, shard, partial(find_megatron_gradient, shard, Shard(tensor)))
    if hasattr(tensor, "_z3_optimizer"):
        return find_zero3_mapping(tensor)
    return find_zero_mapping(tensor) if hasattr(tensor, "_hp_mapping") else None


# Megatron


def find_megatron_gradient(master: Shard, model: Shard) -> Gradient | None:
    """The master's gradient is unscaled, and exists from the beginning of the optimizer's step."""
    for shard in master, model:
        tensor = get_gradient(shard.tensor)
        if tensor is not None:
            return Gradient(tensor, shard)
    return None


def list_megatron_shards(optimizer: Any) -> Iterator[MasterMapping]:
    """The distributed optimizer gives each rank a range of a flat buffer. Outside it, gradients are not reduced."""
    model_groups = [*optimizer.model_float16_groups, *optimizer.model_fp32_groups]
    master_groups = [*optimizer.shard_fp32_from_float16_groups, *optimizer.shard_fp32_groups]
    # The precision-aware optimizer is given the 16-bit shards, and keeps the master weights in its state.
    fallback_groups = [*optimizer.shard_float16_groups, *optimizer.shard_fp32_groups]
    mappings = {id(tensor): MasterMapping(tensor, None) for buffer in optimizer.buffers for tensor in buffer.params}
    for group in zip(model_groups, master_groups, fallback_groups):
        for tensor, master, fallback in zip(*group):
            bounds = optimizer._get_model_param_range_map(tensor)["param"]
            piece = Piece(tuple(tensor.shape), bounds.start, bounds.end)
            shard = Shard(fallback if master is None else master, piece)
            find_gradient = partial(find_megatron_gradient, shard, Shard(tensor, piece, piece.begin))
            mappings[id(tensor)] = MasterMapping(tensor, shard, find_gradient)
    yield from mappings.values()


# DeepSpeed


def get_deepspeed_loss_scale(optimizer: Any) -> float | None:
    scale = getattr(optimizer, "loss_scale", getattr(optimizer, "cur_scale", 1))
    return None if scale == 1 else scale


def locate_zero3_partition(tensor: Tensor) -> Shard | None:
    """Between calls, ZeRO stage 3 leaves a parameter empty, and keeps this rank's partition beside it."""
    partition = getattr(tensor, "ds_tensor", None)
    if partition is None:
        return None
    begin = min(dist.get_rank(tensor.ds_process_group) * partition.ds_numel, tensor.ds_numel)
    piece = Piece(tuple(tensor.ds_shape), begin, min(begin + partition.ds_numel, tensor.ds_numel))
    is_resident = partition.numel() == partition.ds_numel
    return Shard(partition, piece, unsupported_reason="" if is_resident else "a partition that is offloaded to disk")


def find_zero3_mapping(tensor: Tensor) -> MasterMapping | None:
    optimizer, partition = tensor._z3_optimizer, locate_zero3_partition(tensor)
    position = optimizer.grad_position.get(optimizer.get_param_id(tensor))
    if partition is None or position is None:
        return None
    group_index, offset, _ = position
    master = Shard(optimizer.fp32_partitioned_groups_flat[group_index], partition.piece, offset)

    def find_gradient() -> Gradient | None:
        scale = get_deepspeed_loss_scale(optimizer)
        if optimizer.offload_optimizer:
            return None if master.tensor.grad is None else Gradient(master.tensor.grad, master, scale)
        gradients = zip(optimizer.fp16_groups[group_index], optimizer.averaged_gradients.get(group_index) or ())
        return next(
            (Gradient(each, Shard(each, master.piece), scale) for owner, each in gradients if owner is tensor), None
        )

    return MasterMapping(tensor, None) if master.is_empty() else MasterMapping(tensor, master, find_gradient)


def find_zero_mapping(tensor: Tensor) -> MasterMapping:
    """ZeRO stages 1 and 2, and the bf16 optimizer, describe the fragment of each parameter that this rank owns."""
    fragment = tensor._hp_mapping
    if fragment is None:
        return MasterMapping(tensor, None)
    address = fragment.lp_fragment_address
    piece = Piece(tuple(tensor.shape), address.start, address.start + address.numel)

    def find_gradient() -> Gradient | None:
        try:
            gradient = fragment.get_lp_grad_fragment(tensor._index_in_param_group)
        except ValueError:  # The gradients are not reduced yet, or have been consumed.
            return None
        shard = Shard(gradient, piece, piece.begin if gradient.numel() == tensor.numel() else 0)
        return Gradient(gradient, shard, get_deepspeed_loss_scale(getattr(tensor, "_zero_optimizer", None)))

    flat_partition = compat.get_view_base(fragment.hp_fragment)
    return MasterMapping(tensor, Shard(flat_partition, piece, fragment.hp_fragment_address.start), find_gradient)


def list_deepspeed_flat_masters(optimizer: Any) -> Iterator[MasterMapping]:
    """Without ZeRO, the fp16 optimizer concatenates the master weights of each group."""

    def find_gradient(tensor: Tensor, master: Shard) -> Gradient | None:
        shard = Shard(tensor) if master.tensor.grad is None else master
        gradient = shard.tensor.grad
        return None if gradient is None else Gradient(gradient, shard, get_deepspeed_loss_scale(optimizer))

    for tensors, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat):
        offset = 0
        for tensor in tensors:
            master = Shard(flat, Piece(tuple(tensor.shape), 0, tensor.numel()), offset)
            yield MasterMapping(tensor, master, partial(find_gradient, tensor, master))
            offset += tensor.numel()
