"""A thread that runs tasks in order."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

Task = Callable[[], None]
IDLE_INTERVAL_SECONDS = 5.0


class Worker:
    """Unlike ThreadPoolExecutor, it takes tasks at exit, and while a signal handler has suspended a caller."""

    def __init__(self, on_error: Callable[[Exception], None], on_idle: Task | None = None) -> None:
        self._on_error, self._on_idle = on_error, on_idle
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_tasks, name="rankdiff-writer", daemon=True)
        self._thread.start()

    def submit_task(self, task: Task) -> None:
        """A forked process has no thread, and runs `task` at once."""
        if self._thread.is_alive():
            self._tasks.put(task)
        else:
            task()

    def wait_for_tasks(self) -> None:
        if self._thread.is_alive():
            barrier = threading.Lock()
            barrier.acquire()
            self._tasks.put(barrier.release)
            barrier.acquire()

    def stop_thread(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _get_task(self) -> Task | None:
        with contextlib.suppress(queue.Empty):
            return self._tasks.get(timeout=IDLE_INTERVAL_SECONDS if self._on_idle else None)
        return self._on_idle

    def _run_tasks(self) -> None:
        while task := self._get_task():
            try:
                task()
            except Exception as error:
                self._on_error(error)
            del task  # It refers to a step's tensors.
