"""Resized photos, cached one at a time. Processes can share the file, since they write the same bytes."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from harness.data import decode
from harness.utils.files import report_write_errors, share_with_group


def load_cached_rows(
    path: Path, rows: np.ndarray, shape: tuple[int, ...], compute: Callable[[int], np.ndarray]
) -> np.ndarray:
    """Rows of a sparse file, each followed by its checksum. One that is missing or damaged is computed and written."""
    result = np.empty((len(rows), *shape), np.uint8)
    stride = int(np.prod(shape)) + 4

    def compute_checksum(index: int) -> bytes:
        return (zlib.crc32(result[index].data) | 1).to_bytes(4, "little")

    is_missing = np.ones(len(rows), bool)
    # Opened for reading only, so that a complete cache may be read-only.
    with suppress(FileNotFoundError), path.open("rb") as reader:
        for index, row in enumerate(rows.tolist()):
            reader.seek((row + 1) * stride - 4)
            if any(checksum := reader.read(4)):  # A zero checksum marks a row that was never written.
                reader.seek(row * stride)
                reader.readinto(result[index].data)
                is_missing[index] = checksum != compute_checksum(index)
    if missing_indices := np.flatnonzero(is_missing).tolist():
        with report_write_errors(path):
            path.touch()
            share_with_group(path)
            with path.open("rb+") as writer:
                for index, pixels in zip(
                    missing_indices, decode.map_in_threads(compute, rows[missing_indices].tolist(), 2), strict=True
                ):
                    result[index] = pixels
                    writer.seek(int(rows[index]) * stride)
                    writer.write(result[index].data)
                    writer.write(compute_checksum(index))
    return result
