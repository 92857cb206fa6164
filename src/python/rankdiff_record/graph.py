"""Follows values and gradients through the job's own autograd graph.

A module's backward hooks would add nodes. Those change the order in which a tensor's gradients are summed, and so the
last bits of the result. Hooks on the existing nodes do not.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from . import compat
from .guard import guarded
from .local_tensors import LocalTensor, NotMeasurableError, to_local_tensor
from .trace import Call, CallFlag, CallKind, Trace, Value, ValueFlag
from .values import CachedValue, ValueCache, create_unmeasured, measure_local, measure_tensor

MAX_SOURCE_COUNT = 256
NON_SMOOTH_NODE = re.compile(
    r"(Relu6?|LeakyRelu|Prelu\w*|Rrelu\w*|Threshold|Hard(tanh|swish|sigmoid|shrink)|Softshrink|Clamp(Min|Max)?|Abs"
    r"|\w*MaxPool\w+|Maximum|Minimum|Amax|Amin)Backward\d*"
)
SELECTING_NODE = re.compile(r"(Topk|Sort|Max|Min|Kthvalue|Median|Mode|Cummax|Cummin)Backward\d*")
PLACEMENT_FLAGS = ValueFlag.SHARDED | ValueFlag.PARTIAL_SUM | ValueFlag.PARTIAL_MEAN

Node = Any
Edge = int | tuple[Node, int]  # The id of a leaf tensor, or a node and the number of one of its outputs.


@functools.cache
def get_node_flags(type_name: str) -> int:
    if SELECTING_NODE.fullmatch(type_name):
        return CallFlag.SELECTS_BY_VALUE
    return CallFlag.NON_SMOOTH if NON_SMOOTH_NODE.fullmatch(type_name) else 0


def is_differentiable(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad) and not compat.is_transformed(tensor)


def get_edge(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return id(tensor) if node is None else (node, tensor.output_nr)


def find_base_edge(tensor: Tensor) -> tuple[Node, int] | None:
    """Returns the edge to the base of a view that only reshapes it, as the result of a batched linear layer does.

    An in-place operator on a view takes the view's node out of the graph, and connects to the base instead.
    """
    base = compat.get_view_base(tensor)
    if base is None or base.grad_fn is None or type(tensor) is not Tensor or tensor.is_nested:
        return None
    is_reshaped = base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return (base.grad_fn, base.output_nr) if is_reshaped else None


def reshape_gradient(gradient: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    is_plain = type(gradient) is Tensor and not compat.is_transformed(gradient)
    return gradient.detach().reshape(shape) if shape and is_plain and gradient.shape != shape else gradient


class OutputListener(NamedTuple):
    call: Call
    slot_name: str
    output_number: int
    view_shape: tuple[int, ...] | None  # Set if the call returned a view of this node's output.


@dataclass(slots=True, eq=False)
class NodeState:
    """Lives in a node's metadata. It refers to no node, so that it does not keep the graph alive."""

    owner: Call | None  # The call whose own code created the node.
    sources: tuple[Value, ...] = ()
    values: dict[int, Value] = field(default_factory=dict)  # By output number.
    view_values: dict[int, Value] = field(default_factory=dict)  # Of the views that calls have returned.
    listeners: list[OutputListener] = field(default_factory=list)
    incoming_gradient: CachedValue | None = None


@dataclass(slots=True, eq=False)
class InputTap:
    """Sums what one call gives back for one input: the gradients on the edges that lead there from inside the call."""

    call: Call
    slot_name: str
    first_sequence_number: int
    view_shape: tuple[int, ...] | None  # Set if the input is a view, whose base is tapped too.
    edge_count: int = 0
    received_count: int = 0
    total: LocalTensor | Value | None = None


def add_gradients(total: LocalTensor, addend: LocalTensor) -> LocalTensor:
    """Adds local tensors, since adding two DTensors could start a collective. `total` is a private copy."""
    placements = (total.flags & PLACEMENT_FLAGS, addend.flags & PLACEMENT_FLAGS)
    if placements[0] == placements[1]:
        total.tensor.add_(addend.tensor)
        return total
    if placements == (ValueFlag.PARTIAL_SUM, 0):
        total.tensor.add_(addend.tensor, alpha=1 / total.mesh[0])
        return total
    if placements == (0, ValueFlag.PARTIAL_SUM):
        return addend._replace(tensor=total.tensor.div_(addend.mesh[0]).add_(addend.tensor))
    raise NotMeasurableError("a sum of gradients with different placements")


class OpenTaps(threading.local):
    def __init__(self) -> None:
        self.by_edge: dict[Edge, list[InputTap]] = {}


class GraphIndex:
    """Visits each node once: when a tensor that depends on it first enters or leaves a recorded call."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.backward_calls: dict[Call, Call] = {}  # Of the current pass, by forward call.
        self.pass_count = 0
        self._key = object()
        self._open_taps = OpenTaps()
        self._leaf_values = ValueCache()
        self._incomplete_taps: dict[InputTap, None] = {}

    # The forward pass

    def link_value(self, tensor: Tensor, value: Value | None, owner: Call | None, *, has_sources: bool = True) -> None:
        """Visits the new nodes behind `tensor` as `owner`'s, and makes `value` a source of what is derived from it."""
        if not is_differentiable(tensor):
            return
        node = tensor.grad_fn
        if node is None:
            if value is not None:
                self._leaf_values.store(tensor, value)
            return
        state = node.metadata.get(self._key) or self._visit_nodes(node, owner)
        if value is not None:
            previous = state.values.get(tensor.output_nr)
            if has_sources and previous is not value and not value.sources:
                sources = state.sources if previous is None else (previous,)
                value.sources = tuple(source for source in sources if source.serial < value.serial)
            state.values[tensor.output_nr] = value

    def _visit_nodes(self, root: Node, owner: Call | None) -> NodeState:
        key = self._key
        pending: list[tuple[Node, Any]] = [(root, None)]
        while pending:
            node, edges = pending.pop()
            if edges is not None:
                node.metadata[key] = self._create_state(node, edges, owner)
            elif key not in node.metadata:
                edges = node.next_functions
                pending.append((node, edges))
                for source, _ in edges:
                    if source is not None and type(source) is not compat.ACCUMULATE_GRAD_TYPE:
                        pending.append((source, None))
        state: NodeState = root.metadata[key]
        return state

    def _create_state(self, node: Node, edges: Iterable[tuple[Node, int]], owner: Call | None) -> NodeState:
        """The nodes that `edges` lead to have their states."""
        if owner is not None:
            owner.flags |= get_node_flags(type(compat.get_operator_node(node)).__name__)
        sources: tuple[Value, ...] = ()
        tapped_edges = []
        open_taps = self._open_taps.by_edge
        for index, (source, number) in enumerate(edges):
            if source is None:
                continue
            state = None
            if type(source) is compat.ACCUMULATE_GRAD_TYPE:
                leaf = source.variable
                taps, value = open_taps.get(id(leaf)), self._leaf_values.find(leaf)
            else:
                state = source.metadata[self._key]
                taps, value = open_taps.get((source, number)), state.values.get(number) or state.view_values.get(number)
            added = (value,) if value is not None else state.sources if state is not None else ()
            sources = (
                tuple(dict.fromkeys(sources + added))[-MAX_SOURCE_COUNT:] if sources and added else sources or added
            )
            if taps:
                sequence_number = compat.get_sequence_number(node)
                taps = [tap for tap in reversed(taps) if tap.first_sequence_number <= sequence_number]
                for tap in taps:
                    tap.edge_count += 1
                tapped_edges.append((index, taps, state))
        if tapped_edges:
            node.register_hook(functools.partial(self._feed_taps, tapped_edges))
        return NodeState(owner, sources)

    def open_taps(self, call: Call, inputs: Iterable[tuple[str, Tensor]]) -> list[Edge]:
        """Returns the argument of `close_taps`. A tensor that is passed twice counts for its first path."""
        edges: dict[Edge, None] = {}
        for path, tensor in inputs:
            if is_differentiable(tensor) and (edge := get_edge(tensor)) not in edges:
                base_edge = find_base_edge(tensor)
                view_shape = tensor.shape if base_edge else None
                tap = InputTap(call, "output." + path, compat.get_next_sequence_number(), view_shape)
                for each in (edge,) if base_edge is None or base_edge in edges else (edge, base_edge):
                    edges[each] = None
                    self._open_taps.by_edge.setdefault(each, []).append(tap)
        return list(edges)

    def close_taps(self, edges: list[Edge]) -> None:
        open_taps = self._open_taps.by_edge
        for edge in edges:
            open_taps[edge].pop()
            if not open_taps[edge]:
                del open_taps[edge]

    def listen_to_output(self, call: Call, path: str, tensor: Tensor, input_edges: list[Edge]) -> None:
        """`link_value` has visited `tensor`. A returned input has other consumers, and is left out."""
        node = tensor.grad_fn
        if node is None or not is_differentiable(tensor) or (node, tensor.output_nr) in input_edges:
            return
        self._add_listener(node, OutputListener(call, "input." + path, tensor.output_nr, None))
        if (base_edge := find_base_edge(tensor)) is not None:
            base_node, number = base_edge
            view_state, base_state = node.metadata[self._key], base_node.metadata.get(self._key)
            if base_state is not None and base_state.owner is view_state.owner and number not in base_state.values:
                self._add_listener(base_node, OutputListener(call, "input." + path, number, tensor.shape))
                if tensor.output_nr in view_state.values:
                    base_state.view_values[number] = view_state.values[tensor.output_nr]

    def _add_listener(self, node: Node, listener: OutputListener) -> None:
        state: NodeState = node.metadata[self._key]
        if not state.listeners:
            node.register_prehook(functools.partial(self._notify_listeners, state))
        state.listeners.append(listener)

    # The backward pass

    def begin_pass(self) -> None:
        self.backward_calls = {}
        self.pass_count += 1

    def end_pass(self) -> None:
        """An edge whose node does not lead to the loss never delivers a gradient."""
        for tap in list(self._incomplete_taps):
            self._close_sum(tap)

    def find_current_backward_call(self) -> Call | None:
        node = compat.get_current_node()
        state = None if node is None or type(node) is compat.ACCUMULATE_GRAD_TYPE else node.metadata.get(self._key)
        call = state.owner if state is not None else None
        while call is not None and call not in self.backward_calls:
            call = call.parent
        return None if call is None else self.backward_calls[call]

    def get_backward_call(self, forward_call: Call) -> Call:
        call = self.backward_calls.get(forward_call)
        if call is None:
            call = Call(CallKind.BACKWARD, forward_call.module, forward_call=forward_call)
            self.backward_calls[forward_call] = self.trace.add_call(call)
        return call

    @guarded
    def _notify_listeners(self, state: NodeState, gradients: tuple[Tensor | None, ...]) -> None:
        cached, state.incoming_gradient = state.incoming_gradient, None
        for listener in reversed(state.listeners):  # An enclosing call's backward call begins first.
            gradient = gradients[listener.output_number]
            if gradient is None:
                continue
            slots = self.get_backward_call(listener.call).slots
            if listener.view_shape is None:
                if cached is None or not cached.is_current(gradient):
                    cached = CachedValue.create(gradient, measure_tensor(gradient))
                slots[listener.slot_name] = cached.value
            elif listener.slot_name not in slots:
                slots[listener.slot_name] = measure_tensor(reshape_gradient(gradient, listener.view_shape))

    @guarded
    def _feed_taps(
        self,
        tapped_edges: list[tuple[int, list[InputTap], NodeState | None]],
        gradients: tuple[Tensor | None, ...],
        _incoming_gradients: object,
    ) -> None:
        for index, taps, target in tapped_edges:
            cached = None
            for tap in taps:
                gradient = gradients[index]
                gradient = None if gradient is None else reshape_gradient(gradient, tap.view_shape)
                if tap.edge_count > 1:
                    self._add_to_sum(tap, gradient)
                elif gradient is not None:
                    if cached is None or not cached.is_current(gradient):
                        cached = CachedValue.create(gradient, measure_tensor(gradient))
                    self.get_backward_call(tap.call).slots[tap.slot_name] = cached.value
            if target is not None and target.listeners:
                target.incoming_gradient = cached

    def _add_to_sum(self, tap: InputTap, gradient: Tensor | None) -> None:
        self._incomplete_taps[tap] = None
        tap.received_count += 1
        if gradient is not None and not isinstance(tap.total, Value):
            try:
                addend = to_local_tensor(gradient)
                # The first gradient is copied, since a later node may write into it.
                tap.total = (
                    addend._replace(tensor=addend.tensor.clone())
                    if tap.total is None
                    else add_gradients(tap.total, addend)
                )
            except NotMeasurableError as error:
                tap.total = create_unmeasured(str(error))
        if tap.received_count == tap.edge_count:
            self._close_sum(tap)

    def _close_sum(self, tap: InputTap) -> None:
        if tap.total is not None:
            value = tap.total if isinstance(tap.total, Value) else measure_local(tap.total)
            self.get_backward_call(tap.call).slots[tap.slot_name] = value
        tap.total, tap.received_count = None, 0
        del self._incomplete_taps[tap]
