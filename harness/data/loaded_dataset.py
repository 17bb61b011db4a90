"""A data set's catalog, and the pixel stores that its indices refer to."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image
lazy import torch

from harness.api.catalog import Catalog
from harness.api.dataset import Dataset
from harness.api.group_splits import mark_first_in_group
from harness.data import store
from harness.data.diagnostics import Conflict, Diagnostics, Duplicate
from harness.data.groups import label_components, link_identical_rows, load_group_links
from harness.data.near_duplicates import load_near_duplicates
from harness.data.pack import Pack
from harness.data.variants import Variant
from harness.utils.errors import InputError
from harness.utils.logging import logger
lazy from harness.api.images import Images

MIN_UNIFORM_CLASS_SIZE = 4


@dataclass(frozen=True, eq=False)
class LoadedDataset:
    dataset: Dataset
    catalog: Catalog
    names: tuple[str, ...]
    stores: tuple[store.Store, ...]
    original_stores: tuple[store.Store, ...]
    """For each of `stores`, the store without the pixel variant."""
    diagnostics: Diagnostics
    held_out: bool
    """Whether the harness chose the test part, because the data has none."""
    unlabeled: np.ndarray
    """`catalog.extra`, and the images that it lacks because the harness held their group out."""

    @cached_property
    def paths(self) -> list[str]:
        """Each image's file, as an absolute path; empty for an image without one, as in Parquet."""
        return [
            path if os.path.isabs(path) else "" for image_store in self.original_stores for path in image_store.paths
        ]

    @cached_property
    def sizes(self) -> np.ndarray:
        """int64 `[N, 2]`: each image's width and height, upright and before any pixel variant."""
        return np.concatenate([image_store.shapes[:, ::-1] for image_store in self.original_stores])

    def load_image(self, index: int) -> Image.Image:
        """The image at `index`, at its native size, as upright RGB."""
        store_index, row = self._locate_rows(np.array([index]))[0].tolist()
        return self.original_stores[store_index].load_image(row)

    def get_image_name(self, index: int) -> str:
        """The image's absolute path, or for in-memory data a name such as `train[17]`. It is empty without either."""
        store_index, row = self._locate_rows(np.array([index]))[0].tolist()
        return self.original_stores[store_index].get_row_name(row)

    def select_images(self, indices: np.ndarray, device: torch.device) -> Images:
        ids = np.concatenate([image_store.pixel_ids for image_store in self.stores])[indices]
        sources = tuple(image_store.create_source() for image_store in self.stores)
        return Images(ids, device, sources, self._locate_rows(indices))

    def _locate_rows(self, indices: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *(len(image_store.ids) for image_store in self.stores)])
        store_indices = np.searchsorted(starts, indices, side="right") - 1
        return np.stack([store_indices, indices - starts[store_indices]], 1)


def find_pack(dataset: Dataset, variant: Variant) -> Pack | None:
    """A pack of `variant`, or of one that it can be derived from. It takes precedence over other copies."""
    return next(filter(None, (Pack.find(dataset, source) for source in variant.source_variants)), None)


def open_stores(dataset: Dataset, variant: Variant) -> tuple[store.Store, store.Store]:
    """The store of the local copy, and the store of its `variant`."""
    pack = find_pack(dataset, variant)
    source = pack.open_store() if pack else store.open_dataset_store(dataset)
    for skipped_file in source.skipped:
        logger.warning(f"Skipped: {skipped_file}")
    is_packed_variant = pack and pack.variant.suffix == variant.suffix
    return source, (Variant("", variant.resize) if is_packed_variant else variant).open_store(source, dataset.title)


def load_dataset(dataset: Dataset, variant: Variant, pool: Dataset | None = None) -> LoadedDataset:
    """Build the catalog of `dataset`. All images of `pool` are added to it without labels."""
    original_stores, stores = zip(*(open_stores(item, variant) for item in (dataset, pool) if item), strict=True)
    source, main_store = original_stores[0], stores[0]
    ids = np.concatenate([image_store.ids for image_store in stores])
    pool_count = len(ids) - len(main_store.ids)
    labels = np.r_[main_store.labels, np.full(pool_count, -1)]
    parts = np.r_[main_store.parts, np.full(pool_count, store.UNLABELED)]
    diagnostics = Diagnostics(
        (*dataset.list_skipped_files(), *source.skipped), *(() if dataset.curated else _find_duplicates(source))
    )
    groups = None
    if not dataset.curated:
        groups, diagnostics = _find_groups(dataset, source, diagnostics, len(ids))
    diagnostics.log_duplicates()
    keep_mask = np.ones(len(ids), bool)
    keep_mask[diagnostics.dropped_indices] = False
    train, test, extra = (np.flatnonzero(keep_mask & (parts == part)) for part in range(len(store.PARTS)))
    catalog = Catalog(main_store.classes, ids, labels, train, test, extra, groups)
    if len(main_store.classes) < 2:
        description = f"only {main_store.classes[0]!r}, with {len(train)} images" if main_store.classes else "none"
        raise InputError(f"At least two classes are needed, and {dataset.title} has {description}.")
    catalog = replace(catalog, train=catalog.exclude_groups(train, test), extra=catalog.exclude_groups(extra, test))
    unlabeled = catalog.extra
    diagnostics = replace(diagnostics, test_overlap_count=len(train) + len(extra) - len(catalog.train) - len(unlabeled))
    for sentence in diagnostics.describe_groups():
        logger.info(sentence)
    if len(test) == 0:
        catalog = catalog.hold_out_test_part(dataset.holdout)
    _check_groups(catalog, diagnostics, train, held_out=len(test) == 0)
    for label in np.setdiff1d(np.arange(len(main_store.classes)), labels[catalog.test]):
        logger.warning(f"Class {main_store.classes[label]!r} has no test images, so it does not count in the scores.")
    names = tuple(name.replace("_", " ") for name in dataset.get_prompt_names(main_store.classes, main_store.names))
    return LoadedDataset(
        dataset, catalog, names, stores, original_stores, diagnostics, held_out=len(test) == 0, unlabeled=unlabeled
    )


def _find_groups(
    dataset: Dataset, source: store.Store, diagnostics: Diagnostics, image_count: int
) -> tuple[np.ndarray | None, Diagnostics]:
    """The catalog's group ids, and `diagnostics` with their sources and counts."""
    pairs = link_identical_rows(source)
    if dataset.match_near_duplicates:
        pairs = np.r_[pairs, _drop_uniform_classes(source, pairs, load_near_duplicates(source, dataset.title))]
    components = label_components(image_count, pairs)
    rows = np.setdiff1d(pairs, diagnostics.dropped_indices)
    copies: dict[int, list[int]] = {}
    for row in rows.tolist():
        copies.setdefault(components[row], []).append(row)
    conflicts = filter(None, (_find_conflict(source, tuple(members)) for members in copies.values()))
    diagnostics = replace(diagnostics, near_duplicate_count=len(rows) - len(copies), near_conflicts=tuple(conflicts))
    group_source, links = load_group_links(dataset, source)
    if group_source:
        group_count = len(np.unique(label_components(image_count, links)[links]))
        diagnostics = replace(diagnostics, group_source=group_source, group_count=group_count)
        pairs = np.r_[pairs, links]
    return label_components(
        image_count, pairs
    ) if group_source or diagnostics.near_duplicate_count else None, diagnostics


def _drop_uniform_classes(source: store.Store, identical_pairs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """`pairs` without the matches that join a whole class, as a fixed camera or rendered shapes give."""
    if len(pairs) == 0:
        return pairs
    components = label_components(len(source.ids), np.r_[identical_pairs, pairs])
    rows = np.setdiff1d(np.flatnonzero(source.parts == store.TRAIN), identical_pairs[:, 1])
    labels = source.labels[rows]
    component_counts = np.bincount(labels[mark_first_in_group(labels, components[rows])])
    uniform_labels = np.flatnonzero((component_counts == 1) & (np.bincount(labels) >= MIN_UNIFORM_CLASS_SIZE))
    if len(uniform_labels):
        names = ", ".join(repr(source.classes[label]) for label in uniform_labels)
        logger.warning(f"All training images of {names} are nearly identical, so they are not treated as copies.")
    return pairs[~np.isin(components[pairs[:, 0]], components[rows[np.isin(labels, uniform_labels)]])]


def _check_groups(catalog: Catalog, diagnostics: Diagnostics, train: np.ndarray, held_out: bool) -> None:
    """Refuse groups that leave nothing to train on or to score. `train` is the part as the data gives it."""
    sources = [f"the groups from {diagnostics.group_source}"] * bool(diagnostics.group_source)
    sources += ["near-duplicates"] * bool(diagnostics.near_duplicate_count)
    options = ["--group none"] * bool(diagnostics.group_source)
    options += ["--layout exact_copies=true"] * bool(diagnostics.near_duplicate_count)
    cause, hint = " and ".join(sources), f"If these images are independent, pass {' '.join(options)}."
    if held_out and catalog.has_groups(train) and len(np.unique(catalog.labels[catalog.test])) < 2:
        group_count = len(np.unique(catalog.get_groups(train)))
        raise InputError(
            f"Too few groups to hold out a test part: with {cause}, the labeled images form {group_count:,}. At least "
            f"two classes need images from two or more groups. {hint}"
        )
    if not held_out and len(empty_labels := np.setdiff1d(catalog.labels[train], catalog.labels[catalog.train])):
        names = ", ".join(repr(catalog.classes[label]) for label in empty_labels)
        raise InputError(
            f"With {cause}, every training image of the class {names} overlaps the test part. Split the data so that "
            f"no group is in both parts, or give it without a test part. {hint}"
        )


def _find_conflict(source: store.Store, rows: tuple[int, ...]) -> Conflict | None:
    labels = sorted({int(source.labels[row]) for row in rows} - {-1})
    if len(labels) < 2:
        return None
    return Conflict(rows, tuple(source.classes[label] for label in labels), tuple(map(source.get_row_name, rows)))


def _find_duplicates(source: store.Store) -> tuple[tuple[Duplicate, ...], tuple[Conflict, ...]]:
    """Retain one copy of each image, preferring a test copy, and none of an image whose labels conflict."""
    duplicates, conflicts = [], []
    starts = np.flatnonzero(np.r_[True, (source.ids[1:] != source.ids[:-1]).any(1), True])
    for group in np.flatnonzero(np.diff(starts) > 1):
        rows = tuple(range(starts[group], starts[group + 1]))
        if conflict := _find_conflict(source, rows):
            conflicts.append(conflict)
        else:
            retained_row = next((row for row in rows if source.parts[row] == store.TEST), rows[0])
            duplicates.append(Duplicate(retained_row, tuple(row for row in rows if row != retained_row)))
    return tuple(duplicates), tuple(conflicts)
