"""Prints the bytes per second that the recorder's GPU kernel reads, and that a copy reads and writes, as JSON."""

import json
import statistics
from collections.abc import Callable
from functools import partial

import torch

from rankdiff_record.kernels import write_row_summary
from rankdiff_record.reference_kernel import SUMMARY_WIDTH

# Each is several times as large as a GPU's L2 cache.
SHAPES = ((65536, 2048), (16384, 8192), (2048, 128256), (16, 1 << 23))
CALL_COUNT, SAMPLE_COUNT = 10, 7


def measure_seconds(function: Callable[[], object]) -> float:
    samples = []
    for _ in range(SAMPLE_COUNT):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function()
        start.record()
        for _ in range(CALL_COUNT):
            function()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / CALL_COUNT)
    return float(statistics.median(samples))


def main() -> None:
    results = {}
    for dtype_name in "bfloat16", "float32":
        for row_count, column_count in SHAPES:
            rows = torch.randn(row_count, column_count, dtype=getattr(torch, dtype_name), device="cuda")
            summary = torch.empty(SUMMARY_WIDTH * row_count, device="cuda")
            results[f"{dtype_name} [{row_count}, {column_count}]"] = {
                "kernel": rows.nbytes / measure_seconds(partial(write_row_summary, rows, column_count, summary)),
                "copy": 2 * rows.nbytes / measure_seconds(partial(torch.empty_like(rows).copy_, rows)),
            }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
