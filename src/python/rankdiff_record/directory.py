"""A run's directory. Each rank manages its own files, so that none waits for another."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
import tempfile
import uuid
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy

from .archive import Arrays

TRACE_NAME = "trace.npz"
PARTIAL_NAME = "trace.npz.partial"
EARLIER_NAME = "earlier"
REQUESTS_NAME = "requests"
REQUEST_PATTERN = re.compile(r"([0-9a-f]{32})\.(\d+)-(\d+)")  # The run id, the first step and the last step.
FORMAT_1_NAMES = ("dump.json", "construct.json", "stack.json", "sketches.bin")
FORMAT_1_SIGNATURE = b'"framework": "rankdiff_record"'
MAX_MKDIR_ATTEMPTS = 5

_construction_counts: Counter[Path] = Counter()
_ignores_process_group = ContextVar("ignores_process_group", default=False)


class Recording(NamedTuple):
    """The files that one rank wrote for one step."""

    run_id: str
    paths: list[Path]


@contextlib.contextmanager
def ignore_process_group() -> Iterator[None]:
    """A recorder that is created in this context records a run of one rank, also inside a distributed job."""
    token = _ignores_process_group.set(True)
    try:
        yield
    finally:
        _ignores_process_group.reset(token)


def get_rank_and_world_size() -> tuple[int, int]:
    dist = sys.modules.get("torch.distributed")
    if dist is None or _ignores_process_group.get():
        return 0, 1
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def agree_on_run_id(key: str) -> str:
    """The first rank to reach the store sets the id. That is no collective, so ranks may arrive at any time."""
    run_id = uuid.uuid4().hex
    if get_rank_and_world_size()[1] == 1:
        return run_id
    from . import compat  # ArrayRecorder uses this module without PyTorch.

    # torchrun may keep its store when it restarts the workers.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return str(compat.get_default_store().compare_set(f"rankdiff/{restart_count}/{key}", "", run_id).decode())


def read_run_id(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.npy") as file:
            run_id = json.loads(numpy.lib.format.read_array(file).tobytes())["run_id"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        return "damaged"
    return run_id if isinstance(run_id, str) and re.fullmatch(r"[\w-]+", run_id) else "damaged"


def find_recording(directory: Path) -> Recording | None:
    """Raises FileExistsError if `directory`, a rank's directory of a step, holds another tool's dump."""
    if (directory / TRACE_NAME).exists():
        return Recording(read_run_id(directory / TRACE_NAME), [directory / TRACE_NAME])
    paths = [directory / name for name in FORMAT_1_NAMES if (directory / name).exists()]
    if paths and paths[0].name == FORMAT_1_NAMES[0]:
        with paths[0].open("rb") as file:
            if FORMAT_1_SIGNATURE in file.read(256):
                return Recording("format1", paths)
    if any(
        path.name.startswith((TRACE_NAME, *FORMAT_1_NAMES)) for path in directory.iterdir() if path.name != PARTIAL_NAME
    ):
        raise FileExistsError(
            f"{directory} holds a dump that rankdiff_record did not write; record into another directory"
        )
    return None


def create_directory(directory: Path) -> None:
    """Another rank may remove the empty directory of a step at the same time."""
    for _ in range(MAX_MKDIR_ATTEMPTS - 1):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            return directory.mkdir(parents=True, exist_ok=True)
    return directory.mkdir(parents=True, exist_ok=True)


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self.rank, self.world_size = get_rank_and_world_size()
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.path):  # Raises if the directory is read-only.
            pass
        _construction_counts[self.path] += 1
        self._construction_count = _construction_counts[self.path]
        self.run_id = agree_on_run_id(f"{self.path}/{self._construction_count}")

    def is_superseded(self) -> bool:
        return _construction_counts[self.path] != self._construction_count

    def _is_own(self, name: str) -> bool:
        """An earlier run may have had more ranks. A name without a rank belongs to rank 0."""
        match = re.search(r"rank(\d+)$", name)
        return (int(match[1]) if match else 0) % self.world_size == self.rank

    def clear_earlier_runs(self, overwrite: bool) -> None:
        """Deletes earlier recordings, or moves them with a warning at the caller of the recorder's constructor."""
        directories = []
        for step_directory in self.path.glob("step[0-9]*"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                names = [name for name in os.listdir(step_directory) if re.fullmatch(r"rank\d*|proc\d+", name)]
                directories += [step_directory / name for name in names if self._is_own(name)]
        destinations = set()
        for directory, recording in [(each, find_recording(each)) for each in directories]:
            if recording is not None and not overwrite:
                destinations.add(self._move_recording(recording))
            for path in (directory / PARTIAL_NAME, *(recording.paths if recording else ())):
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Other files stay.
                directory.rmdir()
                directory.parent.rmdir()
        for marker in self.path.glob("recorded_rank[0-9]*"):  # Format 1 has one for each rank.
            if self._is_own(marker.name):
                marker.unlink(missing_ok=True)
        for match in self._match_request_names() if self.rank == 0 else ():
            if match[1] != self.run_id:
                (self.path / REQUESTS_NAME / match[0]).unlink(missing_ok=True)
        if destinations:
            paths = ", ".join(sorted(map(str, destinations)))
            warnings.warn(
                f"rankdiff_record moved an earlier recording to {paths}; overwrite=True deletes it instead",
                stacklevel=3,
            )

    def _match_request_names(self) -> list[re.Match[str]]:
        try:
            return [
                match for name in os.listdir(self.path / REQUESTS_NAME) if (match := REQUEST_PATTERN.fullmatch(name))
            ]
        except OSError:
            return []

    def publish_request(self, steps: range) -> None:
        """Asks the other ranks to write `steps`, through an empty file. A store or a collective could block."""
        if self.world_size > 1:
            with contextlib.suppress(OSError):  # Writing the steps themselves reports the error.
                create_directory(self.path / REQUESTS_NAME)
                (self.path / REQUESTS_NAME / f"{self.run_id}.{steps[0]}-{steps[-1]}").touch()

    def list_requests(self) -> set[range]:
        matches = self._match_request_names() if self.world_size > 1 else []
        return {range(int(match[2]), int(match[3]) + 1) for match in matches if match[1] == self.run_id}

    def _move_recording(self, recording: Recording) -> Path:
        relative_path = recording.paths[0].parent.relative_to(self.path)
        names = (
            recording.run_id if attempt == 1 else f"{recording.run_id}-{attempt}" for attempt in itertools.count(1)
        )
        run = next(each for name in names if not ((each := self.path / EARLIER_NAME / name) / relative_path).exists())
        create_directory(run / relative_path)
        for path in recording.paths:
            path.rename(run / relative_path / path.name)
        return run

    def get_trace_path(self, step: int) -> Path:
        return self.path / f"step{step}" / f"rank{self.rank}" / TRACE_NAME

    def write_trace(self, step: int, arrays: Arrays) -> None:
        """The file appears whole or not at all. The trace of an earlier attempt at the step is moved, not lost."""
        path = self.get_trace_path(step)
        create_directory(path.parent)
        partial_path = path.with_name(PARTIAL_NAME)
        try:
            with partial_path.open("wb") as file:
                numpy.savez(file, **arrays)  # type: ignore[arg-type]
            if path.exists():
                self._move_recording(Recording(read_run_id(path), [path]))
            partial_path.rename(path)
        finally:
            partial_path.unlink(missing_ok=True)
