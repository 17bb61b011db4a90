"""Detecting `DataLoader` iterators that span a loop's steps, whose position no checkpoint can hold."""

import gc
import sys
import traceback
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from harness.training_loop.resumable_loader import ResumableLoader


class IteratorMonitor:
    """Create it before the loop's first step. It watches the iterators that are then local variables of the callers."""

    def __init__(self, method: object) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        self._counts = _read_counts([value for frame in frames for value in frame.f_locals.values()])
        # A `cycle` discards its iterator after one epoch, and does not expose its position.
        self._has_cycle = any(
            type(value) is cycle
            for frame in frames
            if frame.f_locals.get("self") is method
            for value in frame.f_locals.values()
        )
        self._has_scanned = False

    def scan_heap_once(self, keep: Sequence[object]) -> bool:
        """Also watch the iterators inside generators, `zip` or containers. Returns whether this call added any.

        Only the next step shows whether they advance. A scan takes about 30 ms, so it waits for the first checkpoint.
        """
        if self._has_scanned:
            return False
        self._has_scanned = True
        counts = _read_counts(gc.get_referrers(*_BaseDataLoaderIter.__subclasses__()))
        resumable = [item._batches for item in keep if isinstance(item, ResumableLoader)]
        new_counts = {item: count for item, count in counts.items() if item not in [*self._counts, *resumable]}
        self._counts |= new_counts
        return bool(new_counts)

    def has_advanced_iterator(self) -> bool:
        return self._has_cycle or any(iterator._num_yielded != count for iterator, count in self._counts.items())


def _read_counts(values: Sequence[object]) -> dict[_BaseDataLoaderIter, int]:
    # By type, because `isinstance` reads `__class__`, which a proxy object may compute.
    iterators: list[Any] = [value for value in values if issubclass(type(value), _BaseDataLoaderIter)]
    # An iterator whose constructor raised has no count.
    return {iterator: iterator._num_yielded for iterator in iterators if hasattr(iterator, "_num_yielded")}
