"""Tracks the factor by which a GradScaler has multiplied the loss, and which gradients still carry it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from . import compat
from .guard import guarded
from .patching import intercept_attribute
from .trace import Trace, Value
from .values import create_device_scalar


def list_subclasses(base: type) -> list[type]:
    return [base, *(each for subclass in base.__subclasses__() for each in list_subclasses(subclass))]


class LossScaleTracker:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._scale: Tensor | None = None
        self._has_scaled_loss = False
        self._unscaled_ids: set[int] = set()

    def install(self, hooks: ExitStack) -> None:
        for scaler_type in dict.fromkeys(list_subclasses(torch.amp.GradScaler)):
            for name, interceptor in ("scale", self._scale_loss), ("unscale_", self._unscale_gradients):
                if name in vars(scaler_type):
                    hooks.enter_context(intercept_attribute(scaler_type, name, interceptor))

    def _scale_loss(self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = scale(scaler, *args, **kwargs)
        self._copy_scale(scaler)
        return result

    def _unscale_gradients(
        self, unscale: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = unscale(scaler, optimizer, *args, **kwargs)
        self._mark_unscaled(optimizer)
        return result

    @guarded
    def _copy_scale(self, scaler: Any) -> None:
        scale = compat.get_loss_scale(scaler)
        if scale is not None:
            self._scale, self._has_scaled_loss = scale.clone(), True

    @guarded
    def _mark_unscaled(self, optimizer: Any) -> None:
        self._unscaled_ids.update(id(tensor) for group in optimizer.param_groups for tensor in group["params"])

    def begin_backward(self) -> Value | None:
        """Returns the scale if a loss was scaled since the last backward pass."""
        if not self._has_scaled_loss or self._scale is None:
            return None
        self._has_scaled_loss = False
        self._unscaled_ids.clear()
        return create_device_scalar(self._scale)

    def get_scale(self, tensor: Tensor) -> Tensor | None:
        """Returns the scale that the gradient of `tensor` carries."""
        return None if id(tensor) in self._unscaled_ids else self._scale
