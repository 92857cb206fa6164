"""Runs callbacks on SIGTERM, also while the main thread is blocked in native code, as in a collective that hangs.

Python runs a signal's handler only between the main thread's bytecodes, but writes to the wakeup descriptor at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

# torchrun and Slurm send SIGKILL 30 s after SIGTERM by default.
TIMEOUT_SECONDS = 25.0


def terminate_process() -> None:
    """Takes SIGTERM's default action. `signal.signal` works only in the main thread."""
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    os.kill(os.getpid(), signal.SIGTERM)


class TerminationWatcher:
    """Create it in the main thread. After the callbacks, SIGTERM has the effect that it had before."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], None]] = []
        self._callback_lock = threading.Lock()
        self._read_descriptor, self._write_descriptor = os.pipe()
        os.set_blocking(self._write_descriptor, False)
        self._previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        self._previous_descriptor = signal.set_wakeup_fd(self._write_descriptor, warn_on_full_buffer=False)
        threading.Thread(target=self._watch_descriptor, name="rankdiff-sigterm", daemon=True).start()

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle_signal

    def _run_callbacks(self) -> None:
        with self._callback_lock:
            for callback in list(self.callbacks):
                callback()

    def _process_signal(self) -> None:
        """Both the main thread and the watching thread may call this for one signal."""
        with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
            thread = threading.Thread(target=self._run_callbacks, daemon=True)
            thread.start()
            thread.join(TIMEOUT_SECONDS)
        if self._previous_handler == signal.SIG_DFL and self._is_installed():
            terminate_process()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._process_signal()
        if callable(self._previous_handler):
            self._previous_handler(number, frame)

    def _watch_descriptor(self) -> None:
        while numbers := os.read(self._read_descriptor, 64):
            if self._previous_descriptor >= 0:  # An event loop's.
                with contextlib.suppress(OSError):
                    os.write(self._previous_descriptor, numbers)
            if signal.SIGTERM in numbers:
                self._process_signal()

    def uninstall_in_child(self) -> None:
        """A forked process shares the descriptor, so its own SIGTERM would reach its parent."""
        if self._is_installed():
            signal.signal(signal.SIGTERM, self._previous_handler)
        if (descriptor := signal.set_wakeup_fd(-1)) != self._write_descriptor:
            signal.set_wakeup_fd(descriptor)
        os.close(self._read_descriptor)
        os.close(self._write_descriptor)


_watchers: list[TerminationWatcher] = []  # At most one.
_signal_masks: dict[int, set[int | signal.Signals]] = {}  # Of the threads that are forking.


def _block_before_fork() -> None:
    """A child may be terminated before it has uninstalled the watcher."""
    if _watchers:
        _signal_masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _unblock_after_fork() -> None:
    if (mask := _signal_masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_in_child() -> None:
    if _watchers:
        _watchers.pop().uninstall_in_child()
    _unblock_after_fork()


os.register_at_fork(before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_reset_in_child)


def add_termination_callback(callback: Callable[[], None]) -> bool:
    """`callback` runs in another thread, up to twice for one signal. Returns False if no handler can be installed."""
    if not _watchers:
        # The handler is None if native code installed it, and Python cannot call that.
        is_replaceable = signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN)
        if not is_replaceable or threading.current_thread() is not threading.main_thread():
            return False
        _watchers.append(TerminationWatcher())
    _watchers[0].callbacks.append(callback)
    return True


def remove_termination_callback(callback: Callable[[], None]) -> None:
    for watcher in _watchers:
        watcher.callbacks = [each for each in watcher.callbacks if each != callback]
