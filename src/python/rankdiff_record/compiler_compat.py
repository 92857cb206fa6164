"""The private APIs of Dynamo and Inductor that the recorder uses. Importing them takes seconds, so it is deferred."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from .patching import intercept_attribute, replace_attribute

MIN_TORCH_VERSION = "2.13"
IS_SUPPORTED = bool(torch.__version__ >= MIN_TORCH_VERSION)

ContextFactory = Callable[[], AbstractContextManager[object]]


def skip_frames(code: CodeType, *, is_recursive: bool) -> None:
    """Dynamo compiles no frame of `code` and, with `is_recursive`, no frame of the functions that it calls."""
    if IS_SUPPORTED:
        eval_frame = torch._C._dynamo.eval_frame
        actions = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if is_recursive else actions.DEFAULT)
        eval_frame.set_code_exec_strategy(code, strategy)


def disable_compilation(function: Callable[..., Any]) -> None:
    """Has the effect of torch.compiler.disable, in place and without importing Dynamo."""
    vars(function)["_torchdynamo_disable"] = True
    skip_frames(function.__code__, is_recursive=True)


def list_code_objects(members: Iterable[object]) -> Iterator[CodeType]:
    """Yields the code of this package's functions, methods and nested functions in `members`."""
    for member in members:
        if isinstance(member, CodeType):
            yield member
            yield from list_code_objects(member.co_consts)
        elif isinstance(member, type) and member.__module__.startswith(__package__):
            yield from list_code_objects(vars(member).values())
        elif isinstance(member, FunctionType) and member.__module__.startswith(__package__):
            yield from list_code_objects([inspect.unwrap(member).__code__])


@functools.cache
def skip_recorder_frames() -> None:
    """After a graph break, Dynamo compiles each function that is called, which includes the recorder's hooks."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for code in list_code_objects(vars(module).values()):
                skip_frames(code, is_recursive=code.co_name == "call_guarded")


class OpenRegion(threading.local):
    def __init__(self) -> None:
        self.frame: FrameType | None = None
        self.contexts = ExitStack()


def intercept_compiled_calls(create_context: ContextFactory, hooks: ExitStack) -> None:
    """Until `hooks` closes, each outermost call of a result of torch.compile runs in `create_context()`.

    The context encloses Dynamo's guard checks and compilations.
    """
    if not IS_SUPPORTED:
        return
    if "torch._dynamo" not in sys.modules:
        first_use = hooks.enter_context(ExitStack())

        def compile_first(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            first_use.close()
            compiled = original(*args, **kwargs)
            intercept_compiled_calls(create_context, first_use)
            return compiled

        first_use.enter_context(intercept_attribute(torch, "compile", compile_first))
        return
    skip_recorder_frames()
    eval_frame, region = torch._dynamo.eval_frame, OpenRegion()
    original = eval_frame._maybe_set_eval_frame

    def set_callback(callback: object) -> object:
        # compile_wrapper calls this twice: with Dynamo's callback and, in a finally block, with the `prior` one.
        frame = sys._getframe(1)
        if frame is region.frame:
            region.frame = None
            region.contexts.close()
        elif region.frame is None and callback is not None and frame.f_code.co_name == "compile_wrapper":
            if frame.f_locals.get("prior") is None:
                region.frame = frame
                region.contexts.enter_context(create_context())
        return original(callback)

    hooks.enter_context(replace_attribute(eval_frame, "_maybe_set_eval_frame", set_callback))


may_use_cuda_graphs: Callable[[], bool] = torch.cuda.is_initialized


def intercept_cuda_graphs(create_context: ContextFactory, hooks: ExitStack) -> None:
    """Until `hooks` closes, Inductor warms up, captures and replays its CUDA graphs in `create_context()`."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def run_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with create_context():
            return original(*args, **kwargs)

    hooks.enter_context(intercept_attribute(CUDAGraphTreeManager, "_run", run_graph))
