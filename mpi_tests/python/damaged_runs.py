"""Helpers that run rankdiff, and that copy recorded runs and corrupt them as crashed jobs and other tools do."""

from __future__ import annotations

import functools
import json
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DATA = Path(os.environ["RANKDIFF_TEST_DATA"])
Json = Any


@dataclass
class JobResult:
    exit_status: int
    stdout: str
    stderr: str
    summary: Json  # None if none was written
    result: Path

    @property
    def verdict(self) -> str | None:
        return None if self.summary is None else str(self.summary["verdict"])

    @property
    def stopped_ranks(self) -> set[tuple[str, int]]:
        return {(item["side"], item["rank"]) for item in self.summary["stopped_early"]}

    @property
    def reason_codes(self) -> set[str]:
        """The codes of the reasons for an `inconclusive` verdict."""
        return {reason["code"] for reason in self.summary["doubts"]}

    @property
    def not_compared(self) -> str:
        return "\n".join(self.summary["not_compared"])


def assert_mentions(text: str, *expected_values: object) -> None:
    """Asserts that `text` contains each of the paths, options or numbers, and not as part of a longer word."""
    for value in map(str, expected_values):
        assert re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text), f"{value!r} is missing from {text!r}"


def assert_rejected(job: JobResult, *expected_values: object) -> None:
    """Asserts that `job` failed without a summary, and that its error message contains `expected_values`."""
    assert (job.exit_status, job.summary) == (2, None), job.stdout + job.stderr
    assert_mentions(job.stderr, *expected_values)


def build_command(*arguments: object, processes: int = 0) -> list[str]:
    # odls_base_sigkill_timeout=0 disables mpirun's delay after a process fails.
    launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "--mca", "odls_base_sigkill_timeout", "0"]
    return [*([*launcher, "-np", str(processes)] if processes else []), os.environ["RANKDIFF"], *map(str, arguments)]


def run_rankdiff(*arguments: object, processes: int = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        build_command(*arguments, processes=processes),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="backslashreplace",
        timeout=120,
        check=False,
        **options,
    )


def is_sanitized() -> bool:
    """Sanitizers reserve more address space than the memory limits of the tests allow."""
    program = Path(os.environ["RANKDIFF"]).read_bytes()
    return b"__asan_init" in program or b"__tsan_init" in program


def run_job(directory: Path, *arguments: object, processes: int = 0, **options: Any) -> JobResult:
    """Runs `compare` or `merge`, with its outputs in `directory`."""
    result, summary = directory / "result.h5", directory / "summary.json"
    summary.unlink(missing_ok=True)
    process = run_rankdiff(*arguments, "-q", "-o", result, "--summary", summary, processes=processes, **options)
    return JobResult(
        process.returncode,
        process.stdout,
        process.stderr,
        json.loads(summary.read_text()) if summary.exists() else None,
        result,
    )


def run_job_with_and_without_mpi(directory: Path, *arguments: object) -> JobResult:
    """Runs the job in one process and under mpirun, and asserts that the results are equal."""
    mpi_job = run_job(directory, *arguments, processes=2)
    single_process_job = run_job(directory, *arguments)
    assert (mpi_job.exit_status, mpi_job.stdout, mpi_job.summary) == (
        single_process_job.exit_status,
        single_process_job.stdout,
        single_process_job.summary,
    )
    assert (
        mpi_job.stderr.count("rankdiff: ") == single_process_job.stderr.count("rankdiff: ")
        and single_process_job.stderr in mpi_job.stderr
    )
    return single_process_job


def link_run(name: str, destination: Path) -> Path:
    """Copies a run as symbolic links. `replace_file` changes a file without modifying the original."""
    for file in (DATA / name).glob("step*/*/*.json"):
        link = destination / file.relative_to(DATA / name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    return destination


def list_rank_directories(run: Path, step: int = 0) -> list[Path]:
    return sorted((run / f"step{step}").iterdir(), key=lambda directory: (len(directory.name), directory.name))


def replace_file(file: Path, content: str | bytes) -> None:
    file.unlink(missing_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def edit_text(run: Path, pattern: str, modify: Callable[[str], str]) -> Path:
    for file in list(run.glob(f"step*/*/{pattern}")):
        replace_file(file, modify(file.read_text()))
    return run


def edit_json(file: Path, modify: Callable[[Json], object]) -> None:
    content = json.loads(file.read_text())
    modify(content)
    replace_file(file, json.dumps(content))


def edit_records(run: Path, modify: Callable[[Json], object]) -> Path:
    """Calls `modify` on each JSON object that has a `type` key."""

    def visit(record: Json) -> Json:
        if isinstance(record.get("type"), str):
            modify(record)
        return record

    return edit_text(run, "dump.json", lambda text: json.dumps(json.loads(text, object_hook=visit)))


class Recording:
    """One rank's recorded files, from which their state after any number of entries can be reconstructed."""

    def __init__(self, directory: Path) -> None:
        self.header = json.loads((directory / "dump.json").read_text())
        self.entries = self.header.pop("data")
        self.names = list(self.entries)
        self.texts = [json.dumps({name: entry})[1:-1] for name, entry in self.entries.items()]
        self.construct_entries = list(json.loads((directory / "construct.json").read_text()).items())
        self.construct_indices = {name: index for index, (name, _) in enumerate(self.construct_entries)}

    def write_snapshot(self, directory: Path, count: int, inputs_first: bool) -> None:
        """Writes the first `count` entries. `inputs_first` adds the inputs of the calls that have not returned."""
        completed_names = self.names[:count]
        started_names = completed_names + [
            name for name in self.names[count : count + inputs_first] if ".forward" in name and count > 0
        ]
        construct_entries = dict(
            self.construct_entries[
                : 1 + max((self.construct_indices.get(name, -1) for name in started_names), default=-1)
            ]
        )
        texts = self.texts[:count]
        for name in self.names[count:] if inputs_first else []:
            if ".forward" in name and (name in construct_entries or name in started_names[-1:]):
                inputs = {key: value for key, value in self.entries[name].items() if key.startswith("input")}
                texts.append(json.dumps({name: inputs})[1:-1])
        replace_file(directory / "dump.json", json.dumps(self.header)[:-1] + ', "data": {' + ", ".join(texts) + "}}")
        replace_file(directory / "construct.json", json.dumps(construct_entries))


@functools.cache
def load_recording(original: Path) -> Recording:
    return Recording(original)


def get_recording(directory: Path) -> Recording:
    """Returns the original recording of a rank directory that `link_run` created."""
    return load_recording((directory / "stack.json").resolve().parent)


def stop_rank(directory: Path, count: int, inputs_first: bool = True) -> None:
    get_recording(directory).write_snapshot(directory, count, inputs_first)


def stop_rank_before(directory: Path, name: str) -> None:
    """Truncates the dump inside the first call whose name contains `name`."""
    stop_rank(directory, next(index for index, item in enumerate(get_recording(directory).names) if name in item))
