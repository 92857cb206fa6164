"""Records each call of a module: its inputs as the caller passes them, and its outputs as the caller receives them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from . import compat
from .backward import BackwardRecorder
from .graph import Edge, GraphIndex
from .guard import guarded
from .leaves import flatten_items, flatten_result
from .model import ModelIndex, ModuleEntry, has_forward, read_settings, unwrap_module
from .patching import SuspendablePatches, intercept_function, replace_attribute
from .recomputation import RecomputationLinker, Region
from .stacks import capture_stack, is_shape_inference
from .trace import Call, CallFlag, CallKind, Trace, Value
from .updates import UpdateLog
from .values import ValueCache, measure_tensor
from .watcher import FunctionWatcher
from .weights import WeightRecorder


@dataclass(slots=True, eq=False)
class OpenCall:
    call: Call
    entry: ModuleEntry
    frame_id: int
    region: Region | None  # Set for a recomputation.
    is_compiled_wrapper: bool = False
    has_deferred_weights: bool = False
    has_children: bool = False
    input_edges: list[Edge] = field(default_factory=list)
    pre_hook: torch.utils.hooks.RemovableHandle | None = None

    def builds_graph(self) -> bool:
        """Checkpointing that is not reentrant discards the graph of its recomputation."""
        return self.region is None or self.region.is_reentrant


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.open_calls: list[OpenCall] = []
        self.region: Region | None = None
        self.region_key: object = None


class CallRecorder:
    def __init__(
        self,
        trace: Trace,
        index: ModelIndex,
        weights: WeightRecorder,
        graph: GraphIndex,
        backward: BackwardRecorder,
        updates: UpdateLog,
        watcher: FunctionWatcher,
    ) -> None:
        self.trace = trace
        self._activations = ValueCache()
        self.linker = RecomputationLinker()
        self._entries = index.entries
        self._weights, self._graph, self._backward, self._updates = weights, graph, backward, updates
        self._watcher = watcher
        self._thread = ThreadState()
        self._entry_points = [each for each in self._entries.values() if each.is_entry_point]
        self.patches = SuspendablePatches(self._patch_modules)

    def install(self, hooks: ExitStack) -> None:
        hooks.enter_context(self.patches.activate())

    def _patch_modules(self, hooks: ExitStack) -> None:
        """Patches the class, which encloses all hooks of a module and leaves nothing in it for deepcopy or pickle."""
        original_call = nn.Module.__call__

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A torch.compile inside the step binds this function, and keeps it.
            if compat.is_compiling() or nn.Module.__call__ is original_call:
                return original_call(module, *args, **kwargs)
            return self._call_module(module, original_call, (module,), args, kwargs)

        hooks.enter_context(replace_attribute(nn.Module, "__call__", call_module))
        functions: dict[object, nn.Module | None] = {}
        for entry in self._entry_points:
            if has_forward(entry.module):
                forward = entry.module.forward
                is_method = isinstance(forward, MethodType)
                functions[forward.__func__ if is_method else forward] = None if is_method else entry.module
        for function, module in functions.items():
            if isinstance(function, FunctionType):
                hooks.enter_context(intercept_function(function, partial(self._call_forward, module)))

    def get_innermost_open_call(self) -> OpenCall | None:
        open_calls = self._thread.open_calls
        return open_calls[-1] if open_calls else None

    def get_innermost_call(self) -> Call | None:
        opened = self.get_innermost_open_call()
        return opened.call if opened else None

    def add_inferred_call(self, entry: ModuleEntry, parent: Call | None, stack: str) -> Call:
        """Adds a call inside compiled code, with the module's weights and settings."""
        self._updates.begin_forward()
        call = Call(CallKind.FORWARD, entry.row, parent, stack=stack, flags=CallFlag.COMPILED)
        entry.was_called = True
        self.linker.add_call(self.trace.add_call(call), compat.get_next_sequence_number(), None)
        if entry.is_selected:
            call.slots.update(read_settings(entry.module))
        self._record_weights(entry, call, True)
        return call

    def record_deferred_weights(self, opened: OpenCall) -> None:
        if opened.has_deferred_weights:
            opened.has_deferred_weights = False
            self._record_weights(opened.entry, opened.call, True)

    def invalidate_values(self, tensors: list[Tensor]) -> None:
        """A collective writes `tensors` without incrementing their versions."""
        self._activations.clear()
        if self._updates.find_weights(tensors):
            self._weights.invalidate_cache()

    def _call_forward(self, owner: nn.Module | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records `model.forward(...)`. Without an `owner`, `forward` is a method, and args[0] is the module."""
        if compat.is_compiling() or (owner is None and not args):
            return forward(*args, **kwargs)
        module, bound_count = (args[0], 1) if owner is None else (owner, 0)
        open_calls = self._thread.open_calls
        if open_calls and open_calls[-1].entry.module is module:
            return forward(*args, **kwargs)
        return self._call_module(module, forward, args[:bound_count], args[bound_count:], kwargs, runs_hooks=False)

    def _call_module(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        bound_args: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        runs_hooks: bool = True,
    ) -> Any:
        # Under a function mode, modules such as MultiheadAttention avoid their fused kernels.
        with self._watcher.suspend():
            opened = self._begin_call(module, id(sys._getframe()), args, kwargs, runs_hooks)
            if opened is None:
                return function(*bound_args, *args, **kwargs)
            try:
                result = function(*bound_args, *args, **kwargs)
                opened.call.flags &= ~CallFlag.DID_NOT_RETURN
                self._record_outputs(opened, result, args, kwargs)
                return result
            finally:
                self._close_call(opened)

    @guarded
    def _begin_call(
        self, module: nn.Module, frame_id: int, args: tuple[Any, ...], kwargs: dict[str, Any], runs_hooks: bool
    ) -> OpenCall | None:
        # The call of torch.compile's wrapper stands for that of the wrapped module, which Dynamo inlines.
        is_wrapper = id(module) not in self._entries and isinstance(module, nn.Module) and compat.is_compiled(module)
        entry = self._entries.get(id(unwrap_module(module) if is_wrapper else module))
        if entry is None or compat.is_jit_tracing():
            return None
        open_calls = self._thread.open_calls
        parent = open_calls[-1] if open_calls else None
        if parent is not None and parent.is_compiled_wrapper and parent.entry is entry:
            return None
        stack = capture_stack(parent.frame_id, parent.call.stack) if parent else capture_stack()
        call = Call(CallKind.FORWARD, entry.row, self.get_innermost_call(), stack=stack, flags=CallFlag.DID_NOT_RETURN)
        opened = OpenCall(call, entry, frame_id, None, is_wrapper)
        if parent is None and is_shape_inference(stack):
            call.kind, self.trace.is_paused = CallKind.SHAPE_INFERENCE, True
            open_calls.append(opened)
            self.trace.add_call(call)
            return opened
        if not compat.is_in_backward():
            self._updates.begin_forward()
        else:
            call.flags |= CallFlag.IN_BACKWARD
            if entry.was_called:
                call.kind, opened.region = (
                    CallKind.RECOMPUTATION,
                    (parent and parent.region) or self._find_region(stack),
                )
        entry.was_called = True
        self.linker.add_call(self.trace.add_call(call), compat.get_next_sequence_number(), opened.region)
        if parent is not None:
            parent.has_children = True
        if entry.is_selected and opened.builds_graph():
            self._record_inputs(opened, args, kwargs)
        if entry.parameters or entry.gathered_parameters or compat.get_own_buffers(entry.module):
            has_pre_hooks = runs_hooks and compat.has_forward_pre_hooks(entry.module)
            if (has_pre_hooks or entry.gathered_parameters) and compat.is_compiled(module):
                # Another pre-hook would cause a recompilation.
                opened.has_deferred_weights = True
            elif has_pre_hooks and not isinstance(entry.module, torch.jit.ScriptModule):
                # As the last pre-hook, it finds the weights that a sharded model has gathered.
                opened.pre_hook = entry.module.register_forward_pre_hook(partial(self._finish_pre_hooks, opened))
            else:
                self._record_weights(entry, call, torch.is_grad_enabled())
        open_calls.append(opened)
        return opened

    def _find_region(self, stack: str) -> Region:
        node, thread = compat.get_current_node(), self._thread
        sequence_number = -1 if node is None else compat.get_sequence_number(node)
        key = (sequence_number, self._graph.pass_count, self._backward.depth)
        if thread.region is None or thread.region_key != key:
            thread.region = Region(sequence_number, ", in unpack_hook," not in stack, self._backward.depth)
            thread.region_key = key
        return thread.region

    def _record_inputs(self, opened: OpenCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = opened.call
        is_forward, is_grad_enabled = call.kind is CallKind.FORWARD, torch.is_grad_enabled()
        tensors = []
        for path, leaf in flatten_items([*enumerate(args), *kwargs.items()]):
            value = None
            if isinstance(leaf, Value):
                value = leaf
            else:
                if is_forward:
                    value = self._measure_input(leaf, is_grad_enabled)
                if is_grad_enabled and leaf.requires_grad:
                    self._graph.link_value(leaf, value, call.parent)
                    tensors.append((path, leaf))
            if is_forward and value is not None:
                call.slots["input." + path] = value
        if tensors:
            opened.input_edges = self._graph.open_taps(call, tensors)
        if is_forward:
            call.slots.update(read_settings(opened.entry.module))

    def _measure_input(self, tensor: Tensor, is_grad_enabled: bool) -> Value:
        """Without autograd, kernels write in place and leave the version unchanged."""
        value = self._weights.find_value(tensor) if isinstance(tensor, nn.Parameter) else None
        if value is None and is_grad_enabled and not tensor.is_inference():
            value = self._activations.find(tensor) or self._activations.store(tensor, measure_tensor(tensor))
        return value or measure_tensor(tensor)

    def _finish_pre_hooks(self, opened: OpenCall, *_: object) -> None:
        open_calls = self._thread.open_calls
        # Another thread may be calling the same module.
        if opened.pre_hook is not None and open_calls and open_calls[-1] is opened:
            opened.pre_hook.remove()
            self._record_weights(opened.entry, opened.call, torch.is_grad_enabled())

    @guarded
    def _record_weights(self, entry: ModuleEntry, call: Call, needs_gradients: bool) -> None:
        if entry.is_selected and call.kind is CallKind.FORWARD:
            self._weights.measure_weights(entry, call.slots)
        if needs_gradients:
            for parameter in (*entry.parameters.values(), *entry.gathered_parameters):
                self._backward.hook_parameter(parameter)

    @guarded
    def _record_outputs(self, opened: OpenCall, result: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not opened.entry.is_selected:
            return
        if result is None:  # Then it can only have written into its arguments.
            items = [*enumerate(args), *kwargs.items()]
            result = {f"argument_{key}": value.detach() for key, value in items if isinstance(value, Tensor)}
        call, is_grad_enabled = opened.call, torch.is_grad_enabled()
        is_forward = call.kind is CallKind.FORWARD
        for path, leaf in flatten_result(result, enters_objects=is_forward and call.parent is None):
            value = call.slots["output." + path] = leaf if isinstance(leaf, Value) else measure_tensor(leaf)
            if isinstance(leaf, Value):
                continue
            if is_grad_enabled:
                self._activations.store(leaf, value)
            if leaf.requires_grad and opened.builds_graph():
                self._graph.link_value(leaf, value if is_forward else None, call, has_sources=opened.has_children)
                self._graph.listen_to_output(call, path, leaf, opened.input_edges)

    def _close_call(self, opened: OpenCall) -> None:
        self._thread.open_calls.pop()
        self._graph.close_taps(opened.input_edges)
        if opened.pre_hook is not None:
            opened.pre_hook.remove()
        if opened.call.kind is CallKind.SHAPE_INFERENCE:
            self.trace.is_paused = False
