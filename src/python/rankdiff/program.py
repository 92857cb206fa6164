"""Finds the rankdiff program, and runs it as a single process."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

PROGRAM_VARIABLE = "RANKDIFF"
# With these variables the program would join the caller's MPI job, or leave the work to Slurm's task 0.
LAUNCHER_PREFIXES = ("OMPI_", "PMIX_", "PMI_", "SLURM_")
COMMA_SEPARATED_OPTIONS = ("steps", "ranks")

RunPath = str | os.PathLike[str]


class ProgramError(RuntimeError):
    """The program is missing, or exited without a verdict."""


class Comparison(NamedTuple):
    summary: dict[str, Any]
    text: str  # The program's standard output.


def find_program() -> str:
    if configured := os.environ.get(PROGRAM_VARIABLE):
        if program := shutil.which(configured):
            return program
        raise ProgramError(f"the environment variable {PROGRAM_VARIABLE}={configured} names no executable file")
    package = Path(__file__).resolve().parent
    # CMake installs the package as <prefix>/lib/python3/dist-packages/rankdiff.
    directories = [package, *(prefix / "bin" for prefix in package.parents[3:4])]
    if program := shutil.which("rankdiff", path=os.pathsep.join(map(str, [*directories, *os.get_exec_path()]))):
        return program
    raise ProgramError(
        f"the rankdiff program is not in {', '.join(map(str, directories))} or on PATH; "
        f"install it, or set the environment variable {PROGRAM_VARIABLE} to its path"
    )


def format_option(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"]
    items = [str(item) for item in value]
    if not items:
        raise ValueError(f"{name} must not be empty, but is {value!r}")
    return [f"{flag}={','.join(items)}"] if name in COMMA_SEPARATED_OPTIONS else [flag, *items]


def run_comparison(target: RunPath, golden: RunPath, options: Mapping[str, Any]) -> Comparison:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)}
    with tempfile.TemporaryDirectory(prefix="rankdiff-") as directory:
        summary_path = Path(directory, "summary.json")
        output_path = options.get("output") or Path(directory, "result.h5")
        command = [find_program(), "compare", os.path.abspath(target), os.path.abspath(golden)]
        for name, value in {"quiet": True, **options, "output": output_path, "summary": summary_path}.items():
            command += format_option(name, value)
        process = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
        try:
            summary = json.loads(summary_path.read_bytes())
        except (FileNotFoundError, ValueError):
            summary = None
        # An output that cannot be written gives status 2 too, but beside another verdict.
        if summary is None or (
            process.returncode not in (0, 1) and summary["verdict"] not in ("incomplete", "inconclusive")
        ):
            raise ProgramError(f"{command[0]} exited with status {process.returncode}: {process.stderr.strip()}")
        if options.get("summary"):
            shutil.copyfile(summary_path, options["summary"])
    return Comparison(summary, process.stdout)


def compare(target: RunPath, golden: RunPath, **options: Any) -> dict[str, Any]:
    """Runs `rankdiff compare`, and returns its summary for any verdict.

    Args:
        target: The run under test.
        golden: The trusted run.
        options: The command's options, as in `tp=(2, 1)`, `steps=range(3)`, `exact=True` or `html="report.html"`.
            The result file is kept only if `output` is given.

    Raises:
        ProgramError: The program is missing, or has rejected a run or an option.
    """
    return run_comparison(target, golden, options).summary
