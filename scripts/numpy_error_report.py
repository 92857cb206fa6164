#!/usr/bin/env python3
"""The error report of `rankdiff tensor` in plain NumPy: an independent reference, and a speed baseline.

Prints JSON with the keys of `rankdiff tensor --summary`. Takes real, finite, non-empty .npy arrays.
"""

import argparse
import json

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]


def compute_error_report(target: Array, golden: Array, rtol: float, atol: float) -> dict[str, object]:
    absolute = np.abs(target - golden)
    relative = absolute / (np.abs(golden) + atol)
    within = int(np.count_nonzero((absolute < atol) | (relative < rtol)))
    median, p95, p99 = np.percentile(relative, [50, 95, 99]).tolist()
    return {
        "rtol": rtol,
        "atol": atol,
        "elements": absolute.size,
        "within_tolerance": within,
        "tolerance_passes": within / absolute.size >= 0.99,
        "abs_error": {
            "max": float(absolute.max()),
            "mean": float(absolute.mean()),
            "median": float(np.median(absolute)),
            "std": float(absolute.std()),
        },
        "rel_error": {
            "max": float(relative.max()),
            "mean": float(relative.mean()),
            "median": median,
            "p95": p95,
            "p99": p99,
        },
        "abs_error_above": {f"{x:.0e}": int(np.count_nonzero(absolute > x)) for x in (1e-3, 1e-4, 1e-5, 1e-6)},
        "rel_error_above": {
            f"{x:.0e}" if x else "0": int(np.count_nonzero(relative > x))
            for x in (0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1)
        },
        "worst_index": [int(i) for i in np.unravel_index(absolute.argmax(), absolute.shape)],
        **compute_tensor_metrics(target.ravel(), golden.ravel(), absolute.ravel()),
    }


def compute_tensor_metrics(target: Array, golden: Array, absolute: Array) -> dict[str, object]:
    """The msprobe ratios follow its definition for floats of up to 32 bits."""
    size = np.abs(golden)
    is_zero = golden == 0
    damped = absolute / np.where(is_zero, 1, size + 1e-7)
    ratio = absolute / np.where(is_zero, 2.0**-23, size)
    distance, golden_norm = float(np.linalg.norm(absolute)), float(np.linalg.norm(golden))
    return {
        "relative_l2": distance / golden_norm,
        "msprobe": {
            "cosine": float(target @ golden / np.linalg.norm(target)) / golden_norm,
            "euclidean_distance": distance,
            "max_absolute_error": float(absolute.max()),
            "max_relative_error": float(ratio.max()),
            "one_thousandth_ratio": np.count_nonzero(ratio < 0.001) / ratio.size,
            "five_thousandths_ratio": np.count_nonzero(ratio < 0.005) / ratio.size,
        },
        "target": {"mare": float(damped.max()), "mere": float(damped.mean()), "rmse": distance / absolute.size**0.5},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("golden")
    parser.add_argument("--rtol", type=float, default=1e-5)
    parser.add_argument("--atol", type=float, default=1e-6)
    arguments = parser.parse_args()
    target, golden = (np.load(path, mmap_mode="r").astype(np.float64) for path in (arguments.target, arguments.golden))
    print(json.dumps(compute_error_report(target, golden, arguments.rtol, arguments.atol), indent=2))


if __name__ == "__main__":
    main()
