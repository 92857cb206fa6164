"""Records the step of every optimizer, and the updates that the job's own code makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import compat
from .gradients import GradientTracker
from .guard import guarded
from .leaves import flatten_items
from .masters import MasterIndex, list_nested_optimizers
from .parameters import Parameter
from .patching import intercept_attribute
from .shards import Shard, get_gradient, measure_shard
from .trace import Trace, Value
from .updates import UPDATE_KEY, ParameterUpdate, UpdateLog, UpdateSlots, measure_update, take_baseline
from .value_format import create_scalar
from .values import create_device_scalar
from .weights import WeightRecorder

# These keys of a parameter group select an implementation or list its tensors.
OMITTED_GROUP_KEYS = frozenset(("params", "param_names", "foreach", "fused", "capturable", "differentiable"))

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Target(NamedTuple):
    parameter: Parameter
    shard: Shard
    group: Mapping[str, Any]


@dataclass(slots=True, eq=False)
class OptimizerStep:
    optimizer: Any
    # The targets that have a gradient, each with its update's step count, which a nested optimizer increments.
    targets: list[tuple[Target, ParameterUpdate, int]] = field(default_factory=list)
    is_in_closure: bool = False


def read_hyperparameters(optimizer: object, group: Mapping[str, Any]) -> UpdateSlots:
    slots = {("settings", ".optimizer"): create_scalar(type(optimizer).__name__)}
    for path, leaf in flatten_items(item for item in group.items() if item[0] not in OMITTED_GROUP_KEYS):
        if isinstance(leaf, Value) or leaf.numel() == 1:
            slots["settings", "." + path] = leaf if isinstance(leaf, Value) else create_device_scalar(leaf)
    return slots


def measure_state(optimizer: object, shard: Shard) -> UpdateSlots:
    states = getattr(optimizer, "state", None)
    state = states.get(shard.tensor) if isinstance(states, Mapping) else None  # Indexing would add an entry.
    slots = {}
    for path, leaf in flatten_items(state.items() if isinstance(state, Mapping) else ()):
        if isinstance(leaf, Value):
            slots["settings", "." + path] = leaf
        elif leaf.shape == shard.tensor.shape and path != "step":
            slots["optimizer_state", "." + path] = measure_shard(leaf, shard)
        elif leaf.numel() == 1:
            slots["settings", "." + path] = create_device_scalar(leaf)
    return slots


class OptimizerRecorder:
    def __init__(
        self,
        trace: Trace,
        parameters: list[Parameter],
        masters: MasterIndex,
        weights: WeightRecorder,
        gradients: GradientTracker,
        updates: UpdateLog,
    ) -> None:
        self.trace = trace
        self._parameters, self._masters, self._weights = parameters, masters, weights
        self._gradients, self._updates = gradients, updates
        self._open_steps: list[OptimizerStep] = []

    def install(self, hooks: ExitStack, optimizer: object) -> None:
        hooks.enter_context(register_optimizer_step_pre_hook(self._begin_step))
        hooks.enter_context(register_optimizer_step_post_hook(self._end_step))
        if optimizer is None or any(
            isinstance(each, torch.optim.Optimizer) for each in list_nested_optimizers(optimizer)
        ):
            return
        # The class is patched, if it has the method, so that the instance can be pickled during the step.
        is_method = "step" not in getattr(optimizer, "__dict__", {})

        def run_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if is_method and not (args and args[0] is optimizer):
                return step(*args, **kwargs)
            args, kwargs = self._begin_step(optimizer, args if is_method else (optimizer, *args), kwargs)
            result = step(*(args if is_method else args[1:]), **kwargs)
            self._end_step(optimizer)
            return result

        hooks.enter_context(intercept_attribute(type(optimizer) if is_method else optimizer, "step", run_step))

    def is_stepping(self) -> bool:
        """True in an optimizer's own code, but not in its closure."""
        return bool(self._open_steps) and not self._open_steps[-1].is_in_closure

    @guarded
    def observe_write(self, operands: list[Tensor]) -> None:
        """The job is about to write `operands`. A hand-written optimizer or a moving average writes weights."""
        parameters = self._updates.find_weights(operands)
        if parameters:
            self._weights.invalidate_cache()
            self._masters.inspect_callers()
        for parameter in parameters:
            if not parameter.has_master and (update := self._updates.get_update(parameter)).baseline is None:
                update.baseline = take_baseline(parameter.stored)
                if parameter in self._gradients.unconsumed:
                    self._gradients.consume_gradient(parameter)
                    self._updates.has_stepped = True

    def _begin_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments:
        """Returns the arguments of the step, with its closure wrapped. args[0] is the optimizer."""
        if compat.is_compiling():
            return args, kwargs
        step = OptimizerStep(optimizer)
        self._open_steps.append(step)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._record_gradients(step)
            return args, kwargs

        def run_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            step.is_in_closure = True
            loss = closure(*closure_args, **closure_kwargs)
            step.is_in_closure = False
            self._record_gradients(step)
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    def _list_targets(self, optimizer: Any) -> list[Target]:
        groups = getattr(optimizer, "param_groups", None)
        if not isinstance(groups, list):
            return [Target(parameter, parameter.trained, {}) for parameter in self._parameters]
        if not self._masters.map_tensors([tensor for group in groups for tensor in group["params"]]):
            self._updates.has_unmapped_tensor = True
        return [
            Target(parameter, shard, group)
            for group in groups
            for tensor in group["params"]
            for parameter, shard in self._masters.get_shards(tensor).items()
        ]

    @guarded
    def _record_gradients(self, step: OptimizerStep) -> None:
        """GradScaler gives a fused optimizer `grad_scale` and `found_inf`, instead of unscaling and skipping itself."""
        step.targets.clear()
        grad_scale, found_inf = (getattr(step.optimizer, name, None) for name in ("grad_scale", "found_inf"))
        divisor = grad_scale if isinstance(grad_scale, Tensor) else None
        is_skipped = found_inf.clone() if isinstance(found_inf, Tensor) else None
        for target in self._list_targets(step.optimizer):
            parameter, shard, group = target
            # An optimizer reads `grad`, also of a parameter that has a `main_grad`. Megatron's distributed optimizer
            # puts views of the fp32 parameters, which are not leaves, into its groups, and assigns their `grad`.
            gradient = shard.tensor.grad if group or shard.tensor.is_leaf else None
            gradient = get_gradient(shard.tensor) if gradient is None else gradient
            if gradient is None or not parameter.is_selected or shard.is_empty():
                continue
            self._gradients.consume_gradient(parameter, measure_shard(gradient, shard, divisor=divisor))
            update = self._updates.get_update(parameter)
            if update.baseline is None or update.baseline.shard is not shard:
                update.baseline = take_baseline(shard)
            update.is_skipped = is_skipped
            step.targets.append((target, update, update.step_count))

    def _end_step(self, optimizer: Any, *_: object) -> None:
        if not compat.is_compiling() and any(step.optimizer is optimizer for step in self._open_steps):
            # A nested step that raised is still open.
            while (step := self._open_steps.pop()).optimizer is not optimizer:
                pass
            self._record_updates(step)

    @guarded
    def _record_updates(self, step: OptimizerStep) -> None:
        hyperparameters: dict[int, UpdateSlots] = {}  # By the id of the group.
        for (_, shard, group), update, step_count in step.targets:
            if update.baseline is None or update.baseline.shard is not shard:
                continue  # A nested optimizer has updated a master copy.
            update.slots[UPDATE_KEY] = measure_update(update.baseline)
            if update.step_count == step_count:  # Otherwise a nested optimizer has the state.
                if id(group) not in hyperparameters:
                    hyperparameters[id(group)] = read_hyperparameters(step.optimizer, group)
                update.slots |= hyperparameters[id(group)] | measure_state(step.optimizer, shard)
            update.step_count += 1
        self._updates.has_stepped = True
        self._weights.invalidate_cache()
