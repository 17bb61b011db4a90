"""A `DataLoader` whose position is part of a checkpoint."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from harness.training_loop.random_state import preserve_random_state
from harness.training_loop.run_metadata import get_run_metadata
from harness.utils.errors import HarnessError

LOADER_ADVICE = "replace DataLoader with harness.kit.training.ResumableLoader, which takes the same arguments"


class ResumableLoader(DataLoader[Any]):
    """A `DataLoader` that resumes in mid-epoch. `next(loader)` returns batches endlessly, across epochs.

    Each batch is loaded under a seed that depends only on its position, so resuming replays the current epoch's
    batches and then continues with the same order and augmentations. All iterators of a loader share its position.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A persistent worker's random state would depend on all earlier epochs.
        kwargs = kwargs | {"persistent_workers": False}
        super().__init__(*args, **kwargs)
        self._seed = int(torch.randint(2**31, (), generator=self.generator, device="cpu"))
        self._epoch, self._batch_count = 0, 0
        self._batches: Iterator[Any] | None = None
        if (loaders := get_run_metadata().loaders) is not None:
            loaders.append(self)

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        self._epoch, self._batch_count, self._batches = self._epoch + 1, 0, None
        return LoaderIterator(self)

    def __next__(self) -> Any:
        try:
            return self.load_batch()
        except StopIteration:
            for batch in self:
                return batch
        raise HarnessError(f"the loader has no batch: batch_size={self.batch_size}, drop_last={self.drop_last}")

    def load_batch(self) -> Any:
        """The current epoch's next batch. Raise `StopIteration` at its end."""
        with self._seed_generators():
            if self._batches is None:
                self._batches = super().__iter__()
            batch = next(self._batches)
        self._batch_count += 1
        return batch

    def state_dict(self) -> dict[str, int]:
        return {"seed": self._seed, "epoch": self._epoch, "batch_count": self._batch_count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state != self.state_dict():
            self._seed, self._epoch, self._batch_count, self._batches = state["seed"], state["epoch"], 0, None
            for _ in range(state["batch_count"]):
                self.load_batch()

    @contextmanager
    def _seed_generators(self) -> Iterator[None]:
        """Seed the CPU's global generators and the samplers' own for one batch, and restore them afterwards."""
        owners = (self, self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        candidates = [torch.default_generator, *(getattr(owner, "generator", None) for owner in owners)]
        states = {item: item.get_state() for item in candidates if isinstance(item, torch.Generator)}
        seeds = np.random.SeedSequence([self._seed, self._epoch, self._batch_count]).generate_state(2 + len(states))
        python_seed, numpy_seed, *torch_seeds = seeds.tolist()
        with preserve_random_state(torch.device("cpu")):
            random.seed(python_seed)
            np.random.seed(numpy_seed)
            for generator, seed in zip(states, torch_seeds, strict=True):
                generator.manual_seed(seed)
            try:
                yield
            finally:
                for generator, state in states.items():
                    generator.set_state(state)


class LoaderIterator:
    """It has no state of its own, so one that was created before a resumed loop continues at the restored position."""

    def __init__(self, loader: ResumableLoader) -> None:
        self.loader = loader

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        return self.loader.load_batch()

    def __len__(self) -> int:
        return len(self.loader)
