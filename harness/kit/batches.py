"""Sampling batches of indices, and loading their pixels without waiting for the device."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, SupportsIndex, runtime_checkable

import torch

from harness.api.images import Pixels
from harness.utils import hardware
from harness.utils.errors import InputError

PREFETCH_BATCH_COUNT = 4


class Batches:
    """Shuffled batches of `count` indices from `start` on: `batches[step]` is int64 `[batch_size]` on the device.

    A batch depends only on the step and on a seed drawn at construction, so there is nothing to checkpoint. By default
    one shuffled epoch continues into the next, which also fills a batch from a set smaller than it. With `drop_last`,
    each epoch is a fresh shuffle without its last partial batch, and a set smaller than a batch is one batch.
    """

    def __init__(
        self, count: int, batch_size: int, device: torch.device, *, drop_last: bool = False, start: int = 0
    ) -> None:
        self.count = count
        self.start = start
        self.device = device
        self.batch_size = min(batch_size, count) if drop_last else batch_size
        self.steps_per_epoch = max(1, count // max(1, self.batch_size))
        self._epoch_length = self.steps_per_epoch * self.batch_size if drop_last else count
        # A block holds enough epochs for many steps, so that a batch spans at most two blocks.
        self._epochs_per_block = max(1, 64 * self.batch_size // max(1, count))
        self.seed = int(torch.randint(2**31, ()))
        self._blocks: dict[int, torch.Tensor] = {}

    def __getitem__(self, step: SupportsIndex) -> torch.Tensor:
        return hardware.upload(self.get_host_indices(step), self.device)

    def get_host_indices(self, step: SupportsIndex) -> torch.Tensor:
        """`self[step]` on the CPU."""
        if self.count == 0:
            raise InputError("Cannot sample a batch: count=0, expected at least 1 image in the split.")
        block, offset = divmod(step.__index__() * self.batch_size, self._epoch_length * self._epochs_per_block)
        batch = self._get_block(block)[offset : offset + self.batch_size]
        if len(batch) < self.batch_size:
            batch = torch.cat([batch, self._get_block(block + 1)[: self.batch_size - len(batch)]])
        return batch

    def _get_block(self, block: int) -> torch.Tensor:
        if block not in self._blocks:
            generator = torch.Generator().manual_seed(self.seed + block)
            permutations = [torch.randperm(self.count, generator=generator) for _ in range(self._epochs_per_block)]
            # Prefetching runs ahead of the current step, which may still be in the previous block.
            self._blocks = {index: indices for index, indices in self._blocks.items() if index == block - 1}
            self._blocks[block] = self.start + torch.stack(permutations)[:, : self._epoch_length].flatten()
        return self._blocks[block]


def gather_rows(rows: Pixels, host_indices: torch.Tensor) -> torch.Tensor:
    """`rows[host_indices]` of a device tensor or of streamed pixels, without synchronizing."""
    return rows[hardware.upload(host_indices, rows.device) if isinstance(rows, torch.Tensor) else host_indices]


@runtime_checkable
class StreamedRows(Protocol):
    """Rows that stay on disk, such as `Images.at` gives for a large set."""

    def read_batch(self, host_indices: torch.Tensor, /) -> Any:
        """Read rows into host memory. Any thread may call this."""

    def upload_batch(self, host_rows: Any, /) -> torch.Tensor: ...


class BatchLoader:
    """`loader[step]` is `pixels[batches[step]]`, concatenated over all `batches`, and never waits for the device.

    Streamed pixels are prefetched: background threads read the next steps' batches into pinned memory.
    """

    def __init__(self, pixels: Pixels | StreamedRows, *batches: Batches) -> None:
        self._rows = pixels
        self._batches = batches
        # Its threads start on first use, and exit when the loader is garbage-collected.
        self._executor = ThreadPoolExecutor(PREFETCH_BATCH_COUNT, "harness-prefetch")
        self._pending: dict[int, tuple[torch.Tensor, Future[Any]]] = {}

    def __getitem__(self, step: SupportsIndex) -> torch.Tensor:
        return self.load(step)[1]

    def load(self, step: SupportsIndex) -> tuple[torch.Tensor, torch.Tensor]:
        """The step's indices and their rows, both on the device."""
        step_index, device = step.__index__(), self._batches[0].device
        if not isinstance(self._rows, StreamedRows):
            indices = hardware.upload(self._get_host_indices(step_index), device)
            return indices, self._rows[indices]
        self._pending = {
            index: self._pending.get(index) or self._start_read(self._rows, index)
            for index in range(step_index, step_index + 1 + PREFETCH_BATCH_COUNT)
        }
        host_indices, read = self._pending.pop(step_index)
        return hardware.upload(host_indices, device), self._rows.upload_batch(read.result())

    def _start_read(self, rows: StreamedRows, step_index: int) -> tuple[torch.Tensor, Future[Any]]:
        host_indices = self._get_host_indices(step_index)
        return host_indices, self._executor.submit(rows.read_batch, host_indices)

    def _get_host_indices(self, step_index: int) -> torch.Tensor:
        return torch.cat([batches.get_host_indices(step_index) for batches in self._batches])
