"""Encodes images in advance, and samples them if the time budget does not cover all."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from harness.comparison.candidates import estimate_backbone_cost, list_backbones
from harness.comparison.image_selection import ImageSelection
from harness.comparison.time_budget import TimeBudget, TimeLimitExceeded
from harness.comparison.workspace import Workspace
from harness.data.loaded_dataset import LoadedDataset
from harness.kit.backbones import Backbone, Quantization, get_quantization, load_backbone
from harness.runner.configured_method import ConfiguredMethod
from harness.training_loop.run_metadata import RunMetadata
from harness.utils import hardware
from harness.utils.errors import InputError
from harness.utils.logging import logger, show_progress

# Of the time that is left: for encoding the labels, and again for the pool.
ENCODING_TIME_FRACTION = 0.6
# Below this count, large backbones are dropped rather than labels.
MIN_SAMPLED_LABEL_COUNT = 500
INITIAL_CHUNK_SIZE = 16
MAX_CHUNK_SIZES = {"cpu": 512, "cuda": 16384}


def list_encoders(methods: Sequence[ConfiguredMethod]) -> list[tuple[str, Quantization]]:
    """Each backbone with each quantization in which to encode every image in advance.

    A method that trains encodes the images that it needs itself, if that would take a second pass over all of them.
    """
    encoders: list[tuple[str, Quantization]] = []
    for method in sorted(methods, key=lambda method: not method.source.cls.uses_cached_features):
        for backbone in list_backbones(method):
            if method.source.cls.uses_cached_features or backbone not in dict(encoders):
                encoders.append((backbone, get_quantization(method.config)))
    return list(dict.fromkeys(encoders))


class ImageSampler:
    """Sample sizes are stored in the workspace, because an interrupted run resumes only on an equal split."""

    def __init__(
        self, data: LoadedDataset, shots: int | None, device: torch.device, budget: TimeBudget, workspace: Workspace
    ) -> None:
        self.data, self.device, self.budget, self.workspace = data, device, budget, workspace
        self.all_images = ImageSelection.from_dataset(data)
        self.label_order, self.min_label_count = self.all_images.sort_labeled(data.catalog, max(2, shots or 0))
        self.pool_order = data.catalog.shuffle_indices(self.all_images.pool, "sample")

    def sample_labels(self, methods: Sequence[ConfiguredMethod]) -> ImageSelection:
        """As many labeled images as all of `methods` can encode in time. Only the first method encodes them now."""

        def count_labels() -> int:
            order = self.label_order
            count = self._preprocess(methods[:1], order[: self.min_label_count], self.budget.remaining_seconds)
            if count < self.min_label_count:
                raise InputError(
                    f"--time ran out after {count:,} images were prepared, but covering every class takes "
                    f"{self.min_label_count:,}. The prepared images are cached: increase --time."
                )
            image_seconds = self._estimate_image_seconds(methods) if len(order) > MIN_SAMPLED_LABEL_COUNT else None
            timeout_seconds = ENCODING_TIME_FRACTION * self.budget.remaining_seconds
            if image_seconds:
                order = order[: max(MIN_SAMPLED_LABEL_COUNT, int(timeout_seconds / image_seconds))]
            return count + self._preprocess(methods[:1], order[count:], timeout_seconds)

        try:
            count = self.workspace.get_or_compute_count(self._build_key("labels", methods), count_labels)
        except InputError:
            raise
        except Exception:  # The error recurs in the first method's run, which must not stop the others.
            count = max(self.min_label_count, MIN_SAMPLED_LABEL_COUNT)
        if count < len(self.label_order):
            logger.info(f"To fit --time, a random {count:,} of the {len(self.label_order):,} labels are used.")
        return self.all_images.intersect_indices(self.label_order[:count])

    def encode_labels(self, method: ConfiguredMethod, indices: np.ndarray, timeout_seconds: float) -> None:
        """Raise `TimeLimitExceeded` as soon as it is clear that they do not all fit."""
        if self._preprocess([method], indices, timeout_seconds, require_all=True) < len(indices):
            raise TimeLimitExceeded

    def sample_pool(self, methods: Sequence[ConfiguredMethod], available_seconds: float) -> np.ndarray:
        count = self.workspace.get_or_compute_count(
            self._build_key("pool", methods),
            lambda: self._preprocess(methods, self.pool_order, ENCODING_TIME_FRACTION * available_seconds),
        )
        return self.pool_order[:count]

    def extend_labels(self, method: ConfiguredMethod, labeled: np.ndarray, available_seconds: float) -> np.ndarray:
        """`labeled`, and as many of the other labeled images as `method` can encode in time."""
        unused = self.label_order[len(labeled) :]
        count = self.workspace.get_or_compute_count(
            self._build_key(f"labels after {len(labeled)}", [method]),
            lambda: self._preprocess([method], unused, ENCODING_TIME_FRACTION * available_seconds),
        )
        return np.r_[labeled, unused[:count]]

    def _build_key(self, role: str, methods: Sequence[ConfiguredMethod]) -> list[object]:
        return [role, self.budget.total_seconds, self.device.type, list_encoders(methods)]

    def _estimate_image_seconds(self, methods: Sequence[ConfiguredMethod]) -> float | None:
        """For all backbones on cached features, from the first one's uncached speed and the others' declared costs."""
        cached_methods = [method for method in methods if method.source.cls.uses_cached_features]
        costs = [estimate_backbone_cost(name) for name, _ in list_encoders(cached_methods)]
        if len(costs) < 2 or math.inf in costs:
            return None
        backbone, clock = self._load_backbones(cached_methods[:1])[0], self.budget.clock
        images = self.data.select_images(self.label_order[-max(INITIAL_CHUNK_SIZE, backbone.batch_size) :], self.device)
        with hardware.configure_device(self.device):
            start_time = clock()
            pixels = backbone.read_pixels(images)
            decoding_seconds = clock() - start_time
            backbone.encode_images(pixels[:1]).cpu()  # Builds the network.
            start_time = clock()
            backbone.encode_images(pixels).cpu()
            network_seconds = clock() - start_time
        return (len(costs) * decoding_seconds + sum(costs) / costs[0] * network_seconds) / len(images)

    def _load_backbones(self, methods: Sequence[ConfiguredMethod]) -> list[Backbone]:
        """Downloading weights does not count against the time budget."""
        with self.budget.pause_clock(), RunMetadata().activate():
            return [
                load_backbone(name, self.device, quantization=quantization)
                for name, quantization in list_encoders(methods)
            ]

    def _preprocess(
        self,
        methods: Sequence[ConfiguredMethod],
        indices: np.ndarray,
        timeout_seconds: float,
        *,
        require_all: bool = False,
    ) -> int:
        """Cache the features or the resized pixels of a prefix of `indices`, and return its length."""
        if len(indices) == 0 or timeout_seconds <= 0:
            return 0
        backbones = self._load_backbones(methods)
        image_sizes = {method.settings.get("image_size") for method in methods if not list_backbones(method)}
        clock, count, chunk_size = self.budget.clock, 0, INITIAL_CHUNK_SIZE
        deadline = clock() + timeout_seconds
        with (
            suppress(TimeLimitExceeded),
            self.budget.enforce_timeout(timeout_seconds),
            hardware.configure_device(self.device),
            RunMetadata().activate(),
            show_progress("preparing images", len(indices)) as advance_progress,
        ):
            while count < len(indices) and chunk_size > 0:
                start_time, images = clock(), self.data.select_images(indices[count : count + chunk_size], self.device)
                for backbone in backbones:
                    backbone.image_features(images)
                for image_size in image_sizes:
                    for _ in images.batches(256, image_size if isinstance(image_size, int) else None):
                        pass
                count += len(images)
                advance_progress(len(images))
                projected_count = (deadline - clock()) * len(images) / max(clock() - start_time, 1e-6)
                # The first chunk's time includes building the networks.
                if require_all and count > INITIAL_CHUNK_SIZE and count + projected_count < len(indices):
                    break
                chunk_size = int(min(2 * chunk_size, MAX_CHUNK_SIZES[self.device.type], 0.8 * projected_count))
        return count
