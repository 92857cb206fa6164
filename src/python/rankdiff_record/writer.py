"""Takes each recorded step to disk: at once, in the background, or through a ring."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import threading
import warnings
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import compat
from .archive import Arrays, Encoder, convert_trace, list_values
from .directory import RunDirectory
from .encoding import ValueEncoder
from .guard import describe_exception
from .ring import StepRing
from .session import Session
from .termination import add_termination_callback, remove_termination_callback
from .trace import Call, CallKind, Header, Status, Trace, Value, ValueKind
from .values import create_unmeasured
from .worker import Task, Worker

DEVICE_TIMEOUT_SECONDS = 5.0

_open_writers: dict[Path, StepWriter] = {}  # Those that have a thread.
os.register_at_fork(after_in_child=_open_writers.clear)


class HostTrace(NamedTuple):
    """A finished trace, whose conversion needs no device."""

    trace: Trace
    encoder: Encoder | None = None  # None if the trace has no tensor.


def create_encoder(trace: Trace) -> Encoder:
    """Waits for the device, and copies the measurements of `trace` to the host."""
    return ValueEncoder(list_values(trace))


def copy_to_host(trace: Trace) -> HostTrace:
    """Waits for the device. The calls of a trace that failed are not linked, and are dropped."""
    if trace.failure:
        return HostTrace(Trace(failure=trace.failure))
    copy = Trace(trace.modules, trace.calls)
    try:
        with compat.disable_torch_function(), compat.disable_transforms():
            return HostTrace(copy, create_encoder(copy))
    except Exception as error:
        return HostTrace(Trace(failure=describe_exception(error)))


def copy_without_measurements(trace: Trace) -> HostTrace:
    """Keeps the calls, for a device that does not respond."""
    unmeasured = create_unmeasured("the device did not respond")

    def select_value(value: Value) -> Value:
        return value if value.kind is not ValueKind.TENSOR and isinstance(value.number, int | float) else unmeasured

    copies: dict[Call | None, Call] = {}
    for call in list(trace.calls):
        copies[call] = replace(call, slots={name: select_value(value) for name, value in list(call.slots.items())})
    for copy in copies.values():
        copy.parent, copy.forward_call = copies.get(copy.parent), copies.get(copy.forward_call)
    return HostTrace(Trace(trace.modules, list(copies.values())))


def find_unhandled_exception() -> BaseException | None:
    """At exit. A process that `multiprocessing` has forked runs its finalizers while the exception propagates."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) and not error.code else error


class StepWriter:
    """With `is_background` or `keep_last`, only the worker's thread uses the ring and writes files."""

    def __init__(self, directory: RunDirectory, is_background: bool, keep_last: int | None) -> None:
        self._directory, self._is_background = directory, is_background
        self._ring = None if keep_last is None else StepRing(keep_last, directory, self._write_step)
        self._worker: Worker | None = None
        # At most one. Whichever thread pops it, the job's or that of SIGTERM, writes it.
        self._open_sessions: list[Session] = []
        self._complete_steps: set[int] = set()
        self._warning_topics: set[str] = set()
        self._pending_warnings: deque[str] = deque()
        if is_background or self._ring:
            on_idle = self._ring.write_requested_steps if self._ring and directory.world_size > 1 else None
            self._worker = Worker(lambda error: self._add_warning("worker", describe_exception(error)), on_idle)
            _open_writers[directory.path] = self
            # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
            self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        if self._ring and not add_termination_callback(self._write_on_termination):
            self._add_warning("signal", "keep_last cannot handle SIGTERM; create the Recorder in the main thread")

    def begin_step(self, session: Session) -> None:
        self._open_sessions = [session]

    def end_step(self, session: Session) -> None:
        """`session` has stopped. At most one step is pending, so a slow disk slows the job and takes no memory."""
        host_trace = copy_to_host(session.trace)
        self._wait_for_tasks()
        if self._pop_session():
            self._submit_step(session.header, host_trace)
            session.trace.calls = []  # An autograd graph that outlives the step refers to the trace.
        if not self._is_background or session.header.status is Status.RAISED:
            self._wait_for_tasks()

    def flush_steps(self) -> None:
        if self._ring:
            self._submit_task(self._ring.request_steps)
        self._wait_for_tasks()

    def emit_warnings(self, stacklevel: int) -> None:
        """`stacklevel` is the caller's. A warning is raised in the job's thread, where its filters may apply."""
        while self._pending_warnings:
            warnings.warn(f"rankdiff_record: {self._pending_warnings.popleft()}", stacklevel=stacklevel + 1)

    def close_worker(self) -> None:
        """Writes what is pending or requested."""
        assert self._worker is not None
        remove_termination_callback(self._write_on_termination)
        self._finalizer.cancel()
        _open_writers.pop(self._directory.path, None)
        if self._ring:
            self._submit_task(self._ring.write_requested_steps)
        self._worker.stop_thread()
        self._worker = self._ring = None
        self.emit_warnings(1)

    def _close_at_exit(self) -> None:
        if self._ring and (error := find_unhandled_exception()):
            self._submit_task(partial(self._ring.request_failed_steps, f"{type(error).__name__}: {error}"))
        self.close_worker()

    def _write_on_termination(self) -> None:
        if self._ring is None:
            return
        session = self._pop_session()
        self._submit_task(partial(self._ring.request_failed_steps, "SIGTERM", session.header.step if session else None))
        if session:
            results: list[HostTrace] = []

            def interrupt_session() -> None:
                session.interrupt()
                results.append(copy_to_host(session.trace))

            # A collective that hangs on a device blocks every transfer from it.
            thread = threading.Thread(target=interrupt_session, daemon=True)
            thread.start()
            thread.join(DEVICE_TIMEOUT_SECONDS)
            header = replace(session.header, status=Status.RAISED, error="the process received SIGTERM")
            self._submit_step(header, results[0] if results else copy_without_measurements(session.trace))
        self._wait_for_tasks()

    def _pop_session(self) -> Session | None:
        try:
            return self._open_sessions.pop()
        except IndexError:
            return None

    def _submit_task(self, task: Task) -> None:
        if self._worker:
            self._worker.submit_task(task)
        else:
            task()

    def _wait_for_tasks(self) -> None:
        if self._worker:
            self._worker.wait_for_tasks()

    def _submit_step(self, header: Header, host_trace: HostTrace) -> None:
        self._submit_task(partial(self._store_step, header, host_trace))

    def _store_step(self, header: Header, host_trace: HostTrace) -> None:
        trace = host_trace.trace
        try:
            with compat.disable_torch_function(), compat.disable_transforms():
                arrays = convert_trace(header, trace, host_trace.encoder or ValueEncoder(()))
        except Exception as error:
            trace.failure = describe_exception(error)
        if trace.failure:
            arrays = self._convert_failure(header, trace.failure)
        elif header.status is Status.COMPLETE and not any(call.kind is CallKind.FORWARD for call in trace.calls):
            self._add_warning("no calls", f"no module was called in step {header.step}")
        (self._ring.add_step if self._ring else self._write_step)(header, arrays)

    def _convert_failure(self, header: Header, failure: str) -> Arrays:
        if header.status is Status.COMPLETE:
            header.status, header.error = Status.FAILED, failure
        path = self._directory.get_trace_path(header.step)
        self._add_warning("failure", f"{path} is incomplete, and the job goes on: {failure}")
        return convert_trace(header, Trace(), ValueEncoder(()))

    def _write_step(self, header: Header, arrays: Arrays) -> None:
        for _ in range(2):
            try:
                self._directory.write_trace(header.step, arrays)
                break
            except Exception as error:
                # After a full disk, a trace without calls may still fit.
                arrays = self._convert_failure(header, describe_exception(error))
        if header.step in self._complete_steps and header.status is not Status.FAILED:
            self._add_warning("repetition", f"step {header.step} was recorded twice; the first trace moved to earlier/")
        if header.status is Status.COMPLETE:
            self._complete_steps.add(header.step)

    def _add_warning(self, topic: str, message: str) -> None:
        if topic not in self._warning_topics:
            self._warning_topics.add(topic)
            self._pending_warnings.append(message)


def close_earlier_writer(path: Path) -> None:
    """An earlier recorder of this process may still be writing into `path`."""
    if writer := _open_writers.get(path):
        writer.close_worker()
