"""Records an unmodified script: finds where each of its steps begins and ends."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import compat
from .directory import get_rank_and_world_size
from .discovery import find_models, list_parameter_ids
from .guard import describe_exception
from .model import unwrap_module
from .patching import SuspendablePatches, intercept_attribute, replace_attribute
from .recorder import Recorder
from .writer import find_unhandled_exception


def print_message(message: str) -> None:
    print(f"rankdiff_record: {message}", file=sys.stderr, flush=True)


class AutomaticRecorder:
    """A step begins with a model's call under autograd, and ends when each optimizer has stepped.

    While the process has no optimizer, a step is one call of a model, with its backward pass if it has one.
    """

    def __init__(self, directory: str, step_intervals: Sequence[Sequence[int]] | None, **recorder_options: Any) -> None:
        self._directory, self._recorder_options = directory, recorder_options
        self._step_ranges = [range(first, last + 1) for first, last in step_intervals or [(0, sys.maxsize)]]
        self._recorder: Recorder | None = None
        self._step_number = 0
        self._step: ExitStack | None = None
        self._step_process_id = 0
        self._is_finished = False
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # An ordered set.
        self._stepped_optimizers: list[Optimizer] = []
        self._is_in_optimizer = self._is_in_backward = False
        # Applied only between steps and outside modules, so that Dynamo traces the same program as without it.
        self._call_patch = SuspendablePatches(self._patch_module_call)
        self._call_patch_activation = ExitStack()
        self._permanent_hooks = ExitStack()

    def install_hooks(self) -> None:
        hooks = self._permanent_hooks
        hooks.enter_context(intercept_attribute(Optimizer, "__init__", self._register_optimizer))
        hooks.enter_context(compat.intercept_optimizer_steps(self._run_optimizer))
        hooks.enter_context(intercept_attribute(torch.amp.GradScaler, "update", self._update_scaler))
        self._call_patch_activation.enter_context(self._call_patch.activate())
        atexit.register(self._end_step_at_exit)

    def _patch_module_call(self, hooks: ExitStack) -> None:
        original_call = nn.Module.__call__

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # torch.compile binds this function, and keeps it.
            if compat.is_compiling() or nn.Module.__call__ is not call_module:
                return original_call(module, *args, **kwargs)
            return self._call_between_steps(module, args, kwargs)

        hooks.enter_context(replace_attribute(nn.Module, "__call__", call_module))

    def _call_between_steps(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_evaluation = bool(self._optimizers) and not torch.is_grad_enabled()
        is_preprocessing = next(module.parameters(), None) is None or torch.utils.data.get_worker_info() is not None
        if is_evaluation or is_preprocessing or compat.is_jit_tracing():
            with self._call_patch.suspend():
                return nn.Module.__call__(module, *args, **kwargs)
        self._begin_step(module)
        try:
            result = nn.Module.__call__(module, *args, **kwargs)
        except BaseException as error:
            self._end_step(error)
            raise
        if not self._optimizers and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())):
            self._end_step()
        return result

    def _register_optimizer(
        self, initialize: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        initialize(optimizer, *args, **kwargs)
        self._optimizers[optimizer] = None

    def _run_optimizer(self, step: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or self._is_in_optimizer or self._is_finished:
            return step(optimizer, *args, **kwargs)
        self._optimizers.setdefault(optimizer)  # An unpickled optimizer has not been registered.
        if self._step is None:  # The forward pass is in the optimizer's closure, as under Lightning.
            self._begin_step(None)
        self._is_in_optimizer = True
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._is_in_optimizer = False
        is_repeated = optimizer in self._stepped_optimizers
        self._stepped_optimizers.append(optimizer)
        pending_optimizers = self._list_pending_optimizers()
        if is_repeated:  # The others are unused, or step less often.
            for each in pending_optimizers:
                del self._optimizers[each]
        if is_repeated or not pending_optimizers:
            self._end_step()
        return result

    def _list_pending_optimizers(self) -> list[Optimizer]:
        """An optimizer that shares a parameter with one that has stepped is nested in it, or was replaced by it."""
        updated_ids = {key for optimizer in self._stepped_optimizers for key in list_parameter_ids(optimizer)}
        return [each for each in self._optimizers if (ids := list_parameter_ids(each)) and updated_ids.isdisjoint(ids)]

    def _update_scaler(self, update: Callable[..., None], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        """After an overflow the scaler has skipped the optimizer's step."""
        if scaler.is_enabled() and not self._is_in_optimizer:
            self._end_step()
        update(scaler, *args, **kwargs)

    def _run_backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """A function mode calls `Tensor.backward` again, inside the job's call."""
        is_nested, self._is_in_backward = self._is_in_backward, True
        try:
            backward(*args, **kwargs)
        finally:
            self._is_in_backward = is_nested
        if not is_nested and not self._optimizers:
            self._end_step()

    def _create_recorder(self, called_module: nn.Module | None) -> Recorder:
        optimizers = list(self._optimizers)
        models = find_models(called_module, optimizers)
        if not models:
            raise LookupError("no module owns the optimizer's parameters")
        recorder = Recorder(
            self._directory, models if len(models) > 1 else next(iter(models.values())), **self._recorder_options
        )
        rank, world_size = get_rank_and_world_size()
        if rank == 0:
            model_names = ", ".join(
                f"{name} ({len(list(unwrap_module(model).modules()))} modules)" for name, model in models.items()
            )
            optimizer_names = " and ".join(f"{type(optimizer).__name__}.step()" for optimizer in optimizers)
            step_end = optimizer_names or "each call and its backward pass, since there is no optimizer"
            ranks = f" on {world_size} ranks" if world_size > 1 else ""
            print_message(f"recording {model_names}{ranks} into {self._directory}; a step ends after {step_end}")
        return recorder

    def _begin_step(self, called_module: nn.Module | None) -> None:
        self._step, self._step_process_id = ExitStack(), os.getpid()
        self._step.enter_context(self._call_patch.suspend())
        if not self._optimizers:
            self._step.enter_context(intercept_attribute(torch.Tensor, "backward", self._run_backward))
        if any(self._step_number in steps for steps in self._step_ranges):
            try:
                self._recorder = self._recorder or self._create_recorder(called_module)
                self._step.enter_context(self._recorder.step(self._step_number))
            except Exception as error:
                print_message(f"the job goes on without recording: {describe_exception(error)}")
                self._step_ranges = []
                self._end_step()

    def _end_step(self, error: BaseException | None = None) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._stepped_optimizers.clear()
        self._step_number += 1
        step.__exit__(type(error) if error else None, error, None)
        if all(self._step_number >= steps.stop for steps in self._step_ranges):
            self._is_finished, self._recorder = True, None
            self._call_patch_activation.close()

    def _end_step_at_exit(self) -> None:
        if os.getpid() == self._step_process_id:  # A forked process inherits the open step.
            self._end_step(find_unhandled_exception())
