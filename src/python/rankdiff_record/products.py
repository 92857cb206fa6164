"""Finds the module that a matrix product or a convolution belongs to, by its weight operand.

A compiler fuses the code between these operators, but their operands and results are stored in memory.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import compat
from .local_tensors import PLAIN_TYPES
from .model import ModuleEntry
from .parameters import get_current_tensor

SAMPLE_SIZE = 16
CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Product(NamedTuple):
    """result = operator(operand, weight) + addend. In a backward pass, `operand` and `result` are gradients."""

    operand: Tensor
    weight: Tensor  # With the dimensions in the order of the module's parameter.
    addend: Tensor | None
    result: Tensor | None


def parse_mm(args: tuple[Any, ...], result: Tensor, is_backward: bool) -> Product:
    """Takes the arguments of aten.mm or aten.addmm."""
    *addends, operand, weight = args
    return Product(operand, weight if is_backward else weight.t(), next(iter(addends), None), result)


def parse_convolution(args: tuple[Any, ...], result: Tensor, is_backward: bool) -> Product | None:
    return None if is_backward else Product(args[0], args[1], args[2], result)


def parse_convolution_backward(args: tuple[Any, ...], results: tuple[Tensor, ...], is_backward: bool) -> Product | None:
    has_input_gradient = args[-1][0]
    return Product(args[0], args[2], None, results[0] if has_input_gradient else None) if is_backward else None


Parser = Callable[[tuple[Any, ...], Any, bool], Product | None]
PARSERS_BY_OPERATOR: dict[str, Parser] = {
    **dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out"), parse_mm),
    "convolution": parse_convolution,
    "convolution_backward": parse_convolution_backward,
}


def get_weight_shape(module: nn.Module) -> tuple[int, ...] | None:
    """Returns None unless a call of `module` is exactly one product of its argument and its weight."""
    # MultiheadAttention uses the weight of a module of this class, and never calls the module.
    if "forward" in vars(module) or isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return (module.out_features, module.in_features)
    if any(forward is each.forward for each in CONVOLUTION_TYPES) and module.padding_mode == "zeros":
        channels = (module.in_channels, module.out_channels)
        first, second = channels if module.transposed else reversed(channels)
        return None if module.padding == "same" else (first, second // module.groups, *module.kernel_size)
    return None


def compute_module_output(product: Product, module: nn.Module) -> Tensor | None:
    """The compiler may move the bias into a later kernel, or move a later addition into the product."""
    bias, addend, result = get_current_tensor(module, "bias"), product.addend, product.result
    if addend is not None:
        return result if bias is not None and addend.shape == bias.shape else None
    if bias is None or result is None:
        return result
    if type(bias) not in PLAIN_TYPES:
        return None
    return result.detach() + bias.detach().to(result.dtype).view(-1, *[1] * (result.dim() - 2))


@lru_cache(maxsize=256)
def create_sample_indices(element_count: int, device: torch.device) -> Tensor:
    indices = random.Random(0).sample(range(element_count), min(SAMPLE_SIZE, element_count))
    return torch.tensor(indices, dtype=torch.int64, device=device)


def read_sample(tensor: Tensor, dtype: torch.dtype) -> tuple[float, ...]:
    """Returns elements at fixed indices, whatever the strides are, rounded to `dtype`. Waits for the device."""
    return tuple(tensor.detach().take(create_sample_indices(tensor.numel(), tensor.device)).to(dtype).tolist())


def index_by_weight_shape(entries: Iterable[ModuleEntry]) -> dict[tuple[int, ...], list[ModuleEntry]]:
    """A module's hooks may change its argument or its result, as those of tensor parallelism do."""
    entries_by_shape = defaultdict(list)
    for entry in entries:
        shape = get_weight_shape(entry.module)
        if shape is not None and not compat.has_own_forward_hooks(entry.module):
            entries_by_shape[shape].append(entry)
    return dict(entries_by_shape)


class WeightMatcher:
    """Is valid for one call of compiled code and its backward pass, between which the weights do not change."""

    def __init__(self, entries_by_shape: dict[tuple[int, ...], list[ModuleEntry]]) -> None:
        self._entries_by_shape = entries_by_shape
        self._samples: dict[tuple[ModuleEntry, torch.dtype], tuple[float, ...]] = {}

    def find_module(self, operand: Tensor) -> ModuleEntry | None:
        """Returns the only module whose weight `operand` is, or is a copy of, as under autocast."""
        if operand.layout != torch.strided or operand.is_meta or not operand.is_floating_point():
            return None
        weights = {
            entry: weight
            for entry in self._entries_by_shape.get(operand.shape, ())
            if (weight := get_current_tensor(entry.module, "weight")) is not None
            and type(weight) in PLAIN_TYPES
            and (weight.shape, weight.device, weight.layout) == (operand.shape, operand.device, operand.layout)
            and weight.untyped_storage().nbytes() > 0  # FSDP frees the storage of a gathered weight.
        }
        matches = [entry for entry, weight in weights.items() if weight.data_ptr() == operand.data_ptr()]
        if matches:
            matches = [entry for entry in matches if has_equal_strides(weights[entry], operand)]
        elif weights:
            sample = read_sample(operand, operand.dtype)
            # A sample of few distinct values, such as zeros, identifies nothing.
            if 2 * len(set(sample)) > len(sample):
                matches = [each for each in weights if self._get_sample(each, weights[each], operand.dtype) == sample]
        return matches[0] if len(matches) == 1 else None

    def _get_sample(self, entry: ModuleEntry, weight: Tensor, dtype: torch.dtype) -> tuple[float, ...]:
        if (entry, dtype) not in self._samples:
            self._samples[entry, dtype] = read_sample(weight, dtype)
        return self._samples[entry, dtype]


def has_equal_strides(left: Tensor, right: Tensor) -> bool:
    """The shapes are equal. The stride of a dimension of size 1 is arbitrary."""
    return all(size == 1 or a == b for size, a, b in zip(left.shape, left.stride(), right.stride()))
