"""Holds the last steps in memory until this rank or another one requests them."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .archive import Arrays
from .directory import RunDirectory
from .trace import Header, Status
from .triggers import TriggerDetector

# A rank can end this many further steps before it sees another rank's request: 1, and 1 more under `background`.
MAX_REQUEST_DELAY = 2

logger = logging.getLogger("rankdiff_record")


@dataclass(slots=True)
class HeldStep:
    header: Header
    arrays: Arrays | None  # None once they are written.


class StepRing:
    """Not thread-safe."""

    def __init__(self, step_count: int, directory: RunDirectory, write_step: Callable[[Header, Arrays], None]) -> None:
        self._step_count, self._directory, self._write_step = step_count, directory, write_step
        self._steps: deque[HeldStep] = deque(maxlen=step_count + (MAX_REQUEST_DELAY if directory.world_size > 1 else 0))
        self._requests: set[range] = set()
        self._detector = TriggerDetector()

    def add_step(self, header: Header, arrays: Arrays) -> None:
        self._steps.append(HeldStep(header, arrays))
        if header.status is Status.RAISED:
            self.request_failed_steps(header.error)
        elif reason := self._detector.check_step(header.step, arrays):
            self.request_steps(f"in step {header.step}, {reason}")
        else:
            self.write_requested_steps()

    def request_steps(self, reason: str = "", open_step: int | None = None) -> None:
        """Makes every rank write the last steps, and `open_step` once it is added."""
        numbers = [held.header.step for held in self._steps][-self._step_count :]
        numbers += [] if open_step is None else [open_step]
        if not numbers:
            return
        request = range(min(numbers), max(numbers) + 1)
        self._requests.add(request)
        self._directory.publish_request(request)
        self.write_requested_steps()
        if reason:
            logger.warning(
                "rankdiff_record wrote steps %d-%d to %s: %s", request[0], request[-1], self._directory.path, reason
            )

    def request_failed_steps(self, reason: str, open_step: int | None = None) -> None:
        """One rank's failure ends the others. They adopt its request, since it may be unable to serve theirs."""
        self.write_requested_steps()
        latest_step = self._steps[-1].header.step if open_step is None and self._steps else open_step
        if not any(latest_step in request for request in self._requests):
            self.request_steps(reason, open_step)

    def write_requested_steps(self) -> None:
        self._requests |= self._directory.list_requests()
        for held in self._steps:
            if held.arrays is not None and any(held.header.step in request for request in self._requests):
                arrays, held.arrays = held.arrays, None
                self._write_step(held.header, arrays)
