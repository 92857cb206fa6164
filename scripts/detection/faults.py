"""Plants faults inside a module's `forward`, where a wrong kernel would have them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Transform = Callable[[Tensor], Tensor]


class TransformFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, transform_value: Transform, transform_gradient: Transform) -> Tensor:
        context.transform_gradient = transform_gradient
        return transform_value(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transform_gradient(gradient), None, None


def corrupt_output(module: nn.Module, transform: Transform) -> None:
    """Applies `transform` to the module's output. The backward pass treats it as the identity."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: TransformFunction.apply(forward(*args, **kwargs), transform, torch.clone)


def corrupt_input_gradient(module: nn.Module, transform: Transform) -> None:
    """Applies `transform` to the gradient of the module's only argument."""
    forward = module.forward
    module.forward = lambda x: forward(TransformFunction.apply(x, torch.clone, transform))


def generate_unrounded_values(x: Tensor) -> Tensor:
    """Returns random float64 values that round to `x`.

    Without them, a factor of less than half a unit in the last place would be lost in the second rounding.
    """
    values = x.double()
    offsets = torch.rand(x.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 0.5
    return values + torch.ldexp(offsets * torch.finfo(x.dtype).eps * values.sign(), values.frexp().exponent - 1)


def scale_tensor(x: Tensor, factor: float) -> Tensor:
    return (generate_unrounded_values(x) * factor).to(x.dtype)


def add_noise(x: Tensor, relative_error: float) -> Tensor:
    """Moves each row of `x` in a random direction, by `relative_error` times the row's norm."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    noise *= relative_error * x.float().norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
    return (generate_unrounded_values(x) + noise).to(x.dtype)


def transform_row(x: Tensor, transform: Transform, row_index: int) -> Tensor:
    """A row is a vector along the last dimension: in a language model, a token. `row_index` wraps around."""
    rows = x.flatten(0, -2).clone()
    if len(rows):
        rows[row_index % len(rows)] = transform(rows[row_index % len(rows)])
    return rows.view(x.shape)


def make_scaling(factor: float) -> Transform:
    return partial(scale_tensor, factor=factor)


def make_row_transform(transform: Transform, row_index: int) -> Transform:
    return partial(transform_row, transform=transform, row_index=row_index)
