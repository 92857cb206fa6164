"""Defines the summary of a matrix's rows, and computes it in plain PyTorch. The other kernels must agree with this one.

The summary of `row_count` rows is a float32 or float64 vector of SUMMARY_WIDTH * row_count elements. It begins as a
trace stores it, with each row's sketch and then each row's squared norm. Each row's sum, maximum, minimum and masked
count follow, one statistic after the other. A count has the bits of an integer, since float32 is exact only to 2^24.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from . import compat
from .value_format import MASK_THRESHOLD, SKETCH_WIDTH, TURNS

STATISTIC_COUNT = 5
SUMMARY_WIDTH = SKETCH_WIDTH + STATISTIC_COUNT
COUNT_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
# Longer rows are reduced in blocks, which bounds the size of the basis and the error of a float32 sum.
BLOCK_WIDTH = 1 << 14
# Elements that are converted at a time: a CPU's cache holds them, and an accelerator has few kernels to launch.
HOST_CHUNK_SIZE = 1 << 18
DEVICE_CHUNK_SIZE = 1 << 24


def is_host(tensor: Tensor) -> bool:
    """True if reading a value of `tensor` waits for no device."""
    return bool(tensor.is_cpu)


def get_widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def split_summary(summary: Tensor) -> tuple[Tensor, ...]:
    """Returns views of the sketches, squared norms, sums, maxima, minima and masked counts."""
    row_count = summary.numel() // SUMMARY_WIDTH
    sketches, *statistics, counts = summary.split([SKETCH_WIDTH * row_count, *[row_count] * STATISTIC_COUNT])
    return sketches.view(row_count, SKETCH_WIDTH), *statistics, counts.view(COUNT_DTYPES[summary.dtype])


def compute_rotations(columns: Tensor) -> Tensor:
    """Returns [SKETCH_WIDTH, len(columns)]: cosines, then sines. Integers keep the phases exact for any column."""
    phases = torch.stack([(columns * turn + (1 << 31)) % (1 << 32) - (1 << 31) for turn in TURNS])
    angles = phases.to(get_widest_dtype(columns.device)) * (math.tau / (1 << 32))
    return torch.cat([angles.cos(), angles.sin()])


@functools.cache
def build_basis(device: torch.device, dtype: torch.dtype) -> Tensor:
    rotations = compute_rotations(torch.arange(BLOCK_WIDTH, device=device))
    return torch.cat([rotations, torch.ones_like(rotations[:1])]).to(dtype)


def project_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [SKETCH_WIDTH + 1, rows] with the sketches and the sums, and the squared norms."""
    row_count, column_count = rows.shape
    if column_count > BLOCK_WIDTH:
        return project_long_rows(rows)
    # Autocast leaves a call with `out` alone. Transposed, this thin product takes MKL a third of the time.
    projections = rows.new_empty(SKETCH_WIDTH + 1, row_count)
    torch.mm(build_basis(rows.device, rows.dtype)[:, :column_count], rows.t(), out=projections)
    return projections, rows.square().sum(1)


def project_long_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the sketches of blocks, each rotated by the angles of its first column."""
    row_count, column_count = rows.shape
    blocks = functional.pad(rows, (0, -column_count % BLOCK_WIDTH)).reshape(-1, BLOCK_WIDTH)
    projections, squared_norms = project_rows(blocks)
    first_columns = torch.arange(0, column_count, BLOCK_WIDTH, device=rows.device)
    cosines, sines = compute_rotations(first_columns)[:, None].split(len(TURNS))
    real, imaginary, sums = projections.view(SKETCH_WIDTH + 1, row_count, -1).to(cosines.dtype).split(len(TURNS))
    rotated = torch.cat([real * cosines - imaginary * sines, real * sines + imaginary * cosines, sums])
    return rotated.sum(2).to(rows.dtype), squared_norms.view(row_count, -1).sum(1)


def summarize_chunk(rows: Tensor) -> tuple[Tensor, ...]:
    """Returns the parts of `split_summary`."""
    maxima, minima = rows.amax(1), rows.amin(1)
    if is_host(rows) and minima.amin().item() >= MASK_THRESHOLD:
        masked_counts = torch.zeros_like(minima)
    else:
        is_masked = rows < MASK_THRESHOLD
        rows, masked_counts = rows.masked_fill(is_masked, 0), is_masked.sum(1)
    projections, squared_norms = project_rows(rows)
    return projections[:SKETCH_WIDTH].t(), squared_norms, projections[SKETCH_WIDTH], maxima, minima, masked_counts


def write_reference_summary(rows: Tensor, summary: Tensor) -> None:
    """`rows` is a matrix with at least one element."""
    is_rounded = compat.get_fp32_precision(rows.device.type, "matmul") != "fp32"
    dtype = get_widest_dtype(rows.device) if is_rounded else summary.dtype
    chunk_row_count = max(1, (HOST_CHUNK_SIZE if is_host(rows) else DEVICE_CHUNK_SIZE) // rows.shape[1])
    for chunk, *outputs in zip(*(each.split(chunk_row_count) for each in (rows, *split_summary(summary)))):
        # A transposed operand would be summed in another order, and give other bits for equal values.
        for output, result in zip(outputs, summarize_chunk(chunk.to(dtype).contiguous())):
            output.copy_(result)
