"""Selects the kernel that summarizes a tensor's rows, and checks each kernel against the reference on first use."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from . import compat, cpu_kernel
from .reference_kernel import BLOCK_WIDTH, SUMMARY_WIDTH, split_summary, write_reference_summary

MIN_TRITON_VERSION = (3, 4)
CHECK_TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}


class Kernel(Protocol):
    def launch(
        self, address: int, row_count: int, column_count: int, row_stride: int, summary_address: int, stream: int
    ) -> None:
        """`row_stride` counts elements. Only a GPU has a `stream`."""


class Variant(NamedTuple):
    """What a kernel is specialized for. Each row must begin at a multiple of `vector_length` elements."""

    device: torch.device
    dtype: torch.dtype
    summary_dtype: torch.dtype
    vector_length: int = 1
    tile_width: int = 0
    has_long_rows: bool = False


class Plan(NamedTuple):
    kernel: Kernel
    alignment_bytes: int


_failed_device_types: set[str] = set()


@functools.cache
def has_triton() -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2])) >= MIN_TRITON_VERSION


def create_kernel(variant: Variant) -> Kernel:
    if variant.device.type == "cpu":
        return cpu_kernel.CpuKernel(variant.dtype, variant.summary_dtype)
    from .triton_kernel import TritonKernel

    return TritonKernel(variant.device, variant.dtype, variant.summary_dtype, variant.vector_length, variant.tile_width)


def create_check_rows(variant: Variant) -> Tensor:
    """Returns rows that end in a partial tile. If the dtype has them, one row is masked and one has a NaN."""
    column_count = (2 * BLOCK_WIDTH if variant.has_long_rows else 0) + 1504 + 3 * variant.vector_length
    generator = torch.Generator("cpu").manual_seed(0)
    rows = 10 * torch.randn(4, column_count, generator=generator, dtype=torch.float64, device="cpu")
    if not variant.dtype.is_floating_point:
        return (rows > 0 if variant.dtype == torch.bool else rows.abs()).to(variant.dtype)
    rows[1] = rows[1].abs() + 1
    rows[2, ::3], rows[3, 5] = -torch.inf, torch.nan
    return rows.to(variant.dtype)


def check_kernel(kernel: Kernel, variant: Variant) -> None:
    """Raises ArithmeticError if `kernel` disagrees with the reference. Waits for the device."""
    host_rows = create_check_rows(variant)
    rows = host_rows.to(variant.device)
    row_count, column_count = rows.shape
    expected = torch.empty(SUMMARY_WIDTH * row_count, dtype=torch.float64, device="cpu")
    write_reference_summary(host_rows, expected)
    summary = torch.empty(expected.shape, dtype=variant.summary_dtype, device=variant.device)
    stream = compat.get_raw_stream(variant.device.index) if rows.is_cuda else 0
    for _ in range(2):  # The first launch compiles a GPU kernel, and the later ones take another path.
        summary.fill_(torch.nan)
        kernel.launch(rows.data_ptr(), row_count, column_count, column_count, summary.data_ptr(), stream)
    tolerance = CHECK_TOLERANCES[variant.summary_dtype]
    max_error = tolerance * float(split_summary(expected)[1][0].sqrt())
    names = ("sketches", "squared norms", "sums", "maxima", "minima", "masked counts")
    for name, actual, reference in zip(names, split_summary(summary.cpu()), split_summary(expected)):
        if not torch.allclose(actual.double(), reference.double(), tolerance, max_error, equal_nan=True):
            raise ArithmeticError(f"its {name} of {variant.dtype} differ from those of the reference")


@functools.cache
def load_variant(variant: Variant) -> Plan:
    kernel = create_kernel(variant)
    check_kernel(kernel, variant)
    return Plan(kernel, variant.vector_length * variant.dtype.itemsize)


def create_plan(device: torch.device, dtype: torch.dtype, summary_dtype: torch.dtype, column_count: int) -> Plan | None:
    if device.type == "cpu" and dtype in cpu_kernel.ELEMENT_TYPES and cpu_kernel.find_library() is not None:
        return load_variant(Variant(device, dtype, summary_dtype))
    if device.type != "cuda" or not has_triton():
        return None
    from . import triton_kernel

    if not triton_kernel.is_supported(device, dtype):
        return None
    tiling = triton_kernel.choose_tiling(dtype, summary_dtype, column_count)
    with torch.cuda.device(device):
        return load_variant(Variant(device, dtype, summary_dtype, *tiling, column_count > triton_kernel.SEGMENT_WIDTH))


@functools.lru_cache(maxsize=4096)
def find_plan(device: torch.device, dtype: torch.dtype, summary_dtype: torch.dtype, column_count: int) -> Plan | None:
    """Returns None if the reference must run. The first call for a variant compiles it, and waits for the device."""
    if device.type in _failed_device_types:
        return None
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"rows of {column_count} {dtype} elements were not measured before the CUDA graph's capture")
    try:
        return create_plan(device, dtype, summary_dtype, column_count)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        # Variants that have passed their check stay in use, so equal rows keep equal sketches.
        _failed_device_types.add(device.type)
        reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        message = f"rankdiff_record: slower PyTorch operators replace the {device.type} kernel after {reason}"
        warnings.warn(message, stacklevel=1)
        return None


def launch_kernel(plan: Plan, tensor: Tensor, column_count: int, summary_address: int, stream: int) -> None:
    """Copies `tensor` only if its rows are not dense, aligned and evenly spaced."""
    row_stride = column_count
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, column_count)
        if tensor.stride(1) == 1 and tensor.stride(0) * tensor.element_size() % plan.alignment_bytes == 0:
            row_stride = tensor.stride(0)
        else:
            tensor = tensor.contiguous()
    address = tensor.data_ptr()
    # A tensor of zeros from forward-mode autograd has no memory.
    if address % plan.alignment_bytes or not address:
        tensor, row_stride = tensor.new_empty(tensor.shape).copy_(tensor), column_count
        address = tensor.data_ptr()
    arguments = (address, tensor.numel() // column_count, column_count, row_stride, summary_address, stream)
    if not tensor.is_cuda or tensor.get_device() == compat.get_current_cuda_device():
        plan.kernel.launch(*arguments)
    else:
        with torch.cuda.device(tensor.device):
            plan.kernel.launch(*arguments)


def write_row_summary(tensor: Tensor, column_count: int, summary: Tensor) -> None:
    """Writes the summary of `tensor`, which `reference_kernel` specifies. This is the entry point for compiled code.

    It neither waits for the device nor keeps a tensor, so a CUDA graph can capture it. The exception is the first call
    with a device, pair of dtypes and `column_count`: make that call, or one of `find_plan`, before the capture.

    Args:
        tensor: A dense, real tensor with at least one element, and any strides.
        column_count: The length of a row of the flattened `tensor`.
        summary: A contiguous float32 or float64 vector on the same device, with SUMMARY_WIDTH elements for each row.
    """
    device, size = tensor.device, tensor.numel()
    if size == 0 or column_count < 1 or size % column_count:
        raise ValueError(f"a tensor of {size} elements has no whole rows of column_count={column_count}")
    shape = (SUMMARY_WIDTH * size // column_count,)
    is_writable = summary.dtype in CHECK_TOLERANCES and summary.device == device and summary.is_contiguous()
    if summary.shape != shape or not is_writable:
        raise ValueError(f"summary must be a contiguous float32 or float64 tensor of shape {shape} on {device}")
    plan = find_plan(device, tensor.dtype, summary.dtype, column_count)
    if plan is None:
        write_reference_summary(tensor.detach().reshape(-1, column_count), summary)
    else:
        stream = compat.get_raw_stream(device.index) if tensor.is_cuda else 0
        launch_kernel(plan, tensor.detach(), column_count, summary.data_ptr(), stream)
