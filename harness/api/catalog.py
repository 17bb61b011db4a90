"""The input of a protocol's split: each image's content hash, label and part, ordered by content."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from harness.api.group_splits import select_holdout
from harness.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Catalog:
    """Images are identified by their index into `ids` and `labels`. The arrays are read-only: all seeds share them."""

    classes: tuple[str, ...]
    ids: np.ndarray
    """uint8 `[N, 16]` content hashes. Identical images have equal ids."""
    labels: np.ndarray
    """int64 `[N]`, −1 where the class is unknown."""
    train: np.ndarray
    """Indices that may be labeled or put in the pool."""
    test: np.ndarray
    extra: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Indices that can only be in the pool: the data set's unlabeled part, or another data set."""
    groups: np.ndarray | None = None
    """int64 `[N]`. Images with one group id are copies of one image, or belong to one patient, video or other named
    group. No group is both in `test` and in `train` or `extra`. `None` if no two images share a group."""

    def __post_init__(self) -> None:
        for name in ("ids", "labels", "train", "test", "extra", "groups"):
            if (array := getattr(self, name)) is not None:
                view = np.asarray(array).view()
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    def get_groups(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.groups is None else self.groups[indices]

    def has_groups(self, indices: np.ndarray) -> bool:
        """Whether any two of these images share a group."""
        return len(np.unique(self.get_groups(indices))) < len(indices)

    def exclude_groups(self, indices: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """`indices` without the images that share a group with one of `held_out`."""
        return indices[~np.isin(self.get_groups(indices), self.get_groups(held_out))]

    def shuffle_indices(self, indices: np.ndarray, key: str) -> np.ndarray:
        """`indices` sorted by a hash of each image and `key`: the same on every machine, whatever the other images."""
        return indices[np.argsort(self._hash_images(indices, key), kind="stable")]

    def draw_uniform(self, indices: np.ndarray, key: str) -> np.ndarray:
        """A pseudo-random number in [0, 1) for each image, from a hash of it and `key`: the same on every machine."""
        return (self._hash_images(indices, key) >> 11) / 2**53

    def by_class(self, seed: int) -> list[np.ndarray]:
        """Each class's training indices, shuffled by `seed`. Taking prefixes makes smaller budgets nest."""
        return self._split_by_class(self.shuffle_indices(self.train, f"draw {seed}"))

    def take(self, images: np.ndarray, label: int, amount: int | float) -> tuple[np.ndarray, np.ndarray]:
        """The first `amount` of a class's indices, and the rest. A float is a fraction, rounded down to at least 1."""
        count = max(1, int(Fraction(str(amount)) * len(images))) if isinstance(amount, float) else amount
        if count > len(images):
            raise InputError(
                f"Class {self.classes[label]!r} has {len(images)} training images "
                f"(and {np.sum(self.labels[self.test] == label)} for testing), but the split needs {count}."
            )
        return images[:count], images[count:]

    def hold_out_test_part(self, amount: int | float) -> Catalog:
        """A catalog with `amount` of each class moved to the test part, the same for every seed."""
        order = self.shuffle_indices(self.train, "test")
        test_by_class = [
            self.take(indices, label, amount)[0] for label, indices in enumerate(self._split_by_class(order))
        ]
        test = np.concatenate(test_by_class)
        if self.has_groups(order):
            target_counts = np.array([len(indices) for indices in test_by_class])
            test = order[select_holdout(self.labels[order], self.get_groups(order), target_counts)]
        train, extra = np.setdiff1d(self.train, test), self.exclude_groups(self.extra, test)
        return replace(self, train=train, test=np.sort(test), extra=extra)

    def compute_fingerprint(self, header: Sequence[object], labels: np.ndarray, roles: Sequence[np.ndarray]) -> str:
        """A hash of `header`, and of each image's content, label and role, whatever their order."""
        encoded_header = [str(value).encode() for value in header]
        digest = hashlib.sha256(b"".join(b"%d:%b" % (len(text), text) for text in encoded_header))
        for indices in roles:
            rows = np.column_stack([self.ids[indices].view(">u8"), (labels[indices] + 1).astype(np.uint64)])
            digest.update(b"%d:" % len(rows) + rows[np.lexsort(rows.T[::-1])].astype(">u8").tobytes())
        return digest.hexdigest()[:16]

    def _hash_images(self, indices: np.ndarray, key: str) -> np.ndarray:
        hash_key, ids = hashlib.sha256(key.encode()).digest(), self.ids[indices].tobytes()
        copy_indices = self._copy_indices[indices].tolist()
        digests = b"".join(
            hashlib.blake2b(
                ids[16 * index : 16 * index + 16] + b"%d" % copy_index, key=hash_key, digest_size=8
            ).digest()
            for index, copy_index in enumerate(copy_indices)
        )
        return np.frombuffer(digests, ">u8")

    def _split_by_class(self, indices: np.ndarray) -> list[np.ndarray]:
        labels = self.labels[indices]
        ends = np.bincount(labels, minlength=len(self.classes)).cumsum()
        return np.split(indices[np.argsort(labels, kind="stable")], ends[:-1])

    @cached_property
    def _copy_indices(self) -> np.ndarray:
        """The shuffle's tie-breaker: 0 for an image's first copy, 1 for its second. Test copies are numbered last."""
        id_words, is_test = self.ids.view(">u8"), np.isin(np.arange(len(self.ids)), self.test)
        order = np.lexsort([self.labels, is_test, id_words[:, 1], id_words[:, 0]])
        is_first = np.r_[True, (id_words[order][1:] != id_words[order][:-1]).any(1)]
        ranks = np.arange(len(order))
        copy_indices = np.empty_like(order)
        copy_indices[order] = ranks - np.maximum.accumulate(ranks * is_first)
        return copy_indices
