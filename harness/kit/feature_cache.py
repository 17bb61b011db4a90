"""A disk cache of a frozen encoder's outputs, shared by every method, seed and benchmark.

An encoder's directory holds immutable shards, so processes can share it without a lock. At worst, a process that
reads while another merges shards recomputes a few features.
"""

import io
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from harness.utils import files
from harness.utils.logging import logger, show_progress

FLUSH_SECONDS = 30
# Each call that encodes anything adds a shard, and each call opens them all. So small ones are merged.
SMALL_SHARD_BYTES = 1 << 18
MAX_SMALL_SHARD_COUNT = 32

# Indices of inputs, and their features.
_Part = tuple[np.ndarray, np.ndarray]


def cached_features(
    key: object,
    ids: np.ndarray,
    encode: Callable[[np.ndarray], torch.Tensor],
    *,
    batch_size: int,
    title: str = "encoding",
) -> torch.Tensor:
    """The float32 features of each row of `ids` (uint8 `[N, B]`, such as `Images.ids`; N > 0), on the CPU.

    `key` is a JSON value holding everything but the input that the features depend on. `encode(indices)` is called,
    without gradients, for up to `batch_size` indices into `ids` at a time, and only for those not yet on disk.
    """
    if len(ids) == 0:
        raise ValueError("There are no inputs to encode")
    directory = files.get_cache_directory() / "features" / files.hash_json(key)
    unique_ids, first_indices, inverse = np.unique(_view_rows_as_items(ids), return_index=True, return_inverse=True)
    missing = np.ones(len(unique_ids), bool)

    def generate_parts() -> Iterator[_Part]:
        for path in sorted(directory.glob("*.npz")):
            if missing.any():
                yield from _read_shard(path, unique_ids, missing)
        if missing.any():
            # Keep the caller's order, so that images are read from disk sequentially.
            indices = np.sort(first_indices[missing])
            for encoded_indices, values in _compute_missing(directory, ids, indices, encode, batch_size, title):
                yield inverse[encoded_indices], values
            _merge_small_shards(directory)

    features = None
    for unique_indices, values in generate_parts():
        if features is None:
            features = np.empty((len(ids), *values.shape[1:]), np.float32)
        features[first_indices[unique_indices]] = values
        missing[unique_indices] = False
    assert features is not None
    duplicate_indices = np.flatnonzero(first_indices[inverse] != np.arange(len(ids)))
    features[duplicate_indices] = features[first_indices[inverse[duplicate_indices]]]
    return torch.from_numpy(features)


def _view_rows_as_items(ids: np.ndarray) -> np.ndarray:
    """View each row as one sortable value."""
    return np.ascontiguousarray(ids).view(f"V{ids.shape[1]}")[:, 0]


def _read_shard(path: Path, unique_ids: np.ndarray, missing: np.ndarray) -> list[_Part]:
    """The shard's features for the ids that are still missing."""
    with _discard_if_damaged(path):
        stored_ids = _view_rows_as_items(_read_member(path, "ids"))
        unique_indices = np.searchsorted(unique_ids, stored_ids).clip(max=len(unique_ids) - 1)
        is_requested = (unique_ids[unique_indices] == stored_ids) & missing[unique_indices]
        if is_requested.any():
            return [(unique_indices[is_requested], _read_member(path, "values")[is_requested])]
    return []


def _read_member(path: Path, name: str) -> np.ndarray:
    # Reading a member whole, unlike `np.load(path)`, always checks its CRC.
    with zipfile.ZipFile(path) as shard:
        return np.load(io.BytesIO(shard.read(f"{name}.npy")))


@contextmanager
def _discard_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # Merged by another process.
    except zipfile.BadZipFile, OSError, EOFError, LookupError, ValueError, RuntimeError:
        logger.info(f"Dropping the damaged cache file {path.name}; what it held will be computed again.")
        with suppress(OSError):
            path.unlink()


def _write_shard(directory: Path, shards: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """Write ids and their features as one new shard."""
    ids, values = (np.concatenate(column) for column in zip(*shards, strict=True))
    with files.write_atomically(directory / f"{uuid.uuid4().hex}.npz") as temporary, temporary.open("wb") as file:
        np.savez(file, ids=ids, values=values)


def _merge_small_shards(directory: Path) -> None:
    small_paths, contents = [], {}
    for path in directory.glob("*.npz"):
        with _discard_if_damaged(path):
            small_paths += [path] if path.stat().st_size < SMALL_SHARD_BYTES else []
    for path in small_paths if len(small_paths) > MAX_SMALL_SHARD_COUNT else []:
        with _discard_if_damaged(path):
            contents[path] = _read_member(path, "ids"), _read_member(path, "values")
    if contents:
        _write_shard(directory, [*contents.values()])
    for path in contents:
        # In a shared cache, another user's shard may be read-only.
        with suppress(OSError):
            path.unlink()


def _compute_missing(
    directory: Path,
    ids: np.ndarray,
    indices: np.ndarray,
    encode: Callable[[np.ndarray], torch.Tensor],
    batch_size: int,
    title: str,
) -> Iterator[_Part]:
    unsaved: list[_Part] = []
    saved_at = time.monotonic()

    def flush() -> None:
        if unsaved:
            shards = [(ids[encoded_indices], values) for encoded_indices, values in unsaved]
            unsaved.clear()
            _write_shard(directory, shards)

    try:
        with show_progress(title, len(indices)) as advance:
            for start in range(0, len(indices), batch_size):
                batch = indices[start : start + batch_size]
                with torch.no_grad():
                    values = encode(batch).float().cpu().numpy()
                if len(values) != len(batch):
                    raise ValueError(f"The encoder gave {len(values)} features for {len(batch)} inputs")
                unsaved.append((batch, values))
                yield batch, values
                advance(len(batch))
                if time.monotonic() - saved_at >= FLUSH_SECONDS:
                    flush()
                    saved_at = time.monotonic()
    finally:
        flush()
