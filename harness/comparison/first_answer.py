"""A first score from the labeled images alone, before a large pool is read."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from harness.api.dataset import Listing
from harness.comparison import input_validation
from harness.comparison.candidates import list_candidates
from harness.comparison.folds import Folds
from harness.comparison.image_sampler import ImageSampler
from harness.comparison.scheduler import Scheduler
from harness.comparison.time_budget import TimeBudget
from harness.comparison.workspace import Workspace
from harness.data.readers.user_data import Folder
from harness.runner.configured_method import ConfiguredMethod
from harness.runner.splits import LoadedBenchmark
from harness.utils.errors import InputError
from harness.utils.files import get_cache_directory
from harness.utils.logging import logger

# Reading fewer unlabeled images takes under a second.
MIN_POOL_SIZE = 100
MAX_LABEL_COUNT = 500


class _LabeledFolder(Folder):
    def __init__(self, folder: Folder, listing: Listing) -> None:
        vars(self).update(vars(folder))
        self._labeled_listing = listing

    def _read_listing(self) -> Listing:
        return self._labeled_listing


def log_first_answer(
    loaded_benchmark: LoadedBenchmark,
    methods: Sequence[ConfiguredMethod],
    shots: int | None,
    device: torch.device,
    budget: TimeBudget,
) -> bool:
    """Cross-validate the cheapest candidate, whose features the comparison reuses. Return whether it was logged."""
    candidate = list_candidates(methods, has_pool=False, has_new_classes=False)[0]
    if not (isinstance(folder := loaded_benchmark.dataset, Folder) and candidate.uses_cached_features):
        return False
    listing = folder.read()
    samples = [sample for sample in listing.samples if sample.label is not None]
    if len(list(listing.samples)) - len(samples) < MIN_POOL_SIZE:
        return False
    labeled_benchmark = replace(loaded_benchmark, dataset=_LabeledFolder(folder, replace(listing, samples=samples)))
    # Reading all images repeats each warning and error, with the complete counts.
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        input_validation.check_labels(labeled_benchmark, shots)
    except InputError:
        return False
    finally:
        logger.setLevel(level)
    with suppress(InputError, OSError):
        data, workspace = (
            labeled_benchmark.data,
            Workspace(get_cache_directory() / "comparisons", labeled_benchmark, shots),
        )
        sampler = ImageSampler(data, shots, device, budget, workspace)
        indices = sampler.label_order[: max(MAX_LABEL_COUNT, sampler.min_label_count)]
        folds = Folds(
            labeled_benchmark, sampler.all_images.intersect_indices(indices), len(data.catalog.classes), shots
        )
        scheduler = Scheduler([candidate], folds, sampler, workspace.runs_directory, may_stop=False)
        scheduler.score_candidate(candidate, folds.list_folds())
        return bool(scheduler.results.scored_names)
    return False
