"""Helpers for the tests of the exports."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ["RANKDIFF_TEST_DATA"])

# The fault that was injected into fault_no_allreduce.
FAULTY_MODULE = "decoder.layers.2.mlp.linear_fc2"
FAULTY_NODE = f"Module.0.module.{FAULTY_MODULE}.RowParallelLinear.forward.0"


def run_rankdiff(*arguments, exit_status=0, processes=0):
    launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-np", str(processes)] if processes else []
    command = [*launcher, os.environ["RANKDIFF"], *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)
    assert process.returncode == exit_status, process.stderr
    return process


def make_result(directory, *runs, options=()):
    """Merges one run or compares two, by their names or paths, into directory/result.h5. Returns the summary."""
    command = "merge" if len(runs) == 1 else "compare"
    outputs = ["-o", directory / "result.h5", "--summary", directory / "summary.json"]
    run_rankdiff(command, *(DATA / run for run in runs), *outputs, "--exit-zero", *options)
    return json.loads((directory / "summary.json").read_text())


def read_dump_file(run, rank=0, step=0, file="dump"):
    return json.loads((DATA / run / f"step{step}" / f"rank{rank}" / f"{file}.json").read_text())


def make_tensor_record(value=1.0, shape=(2, 3)):
    statistics = {"Max": value, "Min": -value, "Mean": value / 4, "Norm": 2 * value}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": list(shape), **statistics}


def write_run(directory, entries, stack=()):
    """Writes a dump of one rank, in which no call has a parent."""
    rank = directory / "step0" / "rank0"
    rank.mkdir(parents=True)
    (rank / "dump.json").write_text(json.dumps({"task": "statistics", "level": "mix", "data": entries}))
    (rank / "construct.json").write_text(json.dumps(dict.fromkeys(entries)))
    (rank / "stack.json").write_text(json.dumps({"0": [list(entries), list(stack)]}))
    return directory
