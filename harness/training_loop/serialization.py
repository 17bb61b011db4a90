"""Tensors, modules, estimators and built-in values in one safetensors file. Loading it runs no code from the file.

The file's metadata holds a JSON tree. A value of a type that JSON lacks is an object whose single key is a type tag.
"""

import json
import sys
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
lazy from torchvision import transforms

from harness.api.images import Images
from harness.api.method import Task
from harness.training_loop import estimators, reparametrizations
from harness.training_loop.resumable_loader import LOADER_ADVICE, LoaderIterator, ResumableLoader
from harness.utils.errors import HarnessError, InputError
from harness.utils.files import write_atomically
from harness.utils.module_names import get_saved_module_name

# A file that needs no entry of format 2 is written as format 1, which earlier versions read.
FORMAT = 2
CPU = torch.device("cpu")
# Layers of these libraries may be imported for a file; any other class must be imported already.
LAYER_LIBRARIES = (
    "harness.kit.",
    "torch.nn.",
    "torch.optim.swa_utils",
    "torchvision.models.",
    "torchvision.ops.",
    "torchvision.transforms.",
    "timm.layers.",
    "timm.models.",
    "open_clip.",
)
ACTIVATIONS = ("relu", "leaky_relu", "gelu", "silu", "elu", "mish", "tanh", "sigmoid")
TORCH_FUNCTIONS = ("relu", "tanh", "sigmoid")
# The classes of `torchvision.transforms` that are not modules.
PLAIN_TRANSFORMS = ("Compose", "PILToTensor", "ToPILImage", "ToTensor")
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (dict, float, int, list, set)}
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class UnserializableStateError(HarnessError):
    """A value that is not a tensor, a module or a supported built-in value."""


class CorruptStateError(InputError):
    """A file that is corrupt, or that `write_state` did not write."""


def write_state(
    path: Path, value: Any, device: torch.device = CPU, header: Mapping[str, Any] | None = None, config: object = None
) -> None:
    """`device` is the run's. `header` is JSON that can be read without building `value`.

    A saved model passes its method's `config`: references to it are saved, and custom averaging functions left out.
    """
    encoder = _Encoder(device, config)
    tree = json.dumps({"header": header, "value": encoder.encode(value, "self")})
    metadata = {"harness_format": str(encoder.format), "tree": tree, "crc32": _compute_checksum(tree, encoder.tensors)}
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(encoder.tensors, metadata))


def check_state(value: Any, device: torch.device, config: object = None) -> None:
    """Raise the `UnserializableStateError` that `write_state` would."""
    _Encoder(device, config).encode(value, "self")


def read_state(path: Path, device: torch.device, config: object = None) -> Any:
    """The value in a file, with its tensors on `device`, except those that were on the CPU in a GPU run."""
    with _open_state_file(path) as (file, metadata):
        tensors = _read_tensors(path, file, metadata)
        return _Decoder(tensors, device, config).decode(json.loads(metadata["tree"])["value"])


def verify_state(path: Path) -> None:
    """Raise `CorruptStateError` if the file is truncated or altered. It needs none of the saved classes."""
    with _open_state_file(path) as (file, metadata):
        _read_tensors(path, file, metadata)


def read_header(path: Path) -> Any:
    with _open_state_file(path) as (_, metadata):
        return json.loads(metadata["tree"])["header"]


@contextmanager
def _open_state_file(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            if int(file.metadata()["harness_format"]) > FORMAT:
                raise CorruptStateError(f"{path.name} was written by a newer harness; upgrade to read it")
            yield file, file.metadata()
    except (
        safetensors.SafetensorError,
        BadZipFile,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        ImportError,
    ) as error:
        raise CorruptStateError(f"{path.name} is damaged, or was not written by the harness ({error})") from None


def _read_tensors(path: Path, file: Any, metadata: dict[str, str]) -> dict[str, torch.Tensor]:
    tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if metadata["crc32"] != _compute_checksum(metadata["tree"], tensors):
        raise CorruptStateError(f"{path.name} is damaged: its checksum does not match")
    return tensors


def _compute_checksum(tree: str, tensors: dict[str, torch.Tensor]) -> str:
    checksum = zlib.crc32(tree.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _resolve_module_class(module_name: str, name: str) -> type[nn.Module]:
    target: Any = (
        import_module(module_name) if module_name.startswith(LAYER_LIBRARIES) else sys.modules.get(module_name)
    )
    for part in name.split("."):
        target = getattr(target, "__dict__", {}).get(part)
    if not (isinstance(target, type) and issubclass(target, nn.Module)):
        raise CorruptStateError(f"the file needs the torch module {module_name}.{name}; import it before loading")
    return target


def _get_class_path(cls: type, attribute_path: str) -> list[str]:
    try:
        _resolve_module_class(cls.__module__, cls.__qualname__)
    except CorruptStateError:
        raise UnserializableStateError(
            f"{attribute_path} cannot be saved: its class {cls.__name__} is defined inside a function. Define it at "
            "module level"
        ) from None
    return [get_saved_module_name(cls.__module__), cls.__qualname__]


def _get_advice(value: object) -> str:
    if isinstance(value, ResumableLoader | LoaderIterator):
        return "Create the loader and its first iterator before the loop"
    if isinstance(value, DataLoader | _BaseDataLoaderIter):
        return f"Make it a local variable of fit, and {LOADER_ADVICE}"
    if isinstance(value, Task | Images):
        return "Store only the values that predict needs, such as task.num_outputs or images.pixels()"
    if callable(value):
        return "Do not store it: define it at module level or as a method, and call it by its name"
    return (
        "Make it a local variable of fit; if a loop changes it, also give it state_dict and load_state_dict and list "
        "it in keep=. If predict needs it, store its data as tensors, arrays or built-in values"
    )


def _is_plain_transform(value: object) -> bool:
    return type(value).__module__ == "torchvision.transforms.transforms" and type(value).__name__ in PLAIN_TRANSFORMS


class _Encoder:
    def __init__(self, device: torch.device, config: object) -> None:
        self.device = device
        self.config = config
        self.format = 1
        self.tensors: dict[str, torch.Tensor] = {}
        # Keeps each object alive, so that its `id` is not reused.
        self.objects_by_id: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any, attribute_path: str) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, nn.Module) and self.config is not None:
            value = value._modules.get("_orig_mod", value)  # A saved model holds what `torch.compile` wrapped.
        if isinstance(value, torch.Tensor | nn.Module):
            return self._encode_reference(value, attribute_path)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self.encode(torch.from_numpy(value.copy()), attribute_path)}
        if isinstance(value, list):
            return [self.encode(item, f"{attribute_path}[{i}]") for i, item in enumerate(value)]
        if isinstance(value, tuple | set):
            return {"set" if isinstance(value, set) else "tuple": self.encode(list(value), attribute_path)}
        if isinstance(value, Counter):
            self.format = 2
            return {"counter": self.encode(dict(value), attribute_path)}
        if isinstance(value, defaultdict) and value.default_factory in DEFAULT_FACTORIES.values():
            self.format = 2
            factory: Any = value.default_factory
            return {"defaultdict": [factory.__name__, self.encode(dict(value), attribute_path)]}
        if isinstance(value, dict):
            return {
                "dict": [
                    [self.encode(k, attribute_path), self.encode(v, f"{attribute_path}.{k}")] for k, v in value.items()
                ]
            }
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, type) and issubclass(value, nn.Module):
            return {"class": _get_class_path(value, attribute_path)}
        if activation := next((name for name in ACTIVATIONS if value is getattr(nn.functional, name)), None):
            return {"activation": activation}
        self.format = 2
        if value is self.config:
            return {"config": None}
        if estimators.is_estimator(value) or isinstance(
            value, np.ndarray | np.random.Generator | np.random.RandomState
        ):
            return {"skops": self._encode_with_skops(value, attribute_path)}
        if isinstance(value, deque):
            return {"deque": self.encode([list(value), value.maxlen], attribute_path)}
        if function_name := next((name for name in TORCH_FUNCTIONS if value is getattr(torch, name)), None):
            return {"function": function_name}
        if isinstance(value, torch.Generator):
            return {"generator": [value.device.type, self.encode(value.get_state(), attribute_path)]}
        if description := reparametrizations.describe_averaging_function(value):
            return {"averaging": self.encode(description, attribute_path)}
        if _is_plain_transform(value):
            return {"transform": [type(value).__name__, self.encode(vars(value), attribute_path)]}
        if isinstance(value, Enum) and isinstance(value, transforms.InterpolationMode):
            return {"interpolation": value.value}
        raise UnserializableStateError(
            f"{attribute_path} is a {type(value).__name__}, which cannot be saved. {_get_advice(value)}"
        )

    def _encode_with_skops(self, value: object, attribute_path: str) -> Any:
        try:
            content = estimators.dump_estimator(value)
        except Exception as error:  # skops calls the `__reduce__` of whatever an estimator holds.
            raise UnserializableStateError(
                f"{attribute_path} cannot be saved: {str(error).rstrip('.')}. Store only scikit-learn's own "
                "estimators, and apply your functions and classes outside them"
            ) from None
        return self.encode(torch.frombuffer(bytearray(content), dtype=torch.uint8), attribute_path)

    def _encode_reference(self, value: torch.Tensor | nn.Module, attribute_path: str) -> dict[str, Any]:
        """Tied weights and shared modules are stored once, and stay tied."""
        if id(value) in self.objects_by_id:
            return {"same": self.objects_by_id[id(value)][0]}
        object_id = len(self.objects_by_id)
        self.objects_by_id[id(value)] = (object_id, value)
        if isinstance(value, torch.Tensor):
            # Preserve the memory layout: fused optimizers assume that their state has the strides of the weights.
            order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
            self.tensors[str(object_id)] = (
                value.detach().permute(order).cpu().clone(memory_format=torch.contiguous_format)
            )
            requires_grad = value.requires_grad if isinstance(value, nn.Parameter) else None
            return {"tensor": [object_id, requires_grad, value.device.type != self.device.type, order]}
        class_path = _get_class_path(parametrize.type_before_parametrizations(value), attribute_path)
        body = {part: self.encode(items, attribute_path) for part, items in self._split_module(value, attribute_path)}
        return {"module": [object_id, *class_path, body]}

    def _split_module(self, module: nn.Module, attribute_path: str) -> Iterator[tuple[str, Any]]:
        attributes = {key: item for key, item in vars(module).items() if key not in _MODULE_INTERNALS}
        if isinstance(module, AveragedModel) and self.config is not None:
            attributes |= {"avg_fn": None, "multi_avg_fn": None}  # Only training calls them.
        if isinstance(module, nn.RNNBase):
            self.format = 2
            del attributes["_flat_weight_refs"]  # Weak references, which `_init_flat_weights` rebuilds.
        yield "attributes", attributes
        yield "parameters", module._parameters
        yield "buffers", module._buffers
        yield "children", module._modules
        if (hooks := reparametrizations.describe_hooks(module)) is None:
            raise UnserializableStateError(
                f"{attribute_path} has forward hooks, which cannot be saved. Move their code into a module's forward"
            )
        if hooks:
            self.format = 2
            yield "hooks", hooks
        if parametrize.is_parametrized(module):
            self.format = 2
            yield "is_parametrized", True


class _Decoder:
    def __init__(self, tensors: dict[str, torch.Tensor], device: torch.device, config: object) -> None:
        self.config = config
        self.tensors = tensors
        self.device = device
        self.objects_by_id: dict[int, Any] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node:
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"counter": items}:
                return Counter(self.decode(items))
            case {"defaultdict": [factory_name, items]}:
                return defaultdict(DEFAULT_FACTORIES[factory_name], self.decode(items))
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"set": items}:
                return set(self.decode(items))
            case {"array": tensor}:
                return self.decode(tensor).cpu().numpy()
            case {"device": None}:
                return self.device
            case {"dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case {"class": [module_name, name]}:
                return _resolve_module_class(module_name, name)
            case {"activation": name} if name in ACTIVATIONS:
                return getattr(nn.functional, name)
            case {"config": None}:
                return self.config
            case {"skops": {"tensor": [object_id, *_]}}:
                return estimators.load_estimator(self.tensors[str(object_id)].numpy().tobytes())
            case {"generator": [device_type, state]}:
                generator = torch.Generator("cpu" if device_type == "cpu" else self.device)
                # A CUDA generator's state does not fit a CPU generator.
                is_same_type = generator.device.type == device_type
                return generator.set_state(self.decode(state).cpu()) if is_same_type else generator
            case {"deque": arguments}:
                return deque(*self.decode(arguments))
            case {"function": name} if name in TORCH_FUNCTIONS:
                return getattr(torch, name)
            case {"averaging": description}:
                return reparametrizations.build_averaging_function(*self.decode(description))
            case {"transform": [name, attributes]} if name in PLAIN_TRANSFORMS:
                transform = object.__new__(getattr(transforms, name))
                vars(transform).update(self.decode(attributes))
                return transform
            case {"interpolation": name}:
                return transforms.InterpolationMode(name)
            case {"same": object_id}:
                return self.objects_by_id[object_id]
            case {"tensor": [object_id, requires_grad, is_on_cpu, order]}:
                tensor = self.tensors[str(object_id)].permute(np.argsort(order).tolist())
                tensor = tensor.to("cpu" if is_on_cpu else self.device)
                self.objects_by_id[object_id] = tensor if requires_grad is None else nn.Parameter(tensor, requires_grad)
                return self.objects_by_id[object_id]
            case {"module": [object_id, module_name, name, body]}:
                return self._decode_module(object_id, module_name, name, body)
        raise ValueError(f"unknown entry {list(node)}")

    def _decode_module(self, object_id: int, module_name: str, name: str, body: dict[str, Any]) -> nn.Module:
        # The class's constructor never runs, so the file cannot choose arguments for any call.
        module = self.objects_by_id[object_id] = object.__new__(_resolve_module_class(module_name, name))
        nn.Module.__init__(module)
        vars(module).update(self.decode(body["attributes"]))
        module._parameters.update(self.decode(body["parameters"]))
        module._buffers.update(self.decode(body["buffers"]))
        module._modules.update(self.decode(body["children"]))
        reparametrizations.restore_hooks(module, self.decode(body.get("hooks", [])))
        if body.get("is_parametrized"):
            reparametrizations.restore_parametrizations(module)
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        return module
