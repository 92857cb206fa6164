"""Records backward passes: the loss, and the gradients of module calls and of parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import compat
from .gradients import GradientTracker
from .graph import GraphIndex
from .guard import guarded
from .model import ModuleEntry
from .parameters import Parameter, get_current_tensor
from .stacks import capture_stack, is_shape_inference
from .trace import Call, CallKind, Trace, Value
from .values import measure_tensor
from .watcher import FunctionWatcher


@dataclass(slots=True, eq=False)
class GradientCall:
    """A call of kind GRADIENT, and the forward calls whose backward calls the same pass has begun."""

    call: Call
    forward_calls: dict[Call, Call] = field(default_factory=dict)


def find_outermost_call(call: Call) -> Call:
    while True:
        if call.kind is CallKind.RECOMPUTATION and call.forward_call is not None:
            call = call.forward_call
        elif call.parent is not None:
            call = call.parent
        else:
            return call


class BackwardRecorder:
    def __init__(self, trace: Trace, graph: GraphIndex, gradients: GradientTracker, watcher: FunctionWatcher) -> None:
        self.trace = trace
        self.depth = 0  # Reentrant checkpointing nests backward passes.
        self.pass_end_callbacks: list[Callable[[], None]] = []
        self._graph, self._gradients, self._watcher = graph, gradients, watcher
        self._hooks = ExitStack()
        self._hooked_tensors: dict[int, weakref.ref[Tensor]] = {}
        self._open_gradient_calls: dict[ModuleEntry, Call] = {}
        self._gradient_calls: list[GradientCall] = []

    def install(self, hooks: ExitStack, parameters: list[Parameter]) -> None:
        hooks.enter_context(self._hooks)
        hooks.enter_context(compat.intercept_backward(self._run_backward))
        for parameter in parameters:
            # FSDP's gathered weights exist only during a call.
            if parameter.trained.piece is None:
                self.hook_parameter(parameter)

    def hook_parameter(self, parameter: Parameter) -> None:
        """Hooks the tensor that the parameter's module uses now."""
        entry, name = parameter.owners[0]
        tensor = get_current_tensor(entry.module, name)
        if not parameter.is_selected or tensor is None or not tensor.requires_grad:
            return
        hooked = self._hooked_tensors.get(id(tensor))
        if hooked is not None and hooked() is tensor:
            return
        if not compat.is_transformed(tensor) and not torch.nn.parameter.is_lazy(tensor):
            self._hooked_tensors[id(tensor)] = weakref.ref(tensor)
            hook = torch.utils.hooks.unserializable_hook(partial(self._record_parameter_gradient, parameter))
            self._hooks.enter_context(tensor.register_hook(hook))

    def _run_backward(self, run_backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling():  # AOTAutograd traces a backward graph.
            return run_backward(*args, **kwargs)
        is_outermost = not compat.is_in_backward()
        is_ignored = is_outermost and self._begin_pass(args, kwargs) is False
        if is_ignored:
            self.trace.is_paused = True
        self.depth += 1
        try:
            with self._watcher.suspend():
                return run_backward(*args, **kwargs)
        finally:
            self.depth -= 1
            if is_ignored:
                self.trace.is_paused = False
            elif is_outermost:
                self._end_pass()

    @guarded
    def _begin_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns False for a pass that is not to be recorded."""
        if self.depth > 0:
            raise RuntimeError("two threads ran backward passes at the same time, which cannot be recorded")
        stack = capture_stack()
        if is_shape_inference(stack):
            return False
        arguments = dict(zip(("tensors", "grad_tensors"), args)) | kwargs
        call = self.trace.add_call(Call(CallKind.LOSS, stack=stack))
        is_seed_given = not compat.is_seed_implicit()
        for index, (root, seed) in enumerate(zip(arguments["tensors"], arguments["grad_tensors"])):
            suffix = f".{index}" if index else ""
            # Megatron frees the data of a stage's output once it is sent, and leaves one uninitialized element.
            if isinstance(root, Tensor) and (seed is None or root.is_nested or root.shape == seed.shape):
                value = call.slots["input.loss" + suffix] = measure_tensor(root)
                self._graph.link_value(root, value, call)
            if is_seed_given and seed is not None:
                call.slots["input.seed" + suffix] = measure_tensor(seed)
        loss_scale = self._gradients.loss_scale.begin_backward()
        if loss_scale is not None:
            call.slots["settings.loss_scale"] = loss_scale
        self._graph.begin_pass()
        self._open_gradient_calls.clear()
        return True

    @guarded
    def _end_pass(self) -> None:
        self._graph.end_pass()
        for callback in self.pass_end_callbacks:
            callback()

    @guarded
    def _record_parameter_gradient(self, parameter: Parameter, gradient: Tensor | None) -> None:
        """`gradient` is this pass's own, before it is accumulated."""
        self._gradients.mark_gradient(parameter)
        # A fused kernel has added it to `main_grad` already, and this one is a placeholder.
        if gradient is None or getattr(parameter.trained.tensor, "grad_added_to_main_grad", False):
            return
        value = measure_tensor(gradient, True)
        for entry, name in parameter.owners:
            if entry.is_selected:
                self._add_gradient_slot(entry, "parameters_grad." + name, value)

    def _add_gradient_slot(self, entry: ModuleEntry, name: str, value: Value) -> None:
        call = self._open_gradient_calls.get(entry)
        if call is None or name in call.slots:
            call = self._open_gradient_calls[entry] = self.trace.add_call(Call(CallKind.GRADIENT, entry.row))
            self._gradient_calls.append(GradientCall(call, self._graph.backward_calls))
        call.slots[name] = value

    def link_forward_calls(self) -> None:
        """Sets `forward_call` of the gradient calls and backward calls, once that of each recomputation is set."""
        positions = {call: position for position, call in enumerate(self.trace.calls)}
        forward_calls: dict[Call, Call] | None = None
        outermost_calls: list[Call] = []
        for gradient in self._gradient_calls:
            # A pass that computes only weights' gradients begins no backward call, and continues the pass before it.
            if gradient.forward_calls is not forward_calls and gradient.forward_calls:
                forward_calls = gradient.forward_calls
                outermost_calls = sorted(
                    {find_outermost_call(call) for call in forward_calls}, key=positions.__getitem__
                )
            module = gradient.call.module
            enclosing_calls = [call for call in outermost_calls if module and module.is_within(call.module)]
            gradient.call.forward_call = next(reversed(enclosing_calls or outermost_calls), None)
        for call in self.trace.calls:
            if (
                call.kind is CallKind.BACKWARD
                and call.forward_call
                and call.forward_call.kind is CallKind.RECOMPUTATION
            ):
                call.forward_call = call.forward_call.forward_call
