"""The disk cache of encoded views, which all methods, seeds and processes share.

Each key has a directory of immutable, memory-mapped shards, so no lock is needed. At worst, two processes compute the
same rows. A shard's file name starts with its CRC-32.
"""

import math
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from harness.utils import files
from harness.utils.errors import InputError
from harness.utils.logging import logger, show_progress

# Half precision with float32's range: some transformers' tokens have very large outliers.
DTYPE = torch.bfloat16
DEFAULT_BUDGET_GB = 20
SHARD_BYTES = 64 << 20
FLUSH_SECONDS = 30


class MappedRows:
    """A table of `row_count` rows that lie in memory-mapped shards."""

    def __init__(self, row_count: int) -> None:
        self._shards: list[Tensor] = []
        self._shard_indices = torch.full([row_count], -1)
        self._offsets = torch.zeros(row_count, dtype=torch.int64)

    @property
    def row_bytes(self) -> int:
        return self._shards[0][0].nbytes

    def add_shard(self, values: Tensor, rows: Tensor, offsets: Tensor) -> None:
        """Record that `values[offsets]` are the table's `rows`."""
        self._shard_indices[rows], self._offsets[rows] = len(self._shards), offsets
        self._shards.append(values)

    def find_missing(self, rows: Tensor) -> Tensor:
        return self._shard_indices[rows] < 0

    def read_rows(self, rows: Tensor) -> Tensor:
        """A copy on the CPU. Any thread may call this."""
        values = self._shards[0].new_empty(len(rows), *self._shards[0].shape[1:])
        shard_indices, offsets = self._shard_indices[rows], self._offsets[rows]
        for shard_index in shard_indices.unique().tolist():
            mask = shard_indices == shard_index
            values[mask] = self._shards[shard_index][offsets[mask]]
        return values


def get_budget_bytes() -> int:
    text = os.environ.get("HARNESS_VIEW_CACHE_GB") or DEFAULT_BUDGET_GB
    with suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < math.inf:
            return int(gigabytes * 1e9)
    raise InputError(f"HARNESS_VIEW_CACHE_GB is {text!r}; expected a number of gigabytes, 0 or more.")


def load_rows(
    keys: Sequence[object], ids: np.ndarray, encode: Callable[[Tensor], Tensor], *, batch_size: int
) -> MappedRows | None:
    """The table whose row `k * len(ids) + i` is the view `keys[k]` of image `ids[i]`, or `None` if over the budget.

    A key is a JSON value with everything but the image that a view depends on. `encode(rows)` computes up to
    `batch_size` rows that are not on disk, in `DTYPE`.
    """
    budget_bytes, image_count = get_budget_bytes(), len(ids)
    root = files.get_cache_directory() / "views"
    directories = [root / files.hash_json(key) for key in keys]
    table = MappedRows(len(keys) * image_count)
    key_rows = torch.arange(len(keys) * image_count).view(len(keys), image_count)
    indices_by_id: dict[bytes, list[int]] = {}
    for index, image_id in enumerate(ids):
        indices_by_id.setdefault(image_id.tobytes(), []).append(index)
    distinct_indices = torch.tensor([indices[0] for indices in indices_by_id.values()])

    def locate_rows(shard_ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The missing `rows` that a shard holds, and their offsets in it."""
        matches = [
            (index, offset)
            for offset, image_id in enumerate(shard_ids.numpy())
            for index in indices_by_id.get(image_id.tobytes(), ())
        ]
        indices, offsets = torch.tensor(matches, dtype=torch.int64).view(-1, 2).T
        is_missing = table.find_missing(rows[indices])
        return rows[indices][is_missing], offsets[is_missing]

    for directory, rows in zip(directories, key_rows, strict=True):
        for path in sorted(directory.glob("*.safetensors")):
            if (shard := _map_shard(path)) is None:
                continue
            found_rows, offsets = locate_rows(shard["ids"], rows)
            if len(found_rows) and _verify_shard(path):
                table.add_shard(shard["values"], found_rows, offsets)
                with suppress(OSError):
                    os.utime(path)  # Eviction starts with the least recently used shard.

    missing_rows = [rows[table.find_missing(rows)] for rows in key_rows[:, distinct_indices]]
    if not (missing_count := sum(map(len, missing_rows))):
        return table
    if key_rows.numel() * encode(torch.cat(missing_rows)[:1]).nbytes > budget_bytes:
        return None
    with show_progress("encoding views", missing_count) as advance:
        for directory, rows, missing in zip(directories, key_rows, missing_rows, strict=True):
            for shard_rows, values in _encode_shards(missing, encode, batch_size, advance):
                shard = {"ids": torch.from_numpy(ids[shard_rows.numpy() % image_count]), "values": values}
                # Another process may evict the new file before it is mapped.
                shard = _map_shard(_write_shard(directory, shard)) or shard
                table.add_shard(shard["values"], *locate_rows(shard["ids"], rows))
                _evict_shards(root, budget_bytes)
    return table


def _encode_shards(
    rows: Tensor, encode: Callable[[Tensor], Tensor], batch_size: int, advance: Callable[[int], object]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows and their values, in parts so small that an interruption loses little."""
    chunks: list[Tensor] = []
    shard_start, flush_time = 0, time.monotonic() + FLUSH_SECONDS
    for start in range(0, len(rows), batch_size):
        stop = min(start + batch_size, len(rows))
        chunks.append(encode(rows[start:stop]).cpu())
        advance(stop - start)
        if stop == len(rows) or len(chunks) * chunks[0].nbytes >= SHARD_BYTES or time.monotonic() >= flush_time:
            yield rows[shard_start:stop], torch.cat(chunks)
            chunks, shard_start, flush_time = [], stop, time.monotonic() + FLUSH_SECONDS


def _write_shard(directory: Path, shard: dict[str, Tensor]) -> Path:
    content = safetensors.torch.save(shard)
    path = directory / f"{zlib.crc32(content):08x}-{uuid.uuid4().hex}.safetensors"
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path


def _map_shard(path: Path) -> dict[str, Tensor] | None:
    """`None` if the file is damaged, or another process has evicted it. Its checksum is not verified."""
    try:
        shard = safetensors.torch.load_file(path)
    except safetensors.SafetensorError, OSError, RuntimeError:
        shard = {}
    if shard.keys() == {"ids", "values"}:
        return shard
    _verify_shard(path)
    return None


def _verify_shard(path: Path) -> bool:
    """Whether the file exists and matches its checksum. A damaged file is deleted."""
    with suppress(OSError):
        if path.name.startswith(f"{zlib.crc32(path.read_bytes()):08x}"):
            return True
        logger.info(f"The cache file {path.name} is damaged; its views will be computed again.")
        path.unlink()
    return False


def _evict_shards(root: Path, budget_bytes: int) -> None:
    """Delete the least recently used shards. A process that has mapped one can still read it."""
    stats = {}
    for path in root.glob("*/*.safetensors"):
        with suppress(OSError):
            stats[path] = path.stat()
    total_bytes = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > budget_bytes:
            with suppress(OSError):
                path.unlink()
