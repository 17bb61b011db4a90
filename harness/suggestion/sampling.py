"""The images that a round decodes and encodes: a bounded sample of the pool, and the labeled images."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from harness.api.dataset import Dataset, Grouping, Listing
from harness.api.group_splits import mark_first_in_group
from harness.api.images import Images
from harness.data import store
from harness.data.groups import label_components, link_identical_rows, load_group_links
from harness.data.loaded_dataset import open_stores
from harness.data.near_duplicates import load_near_duplicates
from harness.data.readers.group_directories import group_by_subdirectory
from harness.data.readers.layout import SUBDIRECTORIES
from harness.data.readers.partial_labels import PartialLabels, create_listing
from harness.data.readers.user_data import Folder
from harness.data.variants import Variant
from harness.utils.files import hash_json
from harness.utils.logging import logger

POOL_IMAGES_PER_LABEL = 20
# The sample grows with the labels, up to this many times `count`.
MAX_ROUND_COUNT = 5
# The kernel matrix of the largest sample takes 400 MB.
MIN_POOL_SIZE, MAX_POOL_SIZE = 1_000, 10_000
MAX_LABELED_COUNT = 5_000
# A table cannot hold a byte that is not UTF-8, and its reader takes a backslash for a path separator.
_UNWRITABLE_CHARACTER = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class ImageSample:
    image_store: store.Store
    labeled_rows: np.ndarray
    pool_rows: np.ndarray
    """The rows that may be suggested. No two are copies of each other, and none is a copy of a labeled image."""
    sampled_count: int
    """How many unlabeled images were read."""

    def select_images(self, rows: np.ndarray, device: torch.device) -> Images:
        origins = np.c_[np.zeros_like(rows), rows]
        return Images(self.image_store.pixel_ids[rows], device, (self.image_store.create_source(),), origins)


class _SampleDataset(Dataset):
    """Presents a listing to the image store, without the requirement of two classes."""

    name = "suggestion sample"
    is_user_data = True

    def __init__(self, folder: Folder, listing: Listing) -> None:
        self.folder, self.listing, self.skip_unreadable = folder, listing, folder.skip_unreadable

    @property
    def title(self) -> str:
        return self.folder.title

    @property
    def cache_version(self) -> str:
        return hash_json([self.listing.classes, [(sample.label, sample.part) for sample in self.listing.samples]])

    def files(self) -> list[str]:
        return [str(sample.image) for sample in self.listing.samples]

    def read(self) -> Listing:
        return self.listing

    def read_groups(self) -> Grouping | None:
        if self.folder.layout.group == SUBDIRECTORIES:
            return group_by_subdirectory(self.folder.path, self.listing)
        return self.listing.grouping


def get_table_name(root: Path, file: str) -> str:
    """The cell that names `file`. Spaces around a cell and a leading apostrophe would not survive a spreadsheet."""
    name = os.path.relpath(file, root).replace(os.sep, "/")
    return f"./{name}" if name[0].isspace() or name[0] == "'" else name


def sample_images(folder: Folder, labels: PartialLabels, skipped_files: set[str], count: int, seed: int) -> ImageSample:
    """Decode a sample for `count` suggestions. `skipped_files` and their copies are not suggested."""
    candidates = [file for file in labels.unlabeled if file not in labels.held_out and file not in skipped_files]
    label_count = sum(part == "train" for _, part in labels.labeled.values())
    pool_size = POOL_IMAGES_PER_LABEL * min(label_count + count, MAX_ROUND_COUNT * count)
    pool_size = min(max(pool_size, MIN_POOL_SIZE), MAX_POOL_SIZE)
    pool_files = _shuffle_files(folder.path, candidates, seed)[:pool_size]
    # These are decoded only to find their copies in the pool.
    excluded_files = [file for file in labels.unlabeled if file in labels.held_out or file in skipped_files]
    listing = create_listing(labels.labeled, [*pool_files, *excluded_files])
    dataset = _SampleDataset(folder, replace(listing, grouping=labels.grouping))
    _, image_store = open_stores(dataset, Variant("", folder.resize))

    row_by_file = {file: row for row, file in enumerate(image_store.paths)}
    # The order of content hashes, unlike that of file names, is the same for every copy of the directory.
    rows = np.array(sorted(row_by_file[file] for file in pool_files if file in row_by_file), np.int64)
    row_count = len(image_store.ids)
    pairs = link_identical_rows(image_store)
    if folder.match_near_duplicates:
        pairs = np.r_[pairs, load_near_duplicates(image_store, folder.title)]
    copy_ids = label_components(row_count, pairs)
    group_ids = label_components(row_count, np.r_[pairs, load_group_links(dataset, image_store)[1]])
    # A label in the group of a test image would be left out of training.
    rows = rows[~np.isin(group_ids[rows], group_ids[image_store.parts == store.TEST])]
    rows = rows[~np.isin(copy_ids[rows], np.delete(copy_ids, rows))]
    # Of several copies, the largest is the easiest to label.
    rows = rows[np.argsort(-image_store.shapes[rows].prod(1), kind="stable")]
    rows = np.sort(rows[mark_first_in_group(np.zeros_like(rows), copy_ids[rows])])
    return ImageSample(image_store, _sample_labeled_rows(image_store), rows, len(pool_files))


def _shuffle_files(root: Path, files: Iterable[str], seed: int) -> list[str]:
    """Sort by a hash of the name, so that a later round's sample overlaps this one and reuses its features."""
    names = {file: get_table_name(root, file) for file in files}
    if invalid_files := [file for file, name in names.items() if _UNWRITABLE_CHARACTER.search(name)]:
        logger.warning(
            f"{len(invalid_files)} images, such as {invalid_files[0]!r}, are not suggested, because a table cannot "
            "hold their names. Rename them."
        )
    valid_files = names.keys() - set(invalid_files)
    return sorted(valid_files, key=lambda file: hashlib.sha256(f"{seed}/{names[file]}".encode()).digest())


def _sample_labeled_rows(image_store: store.Store) -> np.ndarray:
    """At most `MAX_LABELED_COUNT` training rows. Only the largest classes are truncated."""
    rows = np.flatnonzero(image_store.parts == store.TRAIN)
    rows = rows[np.argsort(image_store.labels[rows], kind="stable")]
    labels = image_store.labels[rows]
    ranks = np.arange(len(rows)) - np.searchsorted(labels, labels)
    return rows[np.argsort(ranks, kind="stable")[:MAX_LABELED_COUNT]]
