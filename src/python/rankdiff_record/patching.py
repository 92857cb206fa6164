"""Temporary replacements of attributes and functions."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

MISSING = object()
INTERCEPTOR_KEYWORD = "_rankdiff_interceptor"


@contextmanager
def replace_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    """If the job replaces the attribute in the meantime, its replacement stays."""
    original = vars(owner).get(name, MISSING)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if original is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def intercept_attribute(owner: object, name: str, interceptor: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls of the method or function `owner.name` become interceptor(original, *args, **kwargs)."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_interceptor(*args: Any, **kwargs: Any) -> Any:
        return interceptor(original, *args, **kwargs)

    return replace_attribute(owner, name, call_interceptor)


class SuspendablePatches:
    """Patches that are applied while they are activated and no thread suspends them."""

    def __init__(self, apply_patches: Callable[[ExitStack], None]) -> None:
        self._apply_patches = apply_patches
        self._patches = ExitStack()
        self._lock = threading.Lock()
        self._suspension_count = 1

    def activate(self) -> AbstractContextManager[None]:
        return self._add_suspensions(-1)

    def suspend(self) -> AbstractContextManager[None]:
        return self._add_suspensions(1)

    @contextmanager
    def _add_suspensions(self, count: int) -> Iterator[None]:
        try:
            self._update_patches(count)
            yield
        finally:
            self._update_patches(-count)

    def _update_patches(self, count_change: int) -> None:
        with self._lock:
            self._suspension_count += count_change
            self._patches.close()
            if self._suspension_count == 0:
                self._apply_patches(self._patches)


@functools.cache
def compile_trampoline(cell_count: int) -> CodeType:
    """A function accepts new code only if that has as many free variables as the function has closure cells."""
    cells = "".join(f"cell{index}, " for index in range(cell_count))
    source = (
        f"def enclose({cells}):\n"
        f"    def forward(*args, {INTERCEPTOR_KEYWORD}, **kwargs):\n"
        f"        return {INTERCEPTOR_KEYWORD}(*args, **kwargs)\n"
        f"        ({cells})\n"
        f"    return forward\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, f"{__file__}:trampoline", "exec"), namespace)
    code: CodeType = namespace["enclose"](*[None] * cell_count).__code__
    return code


@contextmanager
def intercept_function(function: FunctionType, interceptor: Callable[..., Any]) -> Iterator[None]:
    """Calls of `function` become interceptor(original, *args, **kwargs).

    The function's code is replaced, so this also reaches a bound method that the job obtained earlier.
    """
    code, defaults, keyword_defaults = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, defaults, function.__closure__)
    original.__kwdefaults__, original.__annotations__ = keyword_defaults, function.__annotations__
    vars(original).update(vars(function))
    # inspect.signature and inspect.getsource follow __wrapped__.
    with replace_attribute(function, "__wrapped__", original):
        function.__kwdefaults__ = {
            **(keyword_defaults or {}),
            INTERCEPTOR_KEYWORD: functools.partial(interceptor, original),
        }
        function.__code__ = compile_trampoline(len(code.co_freevars))
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, keyword_defaults
