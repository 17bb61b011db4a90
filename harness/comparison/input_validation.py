"""Validation of the user's options and images, before any model loads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.api import registry
from harness.api.declarations import NOVEL_CLASSES
from harness.api.group_splits import mark_splittable
from harness.api.ordering import find_default_protocol
from harness.comparison.image_selection import ImageSelection
from harness.data.readers.directory import normalize_unicode
from harness.runner.benchmark_lookup import open_dataset
from harness.runner.splits import LoadedBenchmark
from harness.utils.errors import InputError


def resolve_benchmark(
    data: Any, protocol: str | None, new_classes: int | Sequence[str], split: Mapping[str, Any] | None = None
) -> LoadedBenchmark:
    """Reads no image. The protocol determines presets and recorded metrics, but `Folds` creates the splits."""
    if isinstance(new_classes, int) and new_classes < 0:
        raise InputError(f"--new-classes must be at least 1, not {new_classes}.")
    protocol = protocol or find_default_protocol(has_novel_classes=bool(new_classes))
    protocol_class = registry.find_entry("protocols", protocol).load()
    has_novel_classes = NOVEL_CLASSES in protocol_class.compare_tags
    if new_classes and not has_novel_classes:
        raise InputError(
            f"New classes go with --protocol {find_default_protocol(has_novel_classes=True)}, not {protocol}."
        )
    if has_novel_classes and not new_classes:
        raise InputError(
            f"{protocol} requires the new classes: their number as --new-classes N, or preferably their names as "
            "--new-class NAME."
        )
    if fixed_keys := sorted({"shots", "share"} & set(split or {})):
        raise InputError(f"compare creates its own splits, so --split {fixed_keys[0]} has no effect. Use --shots.")
    split_settings = {"share": 1} if "share" in protocol_class.Config.model_fields else {}
    loaded_benchmark = LoadedBenchmark.resolve(
        protocol, data=open_dataset(data), split=split_settings | dict(split or {})
    )
    benchmark = loaded_benchmark.benchmark.model_copy(update={"name": f"compare:{loaded_benchmark.dataset.title}"})
    return replace(loaded_benchmark, benchmark=benchmark)


def check_labels(loaded_benchmark: LoadedBenchmark, shots: int | None) -> None:
    catalog, images = loaded_benchmark.data.catalog, ImageSelection.from_dataset(loaded_benchmark.data)
    counts, min_count = np.bincount(catalog.labels[images.train], minlength=len(catalog.classes)), shots or 1
    if errors := [
        f"{name!r} has {count}" for name, count in zip(catalog.classes, counts, strict=True) if count < min_count
    ]:
        raise InputError(f"Each class needs {min_count} or more training images, but {', '.join(errors)}.")
    if len(images.test) == 0 and counts.max() < 2:
        raise InputError("Each class has one image, so none can be held out. Label a second of each, or add test/.")
    splittable = images.train[mark_splittable(catalog.labels[images.train], catalog.get_groups(images.train))]
    scored_classes = np.unique(catalog.labels[images.test if len(images.test) else splittable])
    if len(scored_classes) == 1:
        hint = "Add test images" if len(images.test) else "Label a second image"
        raise InputError(
            f"Only {catalog.classes[scored_classes[0]]!r} can be scored, so a method that always predicts it would "
            f"win. {hint} of the other classes."
        )


def add_new_classes(loaded_benchmark: LoadedBenchmark, new_classes: int | Sequence[str]) -> LoadedBenchmark:
    """Append `new_classes` to the catalog's classes. No image has their label."""
    data = loaded_benchmark.data
    class_count, pool_size = new_classes if isinstance(new_classes, int) else len(new_classes), len(data.unlabeled)
    if class_count > pool_size:
        raise InputError(
            f"{class_count:,} new classes cannot be found in {pool_size:,} unlabeled images. Add more to unlabeled/."
        )
    if isinstance(new_classes, int):
        names = [f"new class {index + 1}" for index in range(class_count)]
    else:
        names = [normalize_unicode(name.strip()) for name in new_classes]
        existing_names = set(data.catalog.classes)
        for name in names:
            if not name or name in existing_names:
                raise InputError(f"--new-class {name!r} is empty, repeated, or a class that has labels already.")
            existing_names.add(name)
    catalog = replace(data.catalog, classes=(*data.catalog.classes, *names))
    prompt_names = (*data.names, *(name.replace("_", " ") for name in names))
    return replace(loaded_benchmark, preloaded_data=replace(data, catalog=catalog, names=prompt_names))
