#!/usr/bin/env python3
"""Prints rankdiff's rates of detection and false alarms on generated jobs, as Markdown tables. Requires PyTorch.

Each seed gives one job: a healthy pair, a fault of each kind, and a fault at each sensitivity that `same` states.
Exits with 1 if a healthy pair diverges, if a comparison fails, or if significantly fewer than nine in ten faults of
the stated sizes are found.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src" / "python"))

from detection.jobs import generate_job  # noqa: E402
from detection.tables import format_tables  # noqa: E402
from detection.trials import Trial, is_stated_rate_rejected, run_trials  # noqa: E402


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--rankdiff", type=Path, default=ROOT / "build" / "rankdiff", help="default: build/rankdiff")
    add("--seed", type=int, default=0, help="the first seed (default: %(default)s)")
    add("--jobs", type=int, default=40, help="the number of seeds, with up to 10 pairs each (default: %(default)s)")
    add("--keep", type=Path, metavar="DIRECTORY", help="keep the recorded runs in DIRECTORY/<seed>")
    add("-v", "--verbose", action="store_true", help="describe each wrong verdict and missed fault on standard error")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be positive")
    if not arguments.rankdiff.is_file():
        parser.error(f"{arguments.rankdiff} does not exist; build it, or pass --rankdiff")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    seeds = range(arguments.seed, arguments.seed + arguments.jobs)
    trials: list[Trial] = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(arguments.keep or temporary_directory, str(seed))
            for trial in run_trials(arguments.rankdiff.resolve(), generate_job(seed), directory):
                trials.append(trial)
                if trial.comparison.verdict == "failed" or (arguments.verbose and not trial.is_correct):
                    print(trial, file=sys.stderr)
    print(f"{len(trials)} pairs, from the seeds {seeds[0]} to {seeds[-1]}\n")
    print(*format_tables(trials), sep="\n")
    stated = [trial.is_correct for trial in trials if trial.has_stated_size]
    is_rejected = is_stated_rate_rejected(sum(stated), len(stated))
    conclusion = "significantly fewer than" if is_rejected else "consistent with"
    print(f"\n{sum(stated)} of {len(stated)} faults of the stated sizes were found: {conclusion} nine in ten.")
    has_false_alarm = any(trial.fault is None and trial.comparison.verdict == "diverged" for trial in trials)
    return int(is_rejected or has_false_alarm or any(trial.comparison.verdict == "failed" for trial in trials))


if __name__ == "__main__":
    sys.exit(main())
