"""The hooks of one recorded step, and the trace that they fill."""

from __future__ import annotations

import hashlib
import platform
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist

from . import compat
from .backward import BackwardRecorder
from .calls import CallRecorder
from .collectives import CollectiveRecorder
from .compiled import CompiledRecorder
from .gradients import GradientTracker
from .graph import GraphIndex
from .guard import guarded
from .masters import MasterIndex
from .model import ModelIndex, Models
from .optimizers import OptimizerRecorder
from .parameters import index_parameters
from .sketch import get_device
from .trace import Header, Trace
from .updates import UpdateLog
from .watcher import FunctionWatcher
from .weights import WeightRecorder

VERSIONED_PACKAGES = ("torch", "transformers", "megatron.core", "deepspeed", "transformer_engine", "vllm")


def read_environment() -> dict[str, str]:
    settings = {"python": platform.python_version()}
    for name in VERSIONED_PACKAGES:
        if (version := getattr(sys.modules.get(name), "__version__", None)) is not None:
            settings[name] = str(version)
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return settings | {
        "deterministic_algorithms": str(torch.are_deterministic_algorithms_enabled()).lower(),
        "cudnn_benchmark": str(torch.backends.cudnn.benchmark).lower(),
        "rng_state": hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).hexdigest()[:16],
    }


class Session:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.trace = Trace()
        self._hooks = ExitStack()

    def start(self, models: Models, optimizer: object, patterns: Sequence[str]) -> None:
        self._install_hooks(models, optimizer, patterns)
        if self.trace.is_open:
            self._hooks.enter_context(self._watcher.activate())

    @guarded
    def _install_hooks(self, models: Models, optimizer: object, patterns: Sequence[str]) -> None:
        """The model is indexed for each step, since the job may replace modules and parameters between steps."""
        trace = self.trace
        self.header.settings = read_environment()
        index = ModelIndex(models, patterns)
        trace.modules = [entry.row for entry in index.entries.values()]
        parameters = index_parameters(index)
        graph, masters = GraphIndex(trace), MasterIndex(parameters, optimizer)
        self._weights = weights = WeightRecorder(index, parameters)
        self._updates = updates = UpdateLog(trace, index, parameters, weights)
        self._gradients = gradients = GradientTracker(trace, parameters, masters, updates)
        optimizers = OptimizerRecorder(trace, parameters, masters, weights, gradients, updates)
        self._watcher = watcher = FunctionWatcher(gradients, optimizers)
        self._backward = BackwardRecorder(trace, graph, gradients, watcher)
        self._calls = CallRecorder(trace, index, weights, graph, self._backward, updates, watcher)
        self._collectives = CollectiveRecorder(trace, self._calls, graph, watcher)
        weights.measure_initial_state()
        gradients.loss_scale.install(self._hooks)
        optimizers.install(self._hooks, optimizer)
        self._backward.install(self._hooks, parameters)
        self._calls.install(self._hooks)
        CompiledRecorder(trace, index, self._calls, graph, watcher).install(self._hooks)
        if dist.is_available() and dist.is_initialized():
            self._collectives.install(self._hooks)
            self._backward.pass_end_callbacks.append(self._collectives.poll_pending)

    def stop(self, has_returned: bool) -> None:
        """Removes the hooks and completes the trace. From here on the recorder waits for the device."""
        self._hooks.close()
        self._complete_trace(has_returned)
        self.trace.is_open = False

    def interrupt(self) -> None:
        """Completes the trace as far as it came, from any thread. The hooks stay until `stop`, and record nothing."""
        self._complete_trace(False)
        self.trace.is_open = False

    @guarded
    def _complete_trace(self, has_returned: bool) -> None:
        trace, header = self.trace, self.header
        self._calls.linker.link_calls()
        self._backward.link_forward_calls()
        self._collectives.finish()
        if has_returned:
            for parameter in list(self._gradients.unconsumed):
                self._gradients.consume_gradient(parameter)
            self._updates.finish_updates()
        calls = [*self._weights.create_state_calls(), *trace.calls, *self._updates.create_calls(has_returned)]
        trace.calls = sorted(calls, key=lambda call: call.segment)
        measurements = (value.measurement for call in trace.calls for value in call.slots.values())
        devices = (get_device(each).type for each in measurements if each)
        header.device = next((device for device in devices if device != "cpu"), "cpu")
        header.matmul = compat.get_fp32_precision(header.device, "matmul")
        header.convolution = compat.get_fp32_precision(header.device, "conv")
