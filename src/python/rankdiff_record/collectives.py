"""Records communication at the dispatcher's c10d operators.

Every function of torch.distributed reaches them, whatever its name, and so do functional collectives, DTensor and DDP.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import compat
from .calls import CallRecorder
from .graph import GraphIndex
from .guard import guarded
from .memory import Span, get_span
from .patching import intercept_attribute
from .stacks import capture_stack, is_shape_inference
from .trace import Call, CallFlag, CallKind, Collective, Operation, Reduction, Trace
from .values import measure_statistics
from .watcher import FunctionWatcher


class Signature(NamedTuple):
    function: str
    operation: Operation
    sent_index: int | None
    received_index: int | None


SIGNATURES = {
    "send": Signature("send", Operation.SEND, 0, None),
    "recv_": Signature("recv", Operation.RECEIVE, None, 0),
    "recv_any_source_": Signature("recv", Operation.RECEIVE, None, 0),
    "allreduce_": Signature("all_reduce", Operation.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": Signature("all_reduce_coalesced", Operation.ALL_REDUCE, 0, 0),
    "allgather_": Signature("all_gather", Operation.ALL_GATHER, 1, 0),
    "_allgather_base_": Signature("all_gather_into_tensor", Operation.ALL_GATHER, 1, 0),
    "allgather_coalesced_": Signature("all_gather_coalesced", Operation.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced_": Signature("all_gather_into_tensor_coalesced", Operation.ALL_GATHER, 1, 0),
    "reduce_scatter_": Signature("reduce_scatter", Operation.REDUCE_SCATTER, 1, 0),
    "_reduce_scatter_base_": Signature("reduce_scatter_tensor", Operation.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced_": Signature("reduce_scatter_tensor_coalesced", Operation.REDUCE_SCATTER, 1, 0),
    "alltoall_": Signature("all_to_all", Operation.ALL_TO_ALL, 1, 0),
    "alltoall_base_": Signature("all_to_all_single", Operation.ALL_TO_ALL, 1, 0),
    "broadcast_": Signature("broadcast", Operation.BROADCAST, 0, 0),
    "reduce_": Signature("reduce", Operation.REDUCE, 0, 0),
    "gather_": Signature("gather", Operation.GATHER, 1, 0),
    "scatter_": Signature("scatter", Operation.SCATTER, 1, 0),
    "barrier": Signature("barrier", Operation.BARRIER, None, None),
    "monitored_barrier_": Signature("monitored_barrier", Operation.BARRIER, None, None),
}
REDUCING_OPERATIONS = (Operation.ALL_REDUCE, Operation.REDUCE_SCATTER, Operation.REDUCE)
OBJECT_COLLECTIVE_FRAME = re.compile(r"distributed_c10d\.py, line \d+, in \w+_object(_list)?,")


@dataclass(slots=True, eq=False)
class PendingCollective:
    call: Call
    received: list[Tensor]
    spans: list[Span]
    versions: list[int] | None  # None once another collective has used the same memory.
    work: Any = None

    def is_completed(self) -> bool:
        """Gloo completes a work's future first. On an accelerator, a future is done as soon as the work is enqueued."""
        try:
            return bool(self.work.is_completed() or (self.received[0].is_cpu and self.work.get_future().done()))
        except RuntimeError:  # Not every work has a future.
            return False

    def overlaps(self, spans: list[Span]) -> bool:
        return any(own.overlaps(span) for own in self.spans for span in spans)


def flatten_tensors(argument: Tensor | list[Any]) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [each for item in argument for each in flatten_tensors(item)]


def get_group_ranks(group: Any) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # The group is not registered with torch.distributed.
        return ()


class CollectiveRecorder:
    def __init__(self, trace: Trace, calls: CallRecorder, graph: GraphIndex, watcher: FunctionWatcher) -> None:
        self.trace = trace
        self._calls, self._graph, self._watcher = calls, graph, watcher
        self._pending: list[PendingCollective] = []
        self._batches: dict[Any, list[PendingCollective]] = {}  # By group, while it coalesces.

    def install(self, hooks: ExitStack) -> None:
        kernels = {}
        for name, signature in SIGNATURES.items():
            if hasattr(torch.ops.c10d, name):
                argument_names = compat.get_operator_argument_names(getattr(torch.ops.c10d, name).default)
                kernels[name] = partial(self._run_operator, signature, argument_names)
        compat.intercept_operators("c10d", kernels, hooks)
        compat.intercept_operators("_c10d_functional", {"wait_tensor": self._wait_for_tensor}, hooks)
        hooks.enter_context(intercept_attribute(dist.Work, "wait", self._wait_for_work))
        for name, interceptor in zip(compat.COALESCING_METHOD_NAMES, (self._start_batch, self._end_batch)):
            hooks.enter_context(intercept_attribute(dist.ProcessGroup, name, interceptor))

    def _run_operator(
        self, signature: Signature, argument_names: list[str], redispatch: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(argument_names, args)) | kwargs
        pending = self._begin_collective(signature, args, arguments)
        result = redispatch(*args, **kwargs)
        if pending is not None:
            self._attach_work(pending, arguments["process_group"], result[-1] if isinstance(result, tuple) else result)
        return result

    @guarded
    def _begin_collective(
        self, signature: Signature, args: tuple[Any, ...], arguments: dict[str, Any]
    ) -> PendingCollective | None:
        """Returns None unless this rank receives data."""
        stack = capture_stack()
        if OBJECT_COLLECTIVE_FRAME.search(stack) or is_shape_inference(stack):
            return None
        group, operation = compat.unbox_group(arguments["process_group"]), signature.operation
        sent = [] if signature.sent_index is None else flatten_tensors(args[signature.sent_index])
        received = [] if signature.received_index is None else flatten_tensors(args[signature.received_index])
        if operation in REDUCING_OPERATIONS:
            self._watcher.observe_reduction(sent, stack, group.size())
        if group.size() == 1:
            return None
        self.poll_pending()
        ranks = get_group_ranks(group)
        peer = next((arguments[name] for name in ("root_rank", "dst", "src") if name in arguments), None)
        # On the other ranks, a broadcast's buffer is uninitialized before it, and a reduction's is undefined after it.
        if peer != group.rank():
            sent = [] if operation is Operation.BROADCAST else sent
            received = [] if operation is Operation.REDUCE else received
        reduction = compat.unbox_reduction(arguments["reduce_op"]) if "reduce_op" in arguments else Reduction.SUM
        call = Call(CallKind.COLLECTIVE, parent=self._calls.get_innermost_call(), stack=stack)
        call.collective = Collective(
            signature.function, operation, reduction, ranks, ranks[peer] if ranks and peer is not None else -1
        )
        if compat.is_in_backward():
            call.flags = CallFlag.IN_BACKWARD
            call.parent = call.parent or self._graph.find_current_backward_call()
        self.trace.add_call(call)
        if sent:
            call.slots["input.0"] = measure_statistics(sent[0], sent[1:])
        if not received:
            return None
        spans = [get_span(tensor) for tensor in received]
        for other in self._pending:
            if other.overlaps(spans):
                other.versions = None
        self._calls.invalidate_values(received)
        return PendingCollective(call, received, spans, [compat.get_version(tensor) for tensor in received])

    @guarded
    def _attach_work(self, pending: PendingCollective, boxed_group: Any, boxed_work: Any) -> None:
        batch = self._batches.get(compat.unbox_group(boxed_group)) if self._batches else None
        if batch is not None:
            batch.append(pending)
        else:
            self._await_work([pending], compat.unbox_work(boxed_work))

    @guarded
    def _await_work(self, collectives: list[PendingCollective], work: Any) -> None:
        """Without a work, the collectives are already ordered before what follows on the current stream."""
        for pending in collectives:
            pending.work = work
            self._pending.append(pending)
        if work is None:
            self._complete_pending(lambda pending: pending.work is None)

    def _start_batch(self, start: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        result = start(group, *args, **kwargs)
        self._batches[group] = []
        return result

    def _end_batch(self, end: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self._batches.pop(group, [])
        work = end(group, *args, **kwargs)
        self._await_work(batch, work)
        return work

    def _wait_for_work(self, wait: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        result = wait(work, *args, **kwargs)
        self._complete_pending(lambda pending: pending.work is work)
        return result

    def _wait_for_tensor(self, redispatch: Callable[..., Any], tensor: Tensor) -> Any:
        result = redispatch(tensor)
        # The tensors of a coalesced collective share one work, so the first wait completes them all.
        self._complete_pending(lambda pending: pending.overlaps([get_span(tensor)]))
        return result

    def poll_pending(self) -> None:
        """Completes the collectives that C++ code or a future has waited for, if nothing has written their results."""

        def is_intact(pending: PendingCollective) -> bool:
            versions = [compat.get_version(tensor) for tensor in pending.received]
            return versions == pending.versions and -1 not in versions and pending.is_completed()

        self._complete_pending(is_intact)

    @guarded
    def _complete_pending(self, is_complete: Callable[[PendingCollective], bool]) -> None:
        for pending in [each for each in self._pending if is_complete(each)]:
            if pending in self._pending:  # Another thread may have completed it.
                self._pending.remove(pending)
                self._calls.invalidate_values(pending.received)
                pending.call.slots["output.0"] = measure_statistics(pending.received[0], pending.received[1:])

    def finish(self) -> None:
        self.poll_pending()
        self._pending.clear()
