"""Describing `weight_norm`, `spectral_norm` and `AveragedModel`'s function as plain values, and rebuilding them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import swa_utils

_NORM_HOOKS = {"weight_norm": WeightNorm, "spectral_norm": SpectralNorm}
_AVERAGING_FACTORIES = ("get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn")


def describe_hooks(module: nn.Module) -> list[list[Any]] | None:
    """The module's forward hooks, or `None` unless all are those of `nn.utils.weight_norm` and `spectral_norm`."""
    names_by_type = {cls: name for name, cls in _NORM_HOOKS.items()}
    hooks = module._forward_pre_hooks.values()
    if module._forward_hooks or any(type(hook) not in names_by_type for hook in hooks):
        return None
    return [[names_by_type[type(hook)], vars(hook)] for hook in hooks]


def restore_hooks(module: nn.Module, descriptions: list[list[Any]]) -> None:
    for name, arguments in descriptions:
        module.register_forward_pre_hook(_NORM_HOOKS[name](**arguments))


def restore_parametrizations(module: Any) -> None:
    """Add the properties that read `module.parametrizations`. `register_parametrization` would reinitialize them."""
    parametrize._inject_new_class(module)
    for tensor_name in module.parametrizations:
        parametrize._inject_property(module, tensor_name)


def describe_averaging_function(function: object) -> list[Any] | None:
    """The name and the arguments of the function in `swa_utils` that returned `function`, if one did."""
    if not inspect.isfunction(function) or function.__module__ != swa_utils.__name__:
        return None
    factory_name = function.__qualname__.partition(".")[0]
    arguments = inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    return [factory_name, arguments] if factory_name in _AVERAGING_FACTORIES else None


def build_averaging_function(factory_name: str, arguments: dict[str, float]) -> Callable[..., Any]:
    if factory_name not in _AVERAGING_FACTORIES:
        raise ValueError(f"unknown averaging function {factory_name}")
    return getattr(swa_utils, factory_name)(**arguments)
