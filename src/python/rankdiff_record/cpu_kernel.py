"""Calls the C++ kernel of src/kernels/row_summary.cpp, which CMake or pip builds beside this file."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import torch

# In the order of the library's ElementType.
ELEMENT_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8),
)
ELEMENT_TYPES = {dtype: index for index, dtype in enumerate(ELEMENT_DTYPES)}
ELEMENT_TYPES[torch.bool] = ELEMENT_TYPES[torch.uint8]


@functools.cache
def find_library() -> Path | None:
    return min(Path(__file__).parent.glob("librow_summary*.so"), default=None)


class CpuKernel:
    def __init__(self, dtype: torch.dtype, summary_dtype: torch.dtype) -> None:
        function = ctypes.CDLL(str(find_library())).rankdiff_summarize_rows_v1
        function.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p)
        function.restype = None
        self._summarize = functools.partial(function, ELEMENT_TYPES[dtype], summary_dtype == torch.float64)

    def launch(
        self, address: int, row_count: int, column_count: int, row_stride: int, summary_address: int, stream: int
    ) -> None:
        self._summarize(address, row_count, column_count, row_stride, summary_address)
