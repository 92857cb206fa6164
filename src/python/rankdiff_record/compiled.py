"""Records the modules inside torch.compile, without changing the compiled code.

The recorder's patches are removed while compiled code runs, so that Dynamo traces and guards the same program in every
step. Kernels in the dispatcher observe the products that the compiled code calls.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import compat, compiler_compat
from .calls import CallRecorder, OpenCall
from .graph import GraphIndex
from .guard import guarded
from .model import ModelIndex, ModuleEntry, has_forward
from .products import PARSERS_BY_OPERATOR, Parser, Product, WeightMatcher, compute_module_output, index_by_weight_shape
from .stacks import capture_stack
from .trace import Call, CallFlag, Module, Trace
from .values import measure_tensor
from .watcher import FunctionWatcher


@dataclass(slots=True, eq=False)
class CompiledRegion:
    """One outermost call of compiled code."""

    enclosing: OpenCall | None
    stack: str
    matcher: WeightMatcher
    first_sequence_number: int = field(default_factory=compat.get_next_sequence_number)
    calls: dict[Module, Call] = field(default_factory=dict)
    repeated_calls: set[Call] = field(default_factory=set)


class CompiledThreadState(threading.local):
    def __init__(self) -> None:
        self.region: CompiledRegion | None = None
        self.is_suspended = False


class CompiledRecorder:
    def __init__(
        self, trace: Trace, index: ModelIndex, calls: CallRecorder, graph: GraphIndex, watcher: FunctionWatcher
    ) -> None:
        self.trace = trace
        self._calls, self._graph, self._watcher = calls, graph, watcher
        self._entries = {entry.row: entry for entry in index.entries.values()}
        self._candidates: dict[Module | None, dict[tuple[int, ...], list[ModuleEntry]]] = {}  # By enclosing module.
        self._regions: dict[int, CompiledRegion] = {}  # By the sequence number of an autograd node.
        self._thread = CompiledThreadState()
        self._hooks = ExitStack()
        self._has_kernels = False

    def install(self, hooks: ExitStack) -> None:
        compiler_compat.intercept_compiled_calls(self._enter_region, hooks.enter_context(self._hooks))

    @contextmanager
    def _enter_region(self) -> Iterator[None]:
        with self._calls.patches.suspend(), self._watcher.suspend():
            self._thread.region = self._create_region()
            try:
                yield
            finally:
                self._thread.region = None

    @guarded
    def _create_region(self) -> CompiledRegion | None:
        """Returns None if the region has no product to record."""
        enclosing = self._calls.get_innermost_open_call()
        if enclosing is not None:
            enclosing.call.flags |= CallFlag.COMPILED
        scope = enclosing.entry.row if enclosing else None
        if scope not in self._candidates:
            self._candidates[scope] = index_by_weight_shape(
                entry
                for row, entry in self._entries.items()
                if scope is None or (row is not scope and row.is_within(scope))
            )
        if compat.is_in_backward() or not self._candidates[scope]:
            return None
        self._install_kernels()
        stack = enclosing.call.stack if enclosing else capture_stack()
        return CompiledRegion(enclosing, stack, WeightMatcher(self._candidates[scope]))

    def _install_kernels(self) -> None:
        """A step without compiled code does not pay for these."""
        if not self._has_kernels:
            self._has_kernels = True
            kernels = {name: partial(self._run_operator, parse) for name, parse in PARSERS_BY_OPERATOR.items()}
            compat.intercept_operators("aten", kernels, self._hooks)
            if compiler_compat.may_use_cuda_graphs():
                compiler_compat.intercept_cuda_graphs(self._suspend_recording, self._hooks)

    @contextmanager
    def _suspend_recording(self) -> Iterator[None]:
        """A measurement would become part of a CUDA graph, or occupy its memory pool."""
        was_suspended, self._thread.is_suspended = self._thread.is_suspended, True
        try:
            yield
        finally:
            self._thread.is_suspended = was_suspended

    def _run_operator(self, parse: Parser, redispatch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = redispatch(*args, **kwargs)
        is_scaled = kwargs.get("alpha", 1) != 1 or kwargs.get("beta", 1) != 1
        if not self._thread.is_suspended and not is_scaled:
            with self._suspend_recording():  # A sketch is a matrix product too.
                self._record_product(parse, args, result)
        return result

    @guarded
    def _record_product(self, parse: Parser, args: tuple[Any, ...], result: object) -> None:
        node = compat.get_current_node()
        region = self._thread.region if node is None else self._regions.get(compat.get_sequence_number(node))
        if region is None:
            return
        product = parse(args, result, node is not None)
        entry = None if product is None else region.matcher.find_module(product.weight)
        if product is not None and entry is not None:
            (self._record_forward if node is None else self._record_backward)(region, entry, product)

    def _record_forward(self, region: CompiledRegion, entry: ModuleEntry, product: Product) -> None:
        if region.enclosing is not None:
            self._calls.record_deferred_weights(region.enclosing)
        call = region.calls.get(entry.row)
        if call is not None:
            # The compiler may reorder the calls of one module, so they cannot be paired with those of another run.
            region.repeated_calls.add(call)
            call.slots.pop("input.0", None)
            call.slots.pop("output.0", None)
            return
        call = self._get_or_create_call(region, entry.row)
        if call is not None and entry.is_selected:
            # An autograd node is created before its forward code runs, unless gradients are disabled.
            sequence_number = compat.get_next_sequence_number() - 1
            if sequence_number >= region.first_sequence_number:
                self._regions[sequence_number] = region
            call.slots["input.0"] = measure_tensor(product.operand)
            if (output := compute_module_output(product, entry.module)) is not None:
                call.slots["output.0"] = measure_tensor(output)

    def _get_or_create_call(self, region: CompiledRegion, module: Module | None) -> Call | None:
        """The calls of the modules around a product are inferred from the module hierarchy."""
        enclosing = region.enclosing
        if module is None or (enclosing is not None and module is enclosing.entry.row):
            return enclosing.call if enclosing else None
        if module not in region.calls:
            entry, parent = self._entries[module], self._get_or_create_call(region, module.parent)
            if not has_forward(entry.module):
                return parent
            region.calls[module] = self._calls.add_inferred_call(entry, parent, region.stack)
        return region.calls[module]

    def _record_backward(self, region: CompiledRegion, entry: ModuleEntry, product: Product) -> None:
        call = region.calls.get(entry.row)
        if call is None or call in region.repeated_calls or not entry.is_selected:
            return
        slots = self._graph.get_backward_call(call).slots
        slots["input.0"] = measure_tensor(product.operand)
        if product.addend is None and product.result is not None:
            slots["output.0"] = measure_tensor(product.result)
