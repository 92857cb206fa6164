"""Makes a noise run: moves every leaf module's outputs, and their gradients, by about one rounding error."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import compat
from .local_tensors import PLAIN_TYPES
from .model import ModelIndex

TF32_EPSILON = 2.0**-10
NOISE_FREQUENCY = 12345.678  # Neighbouring bf16 values get unrelated noise.


def get_amplitude(tensor: Tensor) -> float:
    """A 16-bit result is rounded once. A wider one is accumulated in its own dtype, and so rounded many times."""
    if tensor.dtype is torch.float32 and compat.get_fp32_precision(tensor.device.type, "matmul") == "tf32":
        return TF32_EPSILON / 2
    return float(torch.finfo(tensor.dtype).eps) * (0.5 if tensor.element_size() == 2 else 2)


def perturb_values(tensor: Tensor, phase: float) -> Tensor:
    """The noise is a function of the values, so replicas and recomputations stay equal, and no generator advances."""
    if tensor.layout is not torch.strided:
        return tensor
    result = tensor.clone()
    local = compat.get_local_tensor(result)
    if type(local) in PLAIN_TYPES and not local.is_nested:
        wide = local.to(torch.promote_types(local.dtype, torch.float32))
        noise = torch.sin(torch.frexp(wide).mantissa * NOISE_FREQUENCY + phase) * get_amplitude(local)
        local.copy_(torch.where(wide.isfinite(), wide + wide * noise, wide))
    return result


class Perturbation(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Tensor, phase: float) -> Tensor:
        context.phase = phase
        return perturb_values(tensor, phase)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return Perturbation.apply(gradients[0], context.phase), None


def perturb_result(result: Any, phase: float) -> Any:
    if type(result) in (tuple, list):
        return type(result)(perturb_result(item, phase) for item in result)
    is_computed = isinstance(result, Tensor) and not isinstance(result, nn.Parameter)
    if is_computed and result.is_floating_point() and result.element_size() > 1:
        return Perturbation.apply(result, phase)
    return result


@contextmanager
def perturb_outputs(index: ModelIndex) -> Iterator[None]:
    phases = {
        key: zlib.crc32(entry.row.path.encode()) % 1000
        for key, entry in index.entries.items()
        if next(entry.module.children(), None) is None
    }

    def perturb_output(module: nn.Module, _inputs: object, result: Any) -> Any:
        is_skipped = compat.is_compiling() or id(module) not in phases
        return None if is_skipped else perturb_result(result, phases[id(module)])

    with nn.modules.module.register_module_forward_hook(perturb_output):
        yield
