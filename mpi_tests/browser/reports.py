"""Creates reports with rankdiff, and writes small synthetic dumps."""

import json
import os
import subprocess
from pathlib import Path

import h5py

DATA = Path(os.environ["RANKDIFF_TEST_DATA"])


def run_rankdiff(*arguments):
    return subprocess.run([os.environ["RANKDIFF"], *map(str, arguments)], capture_output=True, text=True, timeout=120)


class Report:
    def __init__(self, directory):
        self.result, self.html = directory / "result.h5", directory / "report.html"
        self.summary_file = directory / "summary.json"

    def read_column(self, path):
        """Reads a column from the result file, and resolves indices into lookup tables."""
        with h5py.File(self.result) as file:
            column = file[path]
            if "lookup" not in column.attrs:
                return column[:].tolist()
            return file[column.attrs["lookup"]].asstr()[:][column[:]].tolist()

    def read_summary(self):
        return json.loads(self.summary_file.read_text())

    def find_rows(self, **expected):
        columns = [self.read_column("nodes/" + name) for name in expected]
        return [row for row, values in enumerate(zip(*columns)) if values == tuple(expected.values())]


def make_report(directory, *runs, options=()):
    report = Report(directory)
    process = run_rankdiff(
        "compare" if len(runs) == 2 else "merge",
        *(DATA / run for run in runs),
        "-o",
        report.result,
        "--html",
        report.html,
        "--summary",
        report.summary_file,
        "--exit-zero",
        *options,
    )
    assert report.summary_file.exists(), process.stderr
    assert process.returncode == (2 if report.read_summary()["verdict"] == "inconclusive" else 0), process.stderr
    return report


def write_run(root, modules, rank=0, by_keyword=False, micro_batches=1):
    """Writes a dump. `modules` lists ("path.Class", parent or None, output value) in completion order."""

    def format_name(module, call):
        return module and f"Module.{module}.forward.{call}"

    def make_tensor(value):
        return {
            "type": "torch.Tensor",
            "dtype": "torch.float32",
            "shape": [4],
            "Max": value,
            "Min": value,
            "Mean": value,
            "Norm": 2 * value,
            "requires_grad": True,
        }

    inputs = {"input_kwargs": {"x": make_tensor(1.0)}} if by_keyword else {"input_args": [make_tensor(1.0)]}
    data, parents, stacks = {}, {}, {}
    for call in range(micro_batches):
        for module, parent, value in modules:
            data[format_name(module, call)] = {**inputs, "output": [make_tensor(value)]}
            parents[format_name(module, call)] = format_name(parent, call)
            stacks[format_name(module, call)] = [f"File /{module}.py, line 1, in f, \n {module}"]
    directory = root / "step0" / f"rank{rank}"
    directory.mkdir(parents=True)
    (directory / "dump.json").write_text(json.dumps({"task": "statistics", "level": "L0", "data": data}))
    (directory / "construct.json").write_text(json.dumps(parents))
    (directory / "stack.json").write_text(json.dumps(stacks))
    return root


def edit_dump(run, change, rank=0):
    """Calls `change` to modify the parsed dump.json of a rank, and writes it back."""
    path = run / f"step0/rank{rank}/dump.json"
    dump = json.loads(path.read_text())
    change(dump)
    path.write_text(json.dumps(dump))
