"""Small arrays that are derived from a store, cached in its directory."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from harness.utils.errors import WriteError
from harness.utils.files import write_atomically


def load_arrays(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    """The arrays in `path`, written from `compute()` if the file is missing or damaged."""
    with suppress(Exception), path.open("rb") as file:  # A damaged archive fails in many ways.
        return dict(np.load(file))
    arrays = compute()
    # With a read-only cache, the arrays are recomputed on each call.
    with suppress(WriteError), write_atomically(path) as temporary_path, temporary_path.open("wb") as output:
        np.savez(output, **arrays)
    return arrays
