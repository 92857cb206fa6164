"""Generates a training job and its faults from a seed, and records its runs."""

import random
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankdiff_record import Recorder

from .faults import add_noise, corrupt_input_gradient, corrupt_output, make_row_transform, make_scaling
from .models import CHANNEL_COUNT, CLASS_COUNT, Architecture, ModelConfig, build_model, compute_loss

SAMPLE_COUNT = 8
IMAGE_SIZE = 10
LOSS_SCALE = 1024.0


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    AUTOCAST = "bf16 autocast"
    BF16_AGAINST_FP32 = "bf16 against fp32"


class Variant(StrEnum):
    """How the target differs from the golden run, in addition to its kernels."""

    NONE = "none"
    ACCUMULATION = "accumulation"
    SHUFFLED_SAMPLES = "shuffled samples"
    CHECKPOINTING = "checkpointing"
    LOSS_SCALE = "loss scale"


class FaultKind(StrEnum):
    OUTPUT_FACTOR = "factor on an output"
    GRADIENT_FACTOR = "factor on a gradient"
    OUTPUT_TOKEN = "one token of an output"
    GRADIENT_TOKEN = "one token of a gradient"
    LEARNING_RATE = "one module's learning rate"


FAULT_SIZES = {
    FaultKind.OUTPUT_FACTOR: (0.003, 0.01, 0.03),
    FaultKind.GRADIENT_FACTOR: (0.003, 0.01, 0.03),
    FaultKind.OUTPUT_TOKEN: (0.05, 0.25, 1.0),
    FaultKind.GRADIENT_TOKEN: (0.05, 0.25, 1.0),
    FaultKind.LEARNING_RATE: (0.01, 0.1, 1.0),
}


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    precision: Precision
    variant: Variant
    token_count: int  # Of each sample.
    uses_adam: bool


@dataclass(frozen=True)
class Fault:
    """`size` is a relative error. A factor is 1 + `size`."""

    kind: FaultKind
    module_path: str
    size: float
    row_index: int

    @property
    def direction(self) -> str:
        return "forward" if self.kind in (FaultKind.OUTPUT_FACTOR, FaultKind.OUTPUT_TOKEN) else "backward"


def generate_job(seed: int) -> Job:
    """Consecutive seeds cycle through the precisions, so that each gets the same number of jobs."""
    generator = random.Random(seed)
    model = ModelConfig(
        architecture=generator.choice(list(Architecture)),
        width=generator.choice([32, 48, 64]),
        layer_count=generator.randint(2, 4),
        has_bias=generator.random() < 0.5,
        has_tied_head=generator.random() < 0.3,
        uses_fused_kernels=generator.random() < 0.5,
        seed=seed,
    )
    precision, variant = list(Precision)[seed % len(Precision)], generator.choice(list(Variant))
    return Job(model, precision, variant, token_count=generator.choice([32, 64]), uses_adam=generator.random() < 0.5)


def generate_fault(job: Job, kind: FaultKind, size: float | None = None) -> Fault:
    """Chooses a module that has a weight. The default `size` is a random one of FAULT_SIZES."""
    generator = random.Random(f"{job.model.seed} {kind} {size}")
    modules = list(build_model(job.model).named_modules())
    # The first module's input has no gradient, and a tied head's weight belongs to that module.
    paths = [path for path, module in modules if hasattr(module, "weight")][1:]
    if kind is FaultKind.LEARNING_RATE and job.model.has_tied_head:
        paths.remove("head")
    size = generator.choice(FAULT_SIZES[kind]) if size is None else size
    return Fault(kind, generator.choice(paths), size, row_index=generator.randrange(1 << 20))


def plant_fault(model: nn.Module, optimizer: torch.optim.Optimizer, fault: Fault) -> None:
    module = model.get_submodule(fault.module_path)
    corrupt = corrupt_output if fault.direction == "forward" else corrupt_input_gradient
    match fault.kind:
        case FaultKind.OUTPUT_FACTOR | FaultKind.GRADIENT_FACTOR:
            corrupt(module, make_scaling(1 + fault.size))
        case FaultKind.OUTPUT_TOKEN | FaultKind.GRADIENT_TOKEN:
            corrupt(module, make_row_transform(partial(add_noise, relative_error=fault.size), fault.row_index))
        case FaultKind.LEARNING_RATE:
            (group,) = (group for group in optimizer.param_groups if group["params"][0] is module.weight)
            group["lr"] *= 1 + fault.size


def generate_batch(job: Job, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the inputs and the labels."""
    generator = torch.Generator().manual_seed(job.model.seed)
    tokens = torch.randint(CLASS_COUNT, (SAMPLE_COUNT, job.token_count + 1), generator=generator)
    if job.model.architecture is not Architecture.CONVOLUTION:
        return tokens[:, :-1], tokens[:, 1:]
    return torch.randn(SAMPLE_COUNT, CHANNEL_COUNT, IMAGE_SIZE, IMAGE_SIZE, generator=generator).to(dtype), tokens[:, 0]


def record_target(job: Job, directory: Path, fault: Fault | None = None) -> Path:
    """Records one training step, and returns `directory`."""
    is_bf16 = job.precision in (Precision.BF16, Precision.BF16_AGAINST_FP32)
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    model = build_model(job.model).to(dtype)
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(groups, 1e-3) if job.uses_adam else torch.optim.SGD(groups, 0.1)
    if fault:
        plant_fault(model, optimizer, fault)
    if job.variant is Variant.CHECKPOINTING:
        for layer in model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    inputs, labels = generate_batch(job, dtype)
    indices = torch.randperm(SAMPLE_COUNT) if job.variant is Variant.SHUFFLED_SAMPLES else torch.arange(SAMPLE_COUNT)
    micro_batches = indices.chunk(2 if job.variant is Variant.ACCUMULATION else 1)
    loss_scale = LOSS_SCALE if job.variant is Variant.LOSS_SCALE else 1.0
    with Recorder(directory, model, overwrite=True).step():
        for batch in micro_batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=job.precision is Precision.AUTOCAST):
                logits = model(inputs[batch])
            (compute_loss(logits, labels[batch]) * loss_scale / len(micro_batches)).backward()
        if loss_scale != 1:
            for parameter in model.parameters():
                parameter.grad /= loss_scale
        optimizer.step()
    return directory


def record_golden(job: Job, directory: Path) -> Path:
    """Records `job` with the other kernels and without its variant, and returns `directory`."""
    model = replace(job.model, uses_fused_kernels=not job.model.uses_fused_kernels)
    precision = Precision.FP32 if job.precision is Precision.BF16_AGAINST_FP32 else job.precision
    return record_target(replace(job, model=model, precision=precision, variant=Variant.NONE), directory)
