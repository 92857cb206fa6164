"""Records one forward and backward pass of PyTorch models on example inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rankdiff_record import Recorder, compat
from rankdiff_record.directory import ignore_process_group
from rankdiff_record.leaves import flatten_result


@contextlib.contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Clears the gradients of `model`. Restores them, its buffers and the random generators on exit."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    model.zero_grad()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, copy in buffers:
            buffer.data.copy_(copy)
            setattr(module, name, buffer)


def get_placement(model: nn.Module) -> dict[str, Any]:
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    return {} if weight is None else {"device": weight.device, "dtype": weight.dtype}


def copy_inputs(inputs: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
    """A model may write to its inputs. `dtype` applies to floating-point tensors."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        return copy.requires_grad_(tensor.requires_grad).clone()

    return compat.map_tensors(copy_tensor, inputs)


def run_backward(result: object) -> None:
    """The gradient is random, since that of a sum or a norm vanishes behind a softmax or a normalization."""
    leaves = (leaf for _, leaf in flatten_result(result, enters_objects=False))
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Rounded to bfloat16, the values are equal in models of different dtypes.
    seeds = [torch.randn(each.shape, generator=generator, device="cpu").bfloat16().to(each) for each in outputs]
    if outputs:
        torch.autograd.backward(outputs, seeds)


def record_models(models: Mapping[Path, nn.Module], inputs: Any, backward: bool) -> None:
    """`models` maps each run's directory to its model. Inputs follow a model's device and dtype where those differ."""
    for model in models.values():
        if not isinstance(model, nn.Module):
            raise TypeError(f"model and reference_model must be modules, not {type(model).__name__}")
    backward = backward and all(any(each.requires_grad for each in model.parameters()) for model in models.values())
    placements = [get_placement(model) for model in models.values()]
    arguments = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
    if type(arguments[0]) is not tuple:
        arguments = ((inputs,), {})
    for (directory, model), placement in zip(models.items(), placements):
        differences = {key: value for key, value in placement.items() if any(p.get(key) != value for p in placements)}
        with ignore_process_group():
            recorder = Recorder(directory, model, overwrite=True)
        with preserve_state(model), torch.set_grad_enabled(backward):
            args, kwargs = copy_inputs(arguments, **differences)
            with recorder.step():
                result = model(*args, **kwargs)
                if backward:
                    run_backward(result)
