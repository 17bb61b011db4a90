"""Detecting the weights files that a method reads outside the kit, e.g. through timm, torchvision or the Hub."""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors
import torch

from harness.utils.files import hash_file

_MODEL_LIBRARIES = {"diffusers", "huggingface_hub", "open_clip", "timm", "torchvision", "transformers"}
_LOADER_PACKAGES = {"numpy", "safetensors", "torch", *_MODEL_LIBRARIES, *sys.stdlib_module_names}


@contextmanager
def detect_weights(on_load: Callable[[Path], None], start_time: float | None = None) -> Iterator[None]:
    """Call `on_load` before tensors are read from a file, unless the method wrote that file after `start_time`."""
    start_time = start_time or _read_file_system_time()

    def report_file(source: Any, packages: list[str]) -> None:
        source = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
            return
        # The kit calls `used_weights` itself, and the harness's checkpoints are not pre-trained weights.
        if next((package for package in packages if package not in _LOADER_PACKAGES), None) == "harness":
            return
        path = Path(source).absolute()
        is_new = start_time <= path.stat().st_mtime <= time.time()
        if not is_new or _is_download(path):
            on_load(path)

    # Each patch is below the public function, which a library may have imported by name already.
    open_file, import_script, load_arrays = torch.serialization._open_file_like, torch._C.import_ir_module, np.load

    def open_torch_file(source: Any, mode: str) -> Any:
        if "r" in mode:
            report_file(source, _list_calling_packages())
        return open_file(source, mode)

    def import_torchscript(unit: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        report_file(source, _list_calling_packages())
        return import_script(unit, source, *args, **kwargs)

    def open_safetensors(self: object, filename: Any, *args: Any, **kwargs: Any) -> None:
        report_file(filename, _list_calling_packages())

    def load_numpy_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        if (packages := _list_calling_packages())[0] in _MODEL_LIBRARIES:  # Some ViT weights are .npz files.
            report_file(file, packages)
        return load_arrays(file, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.serialization, "_open_file_like", open_torch_file))
        stack.enter_context(patch.object(torch._C, "import_ir_module", import_torchscript))
        stack.enter_context(patch.object(safetensors.safe_open, "__init__", open_safetensors))
        stack.enter_context(patch.object(np, "load", load_numpy_file))
        yield


def get_weights_name(path: Path) -> str:
    """The file's name, after its repository's if it is in the Hub's cache."""
    repositories = [part.removeprefix("models--") for part in path.parts if part.startswith("models--")]
    return "/".join([*(name.replace("--", "/") for name in repositories[-1:]), path.name])


def hash_weights(path: Path) -> str:
    status = path.stat()
    return _hash_file(path, status.st_size, status.st_ctime_ns)


@cache
def _hash_file(path: Path, size: int, change_time: int) -> str:
    return hash_file(path)


def _read_file_system_time() -> float:
    """File modification times use a coarser clock, which lags `time.time`."""
    with tempfile.TemporaryFile() as file:
        return os.fstat(file.fileno()).st_mtime


def _list_calling_packages() -> list[str]:
    """The top-level package of each frame on the stack outside this module, innermost first."""
    names = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    return [name.partition(".")[0] for name in names if name != __name__]


def _is_download(path: Path) -> bool:
    is_in_hub_cache = any(part.startswith("models--") for part in path.parts)
    directories = (Path(torch.hub.get_dir()).absolute(), Path("~/.cache/clip").expanduser())
    is_from_url = any(frame.f_globals is vars(torch.hub) for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_in_hub_cache or is_from_url or any(map(path.is_relative_to, directories))
