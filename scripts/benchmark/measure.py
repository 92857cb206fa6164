"""Runs one command, and measures its time and memory."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]
MEGABYTE = 1e6


class BenchmarkError(Exception):
    """A command failed or returned a wrong result."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float  # of all its processes
    peak_mb: float  # of its largest process, mapped files included
    log: str = ""  # its standard error

    @property
    def cores(self) -> float:
        return self.cpu_seconds / self.seconds


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(command: Command) -> Measurement:
    # GNU time forks from a small process. A direct child would inherit Python's peak memory.
    with tempfile.NamedTemporaryFile("r") as report:
        before, start = get_children_cpu_seconds(), time.perf_counter()
        process = subprocess.run(
            ["time", "--format=%M", "--output", report.name, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        seconds = time.perf_counter() - start
        log = process.stderr.decode(errors="replace")
        if process.returncode:
            raise BenchmarkError(f"exit status {process.returncode}: {log.strip()[-300:]}")
        return Measurement(seconds, get_children_cpu_seconds() - before, int(report.read()) * 1024 / MEGABYTE, log)


def get_private_mb_by_process(session: int) -> dict[int, float]:
    mb_by_process = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # the process has exited
            if os.getsid(int(name)) == session:
                _, resident, shared, *_ = map(int, Path("/proc", name, "statm").read_text().split())
                mb_by_process[int(name)] = (resident - shared) * os.sysconf("SC_PAGE_SIZE") / MEGABYTE
    return mb_by_process


def measure_with_limits(command: Command, max_seconds: float, max_mb: float, interval: float) -> Measurement:
    """Runs a command under time and memory limits, sampling the total private memory of its processes."""
    devnull = subprocess.DEVNULL
    before, start, peak = get_children_cpu_seconds(), time.perf_counter(), 0.0
    with subprocess.Popen(command, stdin=devnull, stdout=devnull, stderr=devnull, start_new_session=True) as child:
        try:
            while child.poll() is None:
                peak = max(peak, sum(get_private_mb_by_process(child.pid).values()))
                seconds = time.perf_counter() - start
                if seconds > max_seconds or peak > max_mb:
                    raise BenchmarkError(f"killed at its time or memory limit, after {seconds:.0f} s and {peak:.0f} MB")
                time.sleep(interval)
        finally:
            for process in get_private_mb_by_process(child.pid):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
    if child.returncode:
        raise BenchmarkError(f"exit status {child.returncode}")
    return Measurement(time.perf_counter() - start, get_children_cpu_seconds() - before, peak)
