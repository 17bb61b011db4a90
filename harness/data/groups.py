"""Groups that a split must not divide: copies of one image, and the images of one patient or video."""

import os
from pathlib import Path

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from harness.api.dataset import Dataset, Grouping
from harness.data import decode
from harness.data.array_cache import load_arrays
from harness.data.store import Store
from harness.utils.files import hash_json


def label_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` images, the id of its connected component under the index `pairs` `[M, 2]`."""
    if len(pairs) == 0:
        return np.arange(count)
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def link_identical_rows(store: Store) -> np.ndarray:
    """Pairs of rows with one id. They are adjacent, since a store is sorted by id."""
    rows = np.flatnonzero((store.ids[1:] == store.ids[:-1]).all(1))
    return np.c_[rows, rows + 1]


def load_group_links(dataset: Dataset, store: Store) -> tuple[str, np.ndarray]:
    """The source of the data set's named groups, empty without any, and pairs of rows that share a group."""

    def compute_links() -> dict[str, np.ndarray]:
        grouping = dataset.read_groups() or Grouping("", ())
        return {"source": np.array(grouping.source), "pairs": _link_group_members(store, grouping)}

    key = dataset.groups_cache_key
    arrays = (
        compute_links() if key is None else load_arrays(store.directory / f"groups-{hash_json(key)}.npz", compute_links)
    )
    return str(arrays["source"]), arrays["pairs"]


def _link_group_members(store: Store, grouping: Grouping) -> np.ndarray:
    """Pairs of rows: each member of a named group, with the group's first member."""
    if not grouping.source:
        return np.zeros((0, 2), np.int64)
    rows: dict[str | bytes, int] = {path: row for row, path in enumerate(store.paths)}
    rows |= {content_hash.tobytes(): row for row, content_hash in enumerate(store.ids)}
    first_rows: dict[str, int] = {}
    pairs = []
    for image, group in grouping.members:
        key = os.path.abspath(image) if isinstance(image, str | Path) else _try_hash_image(image)
        if (row := rows.get(key)) is not None:
            pairs.append((first_rows.setdefault(group, row), row))
    return np.array(pairs, np.int64).reshape(-1, 2)


def _try_hash_image(image: bytes | np.ndarray) -> bytes:
    try:
        return decode.inspect_image(image, keep_bit_depth=True).id
    except Exception:  # Pillow raises errors of many kinds, and the store has reported this image already.
        return b""
