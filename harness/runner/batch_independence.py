"""Checking that an image's scores do not depend on the other images in its batch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.api.images import Images
from harness.runner.fitting import seed_generators
from harness.training_loop.loop_context import get_loop_context
from harness.training_loop.run_metadata import get_run_metadata
from harness.utils.errors import HarnessError

PROBE_COUNT = 4
# A few bf16 roundings. Only a method whose tensor shapes depend on the images' content needs any tolerance.
RELATIVE_TOLERANCE = 0.02


def check_batch_independence(predict: Callable[[Images], np.ndarray], images: Images, tolerance: float) -> None:
    """Score a few probe images twice, interleaved with two different sets of other images.

    Both batches have one shape, with the probes at the same indices, so that the same kernels round them alike.
    """
    if (probe_count := min(PROBE_COUNT, len(images) // 3)) == 0:
        return
    probes, *other_indices = np.arange(3 * probe_count).reshape(3, -1)
    first_batch, second_batch = (images[np.stack([probes, indices], 1).ravel()] for indices in other_indices)

    def score_batch(batch: Images) -> np.ndarray:
        seed_generators(0)
        # What `predict` logs here stays out of the record.
        with (
            replace(get_run_metadata(), notes={}, curves={}, initial_values={}, pictures={}).activate(),
            replace(get_loop_context(), before_step=None).activate(),
        ):
            return predict(batch).copy()

    first, second = score_batch(first_batch), score_batch(second_batch)
    changed_count = int(_find_changed_rows(first[::2], second[::2], tolerance).sum())
    # Rounding can flip a discrete step, such as a nearest neighbour, for a single image.
    if 2 * changed_count < probe_count:
        return
    # A method with a private random generator gives different scores even for the same batch.
    if not _find_changed_rows(first, score_batch(first_batch), tolerance).any():
        raise HarnessError(
            f"the scores of {changed_count} of {probe_count} images changed with the other images in their batch. "
            "Is a BatchNorm layer in train mode? Call .eval() on the network, and use no batch statistics in predict"
        )


def _find_changed_rows(first: np.ndarray, second: np.ndarray, tolerance: float) -> np.ndarray:
    # A method without the class count may return another number of outputs for each batch.
    output_count = min(first.shape[1], second.shape[1])
    first, second = first[:, :output_count], second[:, :output_count]
    # Scaled by each row's top score, since masked outputs may hold huge negative values.
    scale = np.abs(first.max(1)).mean()
    return ~np.isclose(first, second, rtol=tolerance, atol=tolerance * scale).all(1)
