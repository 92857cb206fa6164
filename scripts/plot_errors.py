#!/usr/bin/env python3
"""Plot the drift of a comparison: the error of each layer and weight by step, as a multiple of the tolerance."""

import argparse
import sys

from matplotlib.colors import LogNorm  # type: ignore[import-not-found]
from matplotlib.figure import Figure  # type: ignore[import-not-found]

import rankdiff_result

# White is the tolerance. Errors are clipped, because a log scale cannot show 0 or the infinite error of a NaN.
MIN_RATIO, MAX_RATIO = 1e-2, 1e2
MAX_WEIGHTS, MAX_STEP_LABELS = 60, 20


def plot_drift(result: rankdiff_result.Result) -> Figure:
    drift = result.drift
    is_weight = drift.index.get_level_values("what") == "weight"
    drift = drift[~is_weight | drift.index.isin(drift[is_weight].max(axis=1).nlargest(MAX_WEIGHTS).index)]
    if drift.empty:
        raise ValueError("no layer or weight was compared")
    figure = Figure(figsize=(11, 1.5 + 0.16 * len(drift)), layout="constrained")
    first = result.summary["first_divergence"]
    location = f", first in step {first['step']}: {first['module']} ({first['kind']})" if first else ""
    figure.suptitle(f"Verdict: {result.verdict}{location}", parse_math=False)
    axes = figure.subplots()
    image = axes.imshow(
        drift.clip(MIN_RATIO, MAX_RATIO),
        aspect="auto",
        cmap="RdBu_r",
        norm=LogNorm(MIN_RATIO, MAX_RATIO),
        interpolation="nearest",
    )
    axes.set_yticks(range(len(drift)), drift.index.get_level_values("name"), fontsize=7, parse_math=False)
    stride = len(drift.columns) // MAX_STEP_LABELS + 1
    axes.set_xticks(range(0, len(drift.columns), stride), drift.columns[::stride])
    axes.set_xlabel("step")
    figure.colorbar(image, label="largest error / tolerance (for weights, assuming identical gradients)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", help="the result file of `rankdiff compare`")
    parser.add_argument("-o", "--output", default="errors.png", help="the image file (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        plot_drift(rankdiff_result.load(arguments.result)).savefig(arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot plot {arguments.result}: {error}")


if __name__ == "__main__":
    main()
