"""Watches what the job's own code does to gradients and weights, outside modules, backward passes and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import compat
from .gradients import GradientTracker
from .optimizers import OptimizerRecorder

# What a norm or a clipping begins with. The prefixes `_foreach_` and `linalg_`, and underscores, are removed.
NORM_NAMES = frozenset(
    "norm vector_norm matrix_norm frobenius_norm powsum square pow abs clamp clamp_min clamp_max clip".split()
)
PRODUCT_NAMES = frozenset("mul multiply dot vdot inner vecdot matmul".split())
ASSIGNING_OPERATORS = frozenset("__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __setitem__".split())
METADATA_METHODS = frozenset("requires_grad_ detach_ share_memory_".split())


class Effect(Enum):
    NORM = auto()
    PRODUCT = auto()  # A sum of squares, if both operands are the same.
    CLAMP = auto()  # In place: it clips a gradient, or writes a weight.
    WRITE = auto()
    ZERO = auto()
    ASSIGNMENT = auto()


@functools.cache
def classify_function(name: str) -> Effect | None:
    name = name.partition(".")[0]  # An operator's name ends with its overload.
    stem = name.removeprefix("_foreach_").removeprefix("linalg_").strip("_")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in METADATA_METHODS
    if name == "__set__":
        return Effect.ASSIGNMENT
    if stem == "zero":
        return Effect.ZERO
    if stem in NORM_NAMES:
        return Effect.CLAMP if is_in_place else Effect.NORM
    if is_in_place or name in ASSIGNING_OPERATORS:
        return Effect.WRITE
    return Effect.PRODUCT if stem in PRODUCT_NAMES else None


def list_tensors(operand: object) -> list[Tensor]:
    return [each for each in (operand if isinstance(operand, list | tuple) else [operand]) if isinstance(each, Tensor)]


def is_same_view(left: object, right: object) -> bool:
    if left is right:
        return True
    if type(left) is not Tensor or type(right) is not Tensor:
        return False
    base = compat.get_view_base(left)
    return base is not None and base is compat.get_view_base(right)


class FunctionWatcher(TorchFunctionMode):  # type: ignore[misc]
    """Is on the mode stack for the whole step, so that the job's own modes nest inside it."""

    def __init__(self, gradients: GradientTracker, optimizers: OptimizerRecorder) -> None:
        super().__init__()
        self._gradients, self._optimizers = gradients, optimizers
        self._is_inside_norm = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        compat.insert_function_mode(self)
        try:
            yield
        finally:
            compat.remove_function_mode(self)

    def suspend(self) -> AbstractContextManager[None]:
        return self._suspend() if compat.get_function_mode_count() else compat.NO_CONTEXT

    @contextmanager
    def _suspend(self) -> Iterator[None]:
        depth = compat.remove_function_mode(self)
        try:
            yield
        finally:
            if depth is not None:
                compat.insert_function_mode(self, depth)

    def observe_reduction(self, tensors: list[Tensor], stack: str, rank_count: int) -> None:
        """A norm of a DTensor, and an optimizer, reduce partial gradients into copies and leave them unchanged."""
        if not self._is_inside_norm and not self._optimizers.is_stepping():
            self._gradients.observe_reduction(tensors, stack, rank_count)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_ignored = compat.is_compiling() or self._optimizers.is_stepping()
        effect = None if is_ignored else classify_function(getattr(function, "__name__", ""))
        if effect is None:
            return function(*args, **kwargs)
        operands = list_tensors(args[0] if args else next(iter(kwargs.values()), None))
        if effect is Effect.ASSIGNMENT:
            attribute = getattr(getattr(function, "__self__", None), "__name__", "")
            if attribute == "data":
                self._optimizers.observe_write(operands)
            elif attribute == "grad" and args[1] is None:
                self._gradients.observe_removal(args[0])
        elif effect is Effect.ZERO:
            self._gradients.observe_zeroing(operands)
            self._optimizers.observe_write(operands)
        elif effect in (Effect.WRITE, Effect.CLAMP):
            self._optimizers.observe_write(operands)
        if effect in (Effect.NORM, Effect.CLAMP) or (
            effect is Effect.PRODUCT and len(args) > 1 and is_same_view(*args[:2])
        ):
            self._gradients.observe_norm(operands)
            self._is_inside_norm = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_inside_norm = False
