"""Every private PyTorch API that the recorder uses, and the differences between PyTorch's versions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache, partial, wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

from .patching import replace_attribute
from .trace import Piece, Reduction

MIN_TORCH_VERSION = "2.4"
NO_CONTEXT = nullcontext()

# Dispatch

disable_torch_function: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
get_function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack


def is_compiling() -> bool:
    """Also True while AOTAutograd compiles a backward graph, which it does in the first backward pass."""
    return bool(torch.compiler.is_compiling()) or torch._guards.TracingContext.try_get() is not None


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def disable_transforms() -> AbstractContextManager[object]:
    """Hides the recorder's operators from dispatch modes, such as selective checkpointing, and from torch.func."""
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    has_transforms = torch._C._functorch.peek_interpreter_stack() is not None
    if not has_modes and not has_transforms:
        return NO_CONTEXT
    contexts = ExitStack()
    if has_modes:
        contexts.enter_context(_python_dispatch._disable_current_modes())
    if has_transforms:
        contexts.enter_context(torch._C._DisableFuncTorch())
    return contexts


def remove_function_mode(mode: object) -> int | None:
    """Returns the number of modes above `mode`, or None if it is not on this thread's stack."""
    above: list[object] = []
    depth = None
    while depth is None and get_function_mode_count():
        top = torch._C._pop_torch_function_stack()
        if top is mode:
            depth = len(above)
        else:
            above.append(top)
    for other in reversed(above):
        torch._C._push_on_torch_function_stack(other)
    return depth


def insert_function_mode(mode: object, depth: int = 0) -> None:
    above = [torch._C._pop_torch_function_stack() for _ in range(min(depth, get_function_mode_count()))]
    for each in (mode, *reversed(above)):
        torch._C._push_on_torch_function_stack(each)


# Tensors

is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor


def unwrap_transformed(tensor: Tensor) -> Tensor:
    """Removes the wrappers of torch.func. The dimensions that vmap maps over come first, the outermost one leading."""
    functorch = torch._C._functorch
    if not is_transformed(tensor):
        return tensor
    wrapped = functorch.get_unwrapped(tensor)
    plain = unwrap_transformed(wrapped).detach()
    if not functorch.is_batchedtensor(tensor):
        return plain
    outer_count = plain.dim() - wrapped.dim()
    return plain.movedim(outer_count + functorch.maybe_get_bdim(tensor), outer_count)


def get_version(tensor: Tensor) -> int:
    """Returns -1 for an inference tensor, which has no version counter."""
    return -1 if tensor.is_inference() else int(tensor._version)


def get_view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_python_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Unlike DTensor.to_local, adds no autograd node."""
    return getattr(tensor, "_local_tensor", tensor)


def wait_for_async_tensor(tensor: Tensor) -> Tensor:
    """Returns the result of a functional collective. On an accelerator only the stream waits."""
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    result = tensor.elem.detach()
    return result if tensor.completed else torch.ops._c10d_functional.wait_tensor(result)


def get_fp32_precision(device_type: str, operator: str) -> str:
    """Returns "tf32" if the job lets `operator`, "matmul" or "conv", round its fp32 inputs; otherwise "fp32"."""
    backends = torch.backends
    if device_type not in ("cpu", "cuda"):
        is_rounded = operator == "matmul" and device_type != "mps" and get_fp32_precision("cuda", operator) == "tf32"
    elif hasattr(backends, "fp32_precision"):
        # Once this setting has been used, the older getters raise.
        backend = backends.mkldnn if device_type == "cpu" else backends.cuda if operator == "matmul" else backends.cudnn
        is_rounded = getattr(backend, operator).fp32_precision not in ("ieee", "none")
    elif operator == "matmul":
        is_rounded = torch.get_float32_matmul_precision() != "highest"
    else:
        is_rounded = device_type == "cuda" and backends.cudnn.allow_tf32
    return "tf32" if is_rounded else "fp32"


def get_raw_stream(device_index: int) -> int:
    """Returns the handle of the current CUDA stream. `torch.cuda.current_stream` takes as long as a kernel's launch."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def get_current_cuda_device() -> int:
    return int(torch._C._cuda_getDevice())


def synchronize_device(device: torch.device) -> None:
    synchronize = getattr(getattr(torch, device.type, None), "synchronize", None)
    if synchronize is not None:
        synchronize(*(() if device.type == "mps" else (device,)))


# Modules


def get_own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    parameters = module._parameters
    return parameters if isinstance(parameters, dict) else dict(parameters.items())  # TorchScript has its own type.


def get_own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)


def has_own_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_compiled(module: nn.Module) -> bool:
    return is_compiled_wrapper(module) or getattr(module, "_compiled_call_impl", None) is not None


WRAPPED_CHILD_NAMES = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_fpw_module",
    "_forward_module",
)

# Autograd

get_current_node: Callable[[], Any] = torch._C._current_autograd_node
get_next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
ACCUMULATE_GRAD_TYPE: type[Any] = torch._C._functions.AccumulateGrad


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def get_operator_node(node: Any) -> Any:
    """An in-place operator on a view is wrapped in a CopySlices node."""
    return getattr(node, "_wrapped_node", node) if type(node) is torch._C._functions.CopySlices else node


def get_sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


class EngineProxy:
    def __init__(self, engine: Any, run_backward: Callable[..., Any]) -> None:
        self._engine = engine
        self.run_backward = partial(run_backward, engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def intercept_backward(run_backward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Every backward pass becomes run_backward(original, *args, **kwargs), also one that bypasses torch.autograd."""
    variable = torch.autograd.Variable
    return replace_attribute(variable, "_execution_engine", EngineProxy(variable._execution_engine, run_backward))


def is_seed_implicit() -> bool:
    """True inside backward() or autograd.grad() if the caller gave no gradient, so that PyTorch supplies a 1."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd":
        frame = frame.f_back
    if frame is None:
        return False
    seeds = frame.f_locals.get("grad_tensors", frame.f_locals.get("grad_outputs"))
    return seeds is None or (isinstance(seeds, tuple | list) and all(seed is None for seed in seeds))


def get_loss_scale(scaler: Any) -> Tensor | None:
    """Unlike GradScaler.get_scale, does not wait for the device."""
    return scaler._scale if scaler.is_enabled() else None


def intercept_optimizer_steps(run_step: Callable[..., Any]) -> AbstractContextManager[None]:
    """For each optimizer class that is first instantiated from now on, `step` becomes run_step(original, self, ...).

    This encloses the step's hooks, which cannot be added or removed from inside one of them.
    """
    add_hooks = torch.optim.Optimizer.profile_hook_step

    def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
        hooked_step = add_hooks(step)
        return wraps(step)(lambda *args, **kwargs: run_step(hooked_step, *args, **kwargs))

    return replace_attribute(torch.optim.Optimizer, "profile_hook_step", staticmethod(wrap_step))


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


# torch.distributed


def get_default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def get_operator_argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def intercept_operators(namespace: str, kernels: Mapping[str, Callable[..., Any]], hooks: ExitStack) -> None:
    """Until `hooks` closes, each operator becomes kernel(redispatch, *args), on every thread and for C++ callers too.

    BackendSelect is the last dispatch key before the device's, and these operators have no kernel of their own there.
    """
    library = torch.library.Library(namespace, "IMPL")
    hooks.callback(library._destroy)
    lower_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def create_kernel(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda keys, *args, **kwargs: kernel(partial(operator.redispatch, keys & lower_keys), *args, **kwargs)

    for name, kernel in kernels.items():
        packet_name, _, overload_name = name.partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), packet_name), overload_name or "default")
        library.impl(name, create_kernel(operator, kernel), "BackendSelect", with_keyset=True)


def unbox_group(group: Any) -> Any:
    return dist.ProcessGroup.unbox(group)


def unbox_work(work: Any) -> Any:
    """Returns None if the backend returned no work, as NCCL does for a call that is synchronous or coalesced."""
    return None if work is None else dist.Work.unbox(work)


def unbox_reduction(reduce_op: Any) -> Reduction:
    if not hasattr(reduce_op, "op"):
        return find_reduction_argument()
    known = {0: Reduction.SUM, 1: Reduction.AVERAGE, 3: Reduction.MIN, 4: Reduction.MAX}
    return known.get(reduce_op.op(), Reduction.OTHER)


def find_reduction_argument() -> Reduction:
    """Older versions do not expose a boxed ReduceOp, so this reads the argument of the calling function."""
    names = {"SUM": Reduction.SUM, "AVG": Reduction.AVERAGE, "MAX": Reduction.MAX, "MIN": Reduction.MIN}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed"):
            argument = frame.f_locals.get("reduceOp", frame.f_locals.get("op"))
            if isinstance(argument, str):  # Of a functional collective.
                return names.get(argument.upper(), Reduction.OTHER)
            if isinstance(argument, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
                matches = (each for name, each in names.items() if argument == getattr(dist.ReduceOp, name))
                return next(matches, Reduction.OTHER)
        frame = frame.f_back
    return Reduction.SUM  # The default of a process group's methods, and DDP's.


COALESCING_METHOD_NAMES = ("_start_coalescing", "_end_coalescing")


@lru_cache(maxsize=64)
def get_mesh_ranks(mesh: Any) -> tuple[int, ...]:
    """Returns the length of the last axis, then all ranks."""
    ranks = mesh.mesh
    return (ranks.shape[-1], *ranks.flatten().tolist())


class FsdpParameter(NamedTuple):
    """A parameter that FSDP manages. `piece` is None if this rank's elements are no contiguous range."""

    owners: list[tuple[nn.Module, str]]
    piece: Piece | None
    storage: Tensor  # Holds the piece between calls,
    storage_offset: int
    trained: Tensor  # and this is the tensor that an optimizer is given.
    trained_offset: int
    is_tensor_parallel: bool = False


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_param_infos")


def list_fsdp1_parameters(module: nn.Module) -> Iterator[FsdpParameter]:
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    if flat is None:
        return
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
        owners = [(info.module, info.param_name)]
        for shared in flat._shared_param_infos:
            if shared.prim_module is info.module and shared.prim_param_name == info.param_name:
                owners.append((shared.module, shared.param_name))
        begin, offset = shard.intra_param_start_idx or 0, shard.offset_in_shard or 0
        piece = Piece(tuple(flat._shapes[index]), begin, begin + (shard.numel_in_shard or 0))
        trained = (flat, offset) if flat._params is None else (flat._params[index], 0)
        yield FsdpParameter(owners, piece, getattr(flat, "_local_shard", flat), offset, *trained)


def list_fsdp2_parameters(module: nn.Module) -> Iterator[FsdpParameter]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for parameter in (each for group in groups if group is not None for each in group.fsdp_params):
        info, shape, sharded = parameter._module_info, tuple(parameter._orig_size), parameter.sharded_param
        owners = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)]
        piece = None
        if getattr(getattr(parameter, "fsdp_placement", None), "dim", 0) == 0:
            rank_count = getattr(parameter.mesh_info, "shard_mesh_size", 1)
            row_size = parameter._orig_size[1:].numel()
            begin = getattr(parameter.mesh_info, "shard_mesh_rank", 0) * -(-shape[0] // rank_count) * row_size
            piece = Piece(shape, begin, begin + parameter.sharded_size.numel())
        yield FsdpParameter(owners, piece, sharded, 0, sharded, 0, parameter.is_dtensor)
