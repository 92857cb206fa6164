"""Captures call stacks as text: innermost frame first, one line each."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
from types import CodeType, FrameType

import torch

MAX_FRAME_COUNT = 48
MAX_CACHED_STACK_COUNT = 4096
OMITTED_PATHS = (
    os.path.dirname(__file__) + os.sep,
    torch.nn.modules.module.__file__,
    torch.overrides.__file__,
    contextlib.__file__,
)
SHAPE_INFERENCE_FRAME = re.compile(r"pipelining.\w+\.py, line \d+, in (\w*_inference|_initialize_\w*stages?),")

# The code objects are kept so that their ids, which the keys hold, stay unique.
_stacks: dict[tuple[object, ...], tuple[str, list[CodeType]]] = {}


def format_frame(frame: FrameType) -> str:
    code, line = frame.f_code, frame.f_lineno or 0
    return (
        f"File {code.co_filename}, line {line}, in {code.co_name},  {linecache.getline(code.co_filename, line).strip()}"
    )


def capture_stack(outer_frame_id: int = 0, outer_stack: str = "") -> str:
    """`outer_stack` is the known stack of the frame whose id is `outer_frame_id`, at which the traversal stops."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != outer_frame_id:
        frames.append(frame)
        frame = frame.f_back
    key = (outer_stack, *[id(each.f_code) for each in frames], *[each.f_lasti for each in frames])
    cached = _stacks.get(key)
    if cached is None:
        lines = [format_frame(each) for each in frames if not each.f_code.co_filename.startswith(OMITTED_PATHS)]
        if len(_stacks) >= MAX_CACHED_STACK_COUNT:
            _stacks.clear()
        text = "\n".join([*lines, *outer_stack.splitlines()][:MAX_FRAME_COUNT])
        cached = _stacks[key] = (text, [each.f_code for each in frames])
    return cached[0]


def is_shape_inference(stack: str) -> bool:
    """True while torch.distributed.pipelining sets up its stages: handshakes, and a pass on uninitialized memory."""
    return "pipelining" in stack and SHAPE_INFERENCE_FRAME.search(stack) is not None
