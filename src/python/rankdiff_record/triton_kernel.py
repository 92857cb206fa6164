"""Summarizes rows on a GPU. One warp reads one segment of a row, so the order of the sums depends only on its length.

Column j = tile * TILE_WIDTH + lane has the rotation exp(i * theta * tile * TILE_WIDTH) * exp(i * theta * lane). The
loop applies the first factor, which all lanes share, and the second is applied once, before the lanes are added.
"""

# Triton reads annotations as types, so tensors have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import Any

import torch
import triton
import triton.language as tl

from . import value_format
from .reference_kernel import SUMMARY_WIDTH, compute_rotations

SEGMENT_WIDTH = 1 << 14
VECTOR_SIZE_BYTES = 16
WARP_SIZE = 32
UNROLL_FACTOR = 4
STAGE_COUNT = 1
MIN_FP8_CAPABILITY = (8, 9)
ELEMENT_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.bool: tl.uint8,
}

ANGLE_COUNT = tl.constexpr(len(value_format.TURNS))
SKETCH_WIDTH = tl.constexpr(value_format.SKETCH_WIDTH)
MASK_THRESHOLD = tl.constexpr(value_format.MASK_THRESHOLD)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def to_pointer(address, element_type: tl.constexpr, alignment_bytes: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(element_type)), alignment_bytes)


@triton.jit
def widen_values(values, real_type: tl.constexpr):
    if values.dtype.primitive_bitwidth < 32:  # Triton cannot convert fp8 to float64 directly.
        values = values.to(tl.float32)
    return values.to(real_type)


@triton.jit
def add_tile(totals, values, is_valid, rotation_pointer, zeroes_masked: tl.constexpr):
    """`values` has zeros where `is_valid` is false."""
    sketch, square_sum, total, maximum, minimum, masked_count = totals
    maximum = tl.maximum(maximum, tl.where(is_valid, values, -INFINITY))
    minimum = tl.minimum(minimum, tl.where(is_valid, values, INFINITY))
    if zeroes_masked:
        is_masked = values < MASK_THRESHOLD
        masked_count += is_masked.to(tl.int32)
        values = tl.where(is_masked, 0.0, values)
    rotation = tl.load(rotation_pointer + tl.arange(0, SKETCH_WIDTH))
    sketch = tl.fma(rotation[:, None], values, sketch)
    return sketch, tl.fma(values, values, square_sum), total + values, maximum, minimum, masked_count


@triton.jit
def scan_segment(
    elements,
    length,
    basis,
    tile_width: tl.constexpr,
    unroll_factor: tl.constexpr,
    stage_count: tl.constexpr,
    zeroes_masked: tl.constexpr,
):
    """Returns each lane's sketch, and the statistics of all lanes."""
    real_type: tl.constexpr = basis.dtype.element_ty
    # With two dimensions the loads and the sketch share a layout, and no value passes through shared memory.
    lanes = tl.arange(0, tile_width)[None, :]
    zeros = tl.zeros([1, tile_width], real_type)
    sketch = tl.zeros([SKETCH_WIDTH, tile_width], real_type)
    totals = (sketch, zeros, zeros, zeros - INFINITY, zeros + INFINITY, tl.zeros([1, tile_width], tl.int32))
    tile_count = length // tile_width
    for tile in tl.range(0, tile_count, loop_unroll_factor=unroll_factor, num_stages=stage_count):
        values = widen_values(tl.load(elements + tile * tile_width + lanes), real_type)
        totals = add_tile(totals, values, True, basis + tile * SKETCH_WIDTH, zeroes_masked)
    if tile_count * tile_width < length:
        columns = tile_count * tile_width + lanes
        values = tl.where(columns < length, widen_values(tl.load(elements + columns, columns < length), real_type), 0.0)
        totals = add_tile(totals, values, columns < length, basis + tile_count * SKETCH_WIDTH, zeroes_masked)
    sketch, square_sum, total, maximum, minimum, masked_count = totals
    return sketch, tl.sum(square_sum), tl.sum(total), tl.max(maximum), tl.min(minimum), tl.sum(masked_count)


@triton.jit
def rotate_and_add(sketch, cosines, sines):
    """Returns the real and the imaginary parts of the sum of the columns of `sketch`, each with its own rotation."""
    parts = tl.reshape(sketch, [2, ANGLE_COUNT, sketch.shape[1]])
    real, imaginary = tl.split(tl.permute(parts, [1, 2, 0]))
    return tl.sum(real * cosines - imaginary * sines, 1), tl.sum(real * sines + imaginary * cosines, 1)


@triton.jit
def to_count_pointer(pointer):
    return pointer.to(tl.pointer_type(tl.int64 if pointer.dtype.element_ty == tl.float64 else tl.int32))


@triton.jit
def store_row(summary, row, row_count, real, imaginary, square_sum, total, maximum, minimum, masked_count):
    sketch = summary + row * SKETCH_WIDTH + tl.arange(0, ANGLE_COUNT)
    tl.store(sketch, real)
    tl.store(sketch + ANGLE_COUNT, imaginary)
    statistics = summary + SKETCH_WIDTH * row_count + row
    # The extrema skip NaN. A sum of squares is NaN exactly if an element is.
    has_nan = square_sum != square_sum
    tl.store(statistics, square_sum)
    tl.store(statistics + row_count, total)
    tl.store(statistics + 2 * row_count, tl.where(has_nan, square_sum, maximum))
    tl.store(statistics + 3 * row_count, tl.where(has_nan, square_sum, minimum))
    tl.store(to_count_pointer(statistics + 4 * row_count), masked_count)


@triton.jit(do_not_specialize=range(6))
def summarize_segments(
    rows_address: tl.int64,
    summary_address: tl.int64,
    basis_address: tl.int64,
    row_stride_vectors: tl.int64,
    column_count_vectors: tl.int64,
    segment_count: tl.int32,
    element_type: tl.constexpr,
    real_type: tl.constexpr,
    vector_length: tl.constexpr,
    tile_width: tl.constexpr,
    segment_width: tl.constexpr,
    unroll_factor: tl.constexpr,
    stage_count: tl.constexpr,
):
    """Writes a summary in which each of the `segment_count` segments of a row is a row of its own."""
    index = tl.program_id(0)
    row, first_column = (index // segment_count).to(tl.int64), (index % segment_count).to(tl.int64) * segment_width
    rows = to_pointer(rows_address, element_type, vector_length * element_type.primitive_bitwidth // 8)
    elements = rows + row * row_stride_vectors * vector_length + first_column
    length = tl.minimum(column_count_vectors * vector_length - first_column, segment_width).to(tl.int32)
    basis = to_pointer(basis_address, real_type, 16)
    tile_basis = basis + SKETCH_WIDTH * tile_width
    sketch, square_sum, total, maximum, minimum, _ = scan_segment(
        elements, length, tile_basis, tile_width, unroll_factor, stage_count, False
    )
    masked_count = 0
    # Only masks have masked elements, so the first loop has no instructions for them.
    if minimum < MASK_THRESHOLD or minimum != minimum:
        sketch, square_sum, total, _maximum, _minimum, masked_count = scan_segment(
            elements, length, tile_basis, tile_width, 1, stage_count, True
        )
    cosines = basis + tl.arange(0, ANGLE_COUNT)[:, None] * tile_width + tl.arange(0, tile_width)[None, :]
    real, imaginary = rotate_and_add(sketch, tl.load(cosines), tl.load(cosines + ANGLE_COUNT * tile_width))
    summary, row_count = summary_address.to(tl.pointer_type(real_type)), tl.num_programs(0).to(tl.int64)
    store_row(
        summary, index.to(tl.int64), row_count, real, imaginary, square_sum, total, maximum, minimum, masked_count
    )


@triton.jit(do_not_specialize=range(4))
def join_segments(
    segments_address: tl.int64,
    summary_address: tl.int64,
    angles_address: tl.int64,
    segment_count: tl.int32,
    real_type: tl.constexpr,
    tile_width: tl.constexpr,
):
    """Adds the segments of one row in float64. `angles_address` has the rotation from one segment to the next."""
    row, row_count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    segments, stride = segments_address.to(tl.pointer_type(real_type)), row_count * segment_count
    angles = tl.load(angles_address.to(tl.pointer_type(tl.float64)) + tl.arange(0, ANGLE_COUNT))
    real, imaginary = tl.zeros([ANGLE_COUNT], tl.float64), tl.zeros([ANGLE_COUNT], tl.float64)
    square_sum, total = tl.zeros([tile_width], tl.float64), tl.zeros([tile_width], tl.float64)
    maximum, minimum = tl.full([tile_width], -INFINITY, real_type), tl.full([tile_width], INFINITY, real_type)
    masked_count = tl.zeros([tile_width], tl.int64)
    for first_segment in range(0, segment_count, tile_width):
        numbers = first_segment + tl.arange(0, tile_width)
        indices, is_valid = row * segment_count + numbers, numbers < segment_count
        sketch = segments + indices[None, :] * SKETCH_WIDTH + tl.arange(0, SKETCH_WIDTH)[:, None]
        phases = angles[:, None] * numbers[None, :]
        rotated = rotate_and_add(tl.load(sketch, is_valid[None, :], 0.0), tl.cos(phases), tl.sin(phases))
        real, imaginary = real + rotated[0], imaginary + rotated[1]
        statistics = segments + SKETCH_WIDTH * stride + indices
        square_sum += tl.load(statistics, is_valid, 0.0)
        total += tl.load(statistics + stride, is_valid, 0.0)
        maximum = tl.maximum(maximum, tl.load(statistics + 2 * stride, is_valid, -INFINITY))
        minimum = tl.minimum(minimum, tl.load(statistics + 3 * stride, is_valid, INFINITY))
        masked_count += tl.load(to_count_pointer(statistics + 4 * stride), is_valid, 0)
    summary = summary_address.to(tl.pointer_type(real_type))
    sums = (tl.sum(square_sum), tl.sum(total))
    store_row(summary, row, row_count, real, imaginary, *sums, tl.max(maximum), tl.min(minimum), tl.sum(masked_count))


class Launcher:
    """Calls the compiled function directly. Triton's own dispatch would derive its cache key for every launch."""

    def __init__(self, function: Any, constants: tuple[object, ...]) -> None:
        self._function, self._constants = function, constants
        self._compiled: Any = None  # Triton's interpreter compiles nothing.

    def launch(self, program_count: int, stream: int, *arguments: int) -> None:
        if self._compiled is None:
            launch = self._function[program_count, 1, 1]
            self._compiled = launch(*arguments, *self._constants, num_warps=1)
        else:
            self._compiled[program_count, 1, 1](*arguments, *self._constants, stream=stream)


class TritonKernel:
    """For one device, pair of dtypes and result of `choose_tiling`. The device must be the current one."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, summary_dtype: torch.dtype, vector_length: int, tile_width: int
    ) -> None:
        self._vector_length = vector_length
        lanes, tiles = (torch.arange(*each, device="cpu") for each in ((tile_width,), (0, SEGMENT_WIDTH, tile_width)))
        basis = torch.cat([compute_rotations(lanes).flatten(), compute_rotations(tiles).t().flatten()])
        self._basis = basis.to(summary_dtype).to(device)
        cosines, sines = compute_rotations(torch.tensor([SEGMENT_WIDTH], device="cpu")).flatten().chunk(2)
        self._segment_angles = torch.atan2(sines, cosines).to(device)
        types = (ELEMENT_TYPES[dtype], ELEMENT_TYPES[summary_dtype])
        constants = (*types, vector_length, tile_width, SEGMENT_WIDTH, UNROLL_FACTOR, STAGE_COUNT)
        self._summarize = Launcher(summarize_segments, constants)
        self._join = Launcher(join_segments, (types[1], WARP_SIZE))

    def launch(
        self, address: int, row_count: int, column_count: int, row_stride: int, summary_address: int, stream: int
    ) -> None:
        segment_count = -(-column_count // SEGMENT_WIDTH)
        arguments = (self._basis.data_ptr(), row_stride // self._vector_length, column_count // self._vector_length)
        if segment_count == 1:
            self._summarize.launch(row_count, stream, address, summary_address, *arguments, 1)
            return
        segments = self._basis.new_empty(SUMMARY_WIDTH * row_count * segment_count)
        self._summarize.launch(
            row_count * segment_count, stream, address, segments.data_ptr(), *arguments, segment_count
        )
        angles = self._segment_angles.data_ptr()
        self._join.launch(row_count, stream, segments.data_ptr(), summary_address, angles, segment_count)


def is_supported(device: torch.device, dtype: torch.dtype) -> bool:
    if (
        dtype.is_floating_point
        and dtype.itemsize == 1
        and torch.cuda.get_device_capability(device) < MIN_FP8_CAPABILITY
    ):
        return False
    return dtype in ELEMENT_TYPES


def choose_tiling(dtype: torch.dtype, summary_dtype: torch.dtype, column_count: int) -> tuple[int, int]:
    """Returns the elements of one load, to which each row must be aligned, and the elements of one tile."""
    # A thread's accumulators must fit in its registers.
    lane_count = min(VECTOR_SIZE_BYTES // dtype.itemsize, 32 // summary_dtype.itemsize)
    if column_count < 4 * WARP_SIZE * lane_count:
        lane_count = 2
    return lane_count if column_count % lane_count == 0 else 1, WARP_SIZE * lane_count
