"""The process-wide settings that a method can change: torch's, NumPy's, the environment and the working directory."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
lazy import torch
lazy from PIL import Image, ImageFile

type ProcessState = dict[str, Any]
type _Accessors = tuple[Callable[[], Any], Callable[[Any], object]]

_ENVIRONMENT_PREFIX = "$"
# Below `torch`. Setting one of these can change those after it, so they are restored in this order.
_TORCH_FLAGS = (
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.mkldnn.enabled",
)


@contextmanager
def isolate_process_state(overrides: Mapping[str, Any] | None = None) -> Iterator[ProcessState]:
    """Apply `overrides`, and restore every setting on exit. The yielded dict then holds those that were changed."""
    original_state = read_process_state()
    changes: ProcessState = {}
    # Inference mode has no setter, but this context manager restores it.
    with torch.inference_mode(torch.is_inference_mode_enabled()):
        try:
            _write_process_state(original_state | dict(overrides or {}))
            yield changes
        finally:
            changes |= find_changes(original_state)
            _write_process_state(original_state)
            torch.clear_autocast_cache()


def find_changes(original_state: ProcessState) -> ProcessState:
    """The current value of every setting that differs from `original_state`."""
    state = read_process_state()
    names = state.keys() | original_state.keys()
    return {name: state.get(name) for name in names if state.get(name) != original_state.get(name)}


def read_process_state() -> ProcessState:
    state = {name: _read_setting(getter) for name, (getter, _) in _build_accessors().items()}
    return state | {_ENVIRONMENT_PREFIX + name: value for name, value in os.environ.items()}


def _write_process_state(state: ProcessState) -> None:
    for name, (getter, setter) in _build_accessors().items():
        if state[name] is not None and _read_setting(getter) != state[name]:
            setter(state[name])
    variables = {
        name.removeprefix(_ENVIRONMENT_PREFIX): value
        for name, value in state.items()
        if name.startswith(_ENVIRONMENT_PREFIX) and value is not None
    }
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _read_setting(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError, OSError:  # Contradictory TF32 flags, or a deleted working directory.
        return None


@cache
def _build_accessors() -> dict[str, _Accessors]:
    cuda = torch.backends.cuda
    accessors: dict[str, _Accessors] = {
        "working_directory": (os.getcwd, os.chdir),
        "numpy_errors": (np.geterr, lambda value: np.seterr(**value)),
        "max_image_pixels": (
            lambda: (Image.MAX_IMAGE_PIXELS,),
            lambda value: setattr(Image, "MAX_IMAGE_PIXELS", *value),
        ),
        "load_truncated_images": _build_attribute_accessors(ImageFile, "LOAD_TRUNCATED_IMAGES"),
        "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default_device": (torch.get_default_device, _set_default_device),
        "grad_mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "inference_mode": (torch.is_inference_mode_enabled, lambda _: None),
        "anomaly_detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "thread_count": (torch.get_num_threads, torch.set_num_threads),
        "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "deterministic_algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "autocast_depth": (_get_autocast_depth, _set_autocast_depth),
        "autocast_cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "flash_attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        "efficient_attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        "math_attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        "cudnn_attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    for device_type in ("cpu", "cuda"):
        for name, getter, setter in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast_dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            accessors[f"{name}_{device_type}"] = partial(getter, device_type), partial(setter, device_type)
    for flag in _TORCH_FLAGS:
        owner_path, _, name = flag.rpartition(".")
        accessors[flag] = _build_attribute_accessors(attrgetter(owner_path)(torch), name)
    for module in map(import_module, ("torch.nn.modules.module", "torch.optim.optimizer")):
        for name, hooks in vars(module).items():
            if name.startswith("_global_") and isinstance(hooks, dict):
                accessors[name] = hooks.copy, partial(_replace_items, hooks)
    return accessors


def _build_attribute_accessors(owner: object, name: str) -> _Accessors:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _replace_items(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    target.clear()
    target.update(items)


def _set_default_device(device: torch.device) -> None:
    # An explicit "cpu" would install a mode that intercepts every torch call.
    torch.set_default_device(None if device.type == "cpu" else device)


def _get_autocast_depth() -> int:
    """While it is above 0, autocast keeps its 16-bit copies of weights, even after an optimizer has changed them."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    while (current_depth := _get_autocast_depth()) != depth:
        (torch.autocast_decrement_nesting if current_depth > depth else torch.autocast_increment_nesting)()
