"""Indexes the modules of the recorded models, without their wrappers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, TypeAlias

from torch import nn

from . import compat, compiler_compat
from .trace import Module, Value
from .value_format import create_scalar

if TYPE_CHECKING:
    from .parameters import Parameter

Chunks: TypeAlias = nn.Module | Sequence[nn.Module]
Models: TypeAlias = Chunks | Mapping[str, Chunks]

# Classes that wrap a child named `module`. Any other class may compute something around a child of that name.
WRAPPER_CLASS_NAME = re.compile(r"DataParallel|DDP|FSDP|Float16Module|DeepSpeedEngine")
SETTING_TYPES = frozenset((bool, int, float, str))
MAX_SETTING_LENGTH = 64


@dataclass(slots=True, eq=False)
class ModuleEntry:
    module: nn.Module
    row: Module
    is_selected: bool
    # A forward pre-hook of the module or of an ancestor may gather or overwrite its weights.
    follows_pre_hooks: bool
    # True for a model, and for the members of a container that is given as the model.
    is_entry_point: bool
    parameters: dict[str, Parameter] = field(default_factory=dict)
    # The parameters that FSDP gathers for a call of this module.
    gathered_parameters: list[Parameter] = field(default_factory=list)
    was_called: bool = False


def find_wrapped_module(module: nn.Module, children: Mapping[str, nn.Module]) -> nn.Module | None:
    for name in compat.WRAPPED_CHILD_NAMES:
        if name in children:
            return children[name]
    if "module" in children and not is_fsdp2_class(type(module)):
        is_wrapper = any(WRAPPER_CLASS_NAME.search(base.__name__) for base in type(module).__mro__)
        return children["module"] if is_wrapper else None
    return None


def unwrap_module(module: nn.Module) -> nn.Module:
    wrapped = find_wrapped_module(module, dict(module.named_children()))
    return module if wrapped is None else unwrap_module(wrapped)


def is_fsdp2_class(module_type: type) -> bool:
    return len(module_type.__bases__) == 2 and module_type.__bases__[0].__name__ == "FSDPModule"


def get_type_name(module: nn.Module) -> str:
    if type(module).__module__.startswith("torch.jit"):
        return str(getattr(module, "original_name", type(module).__name__))
    return (type(module).__bases__[1] if is_fsdp2_class(type(module)) else type(module)).__name__


def read_settings(module: nn.Module) -> dict[str, Value]:
    settings = {"settings.training": create_scalar(getattr(module, "training", False))}
    for name, setting in vars(module).items():
        if type(setting) in SETTING_TYPES and name[0] != "_":
            if type(setting) is not str or len(setting) <= MAX_SETTING_LENGTH:
                settings["settings." + name] = create_scalar(setting)
    return settings


class ModelIndex:
    def __init__(self, models: Models, patterns: Sequence[str]) -> None:
        self.entries: dict[int, ModuleEntry] = {}  # By the module's id, parents first.
        self.wrappers: list[tuple[nn.Module, ModuleEntry]] = []
        self._patterns = patterns
        for name, model in models.items() if isinstance(models, Mapping) else [("", models)]:
            chunks = model if isinstance(model, list | tuple) else [model]
            if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
                raise TypeError(
                    f"model must be a module, a list of modules or a dict of them, not {type(model).__name__}"
                )
            for chunk_index, chunk in enumerate(chunks):
                self._add_module(chunk, str(name), None, chunk_index)

    def _add_module(self, module: nn.Module, path: str, parent: ModuleEntry | None, chunk_index: int) -> ModuleEntry:
        if id(module) in self.entries:
            return self.entries[id(module)]
        if not compiler_compat.IS_SUPPORTED and compat.is_compiled(module):
            raise ValueError(
                f"{path or 'the model'} went through torch.compile, which can be recorded only with PyTorch "
                f"{compiler_compat.MIN_TORCH_VERSION} or newer"
            )
        children = dict(module.named_children())
        wrapped = find_wrapped_module(module, children)
        if wrapped is not None:
            entry = self._add_module(wrapped, path, parent, chunk_index)
            self.wrappers.append((module, entry))
            return entry
        is_selected = not self._patterns or any(fnmatchcase(path, pattern) for pattern in self._patterns)
        entry = self.entries[id(module)] = ModuleEntry(
            module,
            Module(path, get_type_name(module), parent.row if parent else None, chunk_index),
            is_selected=is_selected or (parent is not None and parent.is_selected),
            follows_pre_hooks=compat.has_forward_pre_hooks(module) or (parent is not None and parent.follows_pre_hooks),
            is_entry_point=parent is None or (parent.is_entry_point and not has_forward(parent.module)),
        )
        for name, child in children.items():
            self._add_module(child, f"{path}.{name}" if path else name, entry, chunk_index)
        return entry


def has_forward(module: nn.Module) -> bool:
    return next(base for base in type(module).__mro__ if "forward" in vars(base)) is not nn.Module
