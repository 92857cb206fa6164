"""Finds the models of a job that names none."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from .model import get_type_name, unwrap_module


def list_parameter_ids(optimizer: Optimizer) -> list[int]:
    return [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def list_root_modules(known_modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the process's modules that have no parent. The garbage collector does not list frozen objects."""
    # isinstance would read `__class__`, which runs the code of lazy proxies.
    objects = (*known_modules, *gc.get_objects())
    modules = {id(each): each for each in objects if issubclass(type(each), nn.Module) and "_modules" in vars(each)}
    child_ids = {id(child) for module in modules.values() for child in module.children()}
    return [module for key, module in modules.items() if key not in child_ids]


def find_models(called_module: nn.Module | None, optimizers: Sequence[Optimizer]) -> dict[str, nn.Module]:
    """Returns the outermost modules around `called_module` and around the optimizers' parameters, by class name.

    They are in the order of their parameters in `optimizers`, which is the same in every run of a script.
    """
    called_modules = [] if called_module is None else [called_module]
    parameter_ids = [key for optimizer in optimizers for key in list_parameter_ids(optimizer)]
    parameter_ids += [id(parameter) for module in called_modules for parameter in module.parameters()]
    roots = [(root, {id(each) for each in root.parameters()}) for root in list_root_modules(called_modules)]
    # Of two roots with the same parameters, one is a wrapper or a view, and the one that is called is preferred.
    roots.sort(key=lambda item: (len(item[1]), item[0] is called_module), reverse=True)
    models: dict[str, nn.Module] = {}
    name_counts: Counter[str] = Counter()
    covered_ids: set[int] = set()
    for key in parameter_ids:
        if key not in covered_ids and (match := next((item for item in roots if key in item[1]), None)):
            name = get_type_name(unwrap_module(match[0]))
            models[f"{name}_{name_counts[name]}" if name_counts[name] else name] = match[0]
            name_counts[name] += 1
            covered_ids |= match[1]
    return models
