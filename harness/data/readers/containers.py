"""Read the images and labels of in-memory containers: arrays, lists, and torch and Hugging Face data sets."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from harness.data.image_conversion import CHANNEL_COUNTS, is_single_image
from harness.data.readers import hub
from harness.utils.errors import InputError

type Label = int | str | None

EXPECTED_DATA = (
    "a path, (images, labels), a torch or Hugging Face Dataset, a harness.Dataset, or a dict of parts such as "
    '{"train": (images, labels), "test": (images, labels), "unlabeled": images}'
)
# torchvision transforms that change an image's type, and not its content.
_TYPE_CONVERSIONS = frozenset({"ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToDtype", "ConvertImageDtype"})


class Container(NamedTuple):
    length: int
    read: Callable[[Sequence[int]], Iterable[tuple[Any, Label]]]
    """The image and the label at each index. An integer label is one without a class name."""
    may_be_random: bool = True


def open_container(data: Any, name: str, *, labeled: bool, classes: Sequence[str] | None = None) -> Container:
    """`name` identifies `data` in error messages. `classes` replaces the names of its integer labels."""
    if isinstance(data, tuple) and len(data) == 2 and (labeled or not is_single_image(data[1])):
        if isinstance(data[1], tuple) and data[1] and getattr(data[1][0], "ndim", 0) > 2:
            raise InputError(f'{name} is a tuple of two parts. Name them: {{"train": ..., "test": ...}}.')
        images = open_container(data[0], name, labeled=False)
        if labeled:
            return _attach_labels(images, data[1], name, classes)
        if data[1] is not None:  # Only validated, so that a second batch of images is not discarded as labels.
            _attach_labels(images, data[1], name, None)
        return images
    if is_hugging_face_dataset(data):
        return _open_hugging_face(data, name, labeled, classes)
    if _is_instance_of(data, "pandas", "Series"):  # Its `[]` takes index labels, not positions.
        data = data.tolist()
    _check_indexable(data, name, labeled)
    # A subclass that overrides `__getitem__` may do anything, and is read through it.
    if type(data).__getitem__ is Subset.__getitem__:
        parent = open_container(data.dataset, name, labeled=labeled, classes=classes)
        parent_indices = [int(index) + parent.length * bool(index < 0) for index in data.indices]
        if not all(0 <= index < parent.length for index in parent_indices):
            raise InputError(f"{name} is a Subset with indices outside its data set of {parent.length:,} images.")
        return Container(len(parent_indices), lambda indices: parent.read([parent_indices[index] for index in indices]))
    if type(data).__getitem__ is ConcatDataset.__getitem__:
        return _concatenate([open_container(item, name, labeled=labeled, classes=classes) for item in data.datasets])
    return _open_indexable(data, name, labeled, classes)


def is_hugging_face_dataset(data: object) -> bool:
    return _is_instance_of(data, "datasets.arrow_dataset", "Dataset")


def list_if_not_indexable(data: Any) -> Any:
    """A generator's or a set's items as a list. `open_container` refuses a `DataLoader`, whose order may be random."""
    is_only_iterable = isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    return list(data) if is_only_iterable and not isinstance(data, DataLoader) else data


def is_container(data: object) -> bool:
    """Whether `data` has items and is not one image. `open_container` may still refuse it."""
    if is_single_image(data) or getattr(data, "ndim", 1) == 0:
        return False
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def list_values(values: Any, name: str, expected_count: int) -> list[Any]:
    """One Python value for each image, by position. Missing values become `None`."""
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} have type {type(values).__name__}; expected a list, an array, a tensor or a Series.")
    if getattr(values, "ndim", 1) > 2:
        raise InputError(f"{name} have shape {tuple(np.shape(values))}; expected one value for each image.")
    values = values.to_numpy() if _is_instance_of(values, "pandas", "DataFrame") else values
    items = values.tolist() if hasattr(values, "tolist") else list(values)
    if (count := len(items) if isinstance(items, list) else 1) != expected_count or not isinstance(items, list):
        raise InputError(f"{name} have length {count:,}, but there are {expected_count:,} images. Give one for each.")
    return [_convert_scalar(item) for item in items]


def list_class_names(classes: Any) -> list[str]:
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set) else []
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise InputError("classes must be a list of distinct, non-empty strings, in the order of the labels from 0.")
    return list(map(str, names))


def _is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Imports nothing: no instance of a class exists before its module is imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _check_indexable(data: Any, name: str, labeled: bool) -> None:
    if isinstance(data, type):
        raise InputError(f"{name} is the class {data.__name__}; expected an instance of it.")
    prefix = f"{name} has type {type(data).__name__}"
    if isinstance(data, DataLoader):
        raise InputError(f"{prefix}, which may shuffle, batch and drop images. Pass loader.dataset.")
    if isinstance(data, Iterator | IterableDataset):
        raise InputError(f"{prefix}, which cannot be indexed. Pass list(...) of it.")
    if isinstance(data, Mapping):
        raise InputError(f"{prefix}; expected images. Pass one of its values: {', '.join(map(repr, list(data)[:5]))}.")
    if (
        isinstance(data, str | bytes)
        or _is_instance_of(data, "pandas", "DataFrame")
        or not hasattr(data, "__getitem__")
    ):
        expected = EXPECTED_DATA if name == "data" else "an array, a tensor, a list of images or a Dataset"
        raise InputError(f"{prefix}; expected {expected}.")
    if not hasattr(data, "__len__") or getattr(data, "ndim", None) == 0:
        raise InputError(f"{prefix}, which has no length. Pass several images, or define __len__.")
    shape = tuple(data.shape) if getattr(data, "ndim", None) == 3 else ()
    if shape and shape[2] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS and not labeled:
        raise InputError(f"{name} has shape {shape}, which is one image. Add a batch axis: image[None].")


def _attach_labels(images: Container, values: Any, name: str, classes: Sequence[str] | None) -> Container:
    labels = [
        _parse_label(value, f"{name}[{index}]", classes)
        for index, value in enumerate(list_values(values, f"The labels of {name}", images.length))
    ]
    return Container(
        images.length,
        lambda indices: (
            (image, labels[index]) for index, (image, _) in zip(indices, images.read(indices), strict=True)
        ),
        images.may_be_random,
    )


def _concatenate(containers: Sequence[Container]) -> Container:
    starts = [0, *accumulate(container.length for container in containers)]

    def read_items(indices: Sequence[int]) -> Iterator[tuple[Any, Label]]:
        for number, consecutive in groupby(indices, lambda index: bisect_right(starts, index) - 1):
            yield from containers[number].read([index - starts[number] for index in consecutive])

    return Container(starts[-1], read_items)


def _open_hugging_face(table: Any, name: str, labeled: bool, classes: Sequence[str] | None) -> Container:
    if table.format["type"] == "custom":
        raise InputError(f"{name} has a transform. Pass dataset.with_format(None): each method applies its own.")
    images = Container(
        len(table), lambda indices: ((image, None) for image in hub.iterate_images(name, table, indices))
    )
    if not labeled:
        return images
    values, table_classes = hub.read_label_column(name, table)
    return _attach_labels(images, values, name, classes or table_classes)


def _open_indexable(data: Any, name: str, labeled: bool, classes: Sequence[str] | None) -> Container:
    target_transform = getattr(data, "target_transform", None)
    own_classes = getattr(data, "classes", None)
    if not classes and target_transform is None and isinstance(own_classes, list | tuple):
        classes = own_classes if all(isinstance(class_name, str) for class_name in own_classes) else None
    reads_files = _is_plain_image_folder(data)

    def read_items(indices: Sequence[int]) -> Iterator[tuple[Any, Label]]:
        for index in indices:
            try:
                item = data.samples[index] if reads_files else data[index]
            except Exception as error:  # The user's `__getitem__` may raise anything.
                raise InputError(f"Reading item {index} of {name} raised {type(error).__name__}: {error}") from error
            image, *labels = _unpack_item(item, f"{name}[{index}]")
            if not labeled:
                yield image, None
            elif not labels:
                raise InputError(f"{name}[{index}] has no label. As data, pass {EXPECTED_DATA}.")
            else:
                label = target_transform(labels[0]) if reads_files and target_transform else labels[0]
                yield image, _parse_label(_convert_scalar(label), f"{name}[{index}]", classes)

    return Container(
        len(data), read_items, not (reads_files or isinstance(data, list | tuple) or hasattr(data, "ndim"))
    )


def _is_plain_image_folder(data: Any) -> bool:
    """Whether each item is the content of a file in `data.samples`. Only that file gives a JPEG its id."""
    module = sys.modules.get("torchvision.datasets.folder")
    return (
        module is not None
        and type(data).__getitem__ is module.DatasetFolder.__getitem__
        and data.loader in (module.default_loader, module.pil_loader)
        and _preserves_content(data.transform)
    )


def _preserves_content(transform: Any) -> bool:
    if not type(transform).__module__.startswith("torchvision."):
        return transform is None
    if type(transform).__name__ == "Compose":
        return all(map(_preserves_content, transform.transforms))
    return type(transform).__name__ in _TYPE_CONVERSIONS


def _unpack_item(item: Any, name: str) -> Sequence[Any]:
    """The image, followed by the label if there is one."""
    if not isinstance(item, Mapping):
        return item if isinstance(item, tuple | list) and item else [item]
    images = [item[key] for key in hub.IMAGE_COLUMNS if key in item]
    if not images:
        raise InputError(f"{name} has the keys {list(item)}; expected 'image' and 'label', or a tuple (image, label).")
    return [images[0], *(item[key] for key in hub.LABEL_COLUMNS if key in item)]


def _convert_scalar(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and len(value) == 1:  # Labels of shape [N, 1].
        value = value[0]
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return None if type(value).__module__.startswith("pandas") and pd.isna(value) is True else value


def _parse_label(value: Any, name: str, classes: Sequence[str] | None) -> Label:
    if value is None or value in (-1, "-1", ""):
        return None
    if isinstance(value, list | tuple):
        raise InputError(
            f"The label of {name} has {len(value)} values; expected one integer or string. For one-hot labels, pass "
            "labels.argmax(1). Multi-label data is not supported."
        )
    if isinstance(value, str):
        if classes and value not in classes:
            raise InputError(f"The label {value!r} of {name} is not in classes.")
        return value
    if not isinstance(value, int) or value < 0:
        raise InputError(
            f"The label of {name} is {value!r}; expected a string, an integer from 0, or -1 or None for unlabeled."
        )
    if classes and value >= len(classes):
        raise InputError(
            f"The label of {name} is {value}, but there are {len(classes)} class names. Pass "
            "harness.Arrays(..., classes=[...]) with one name for each label from 0."
        )
    return classes[value] if classes else value
