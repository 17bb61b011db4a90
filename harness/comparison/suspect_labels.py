"""The labeled images that are probably wrong, according to held-out predictions."""

import io
from collections.abc import Iterable

import numpy as np

from harness.comparison.folds import Folds
from harness.comparison.image_selection import ImageSelection
from harness.comparison.label_noise import estimate_label_errors
from harness.comparison.result import SuspectLabel
from harness.comparison.scheduler import Scheduler
from harness.comparison.trials import Trial
from harness.data.readers.spreadsheet import write_csv
from harness.runner.probabilities import TopProbabilities
from harness.utils.errors import InputError

MIN_ERROR_PROBABILITY = 0.5


def find_suspect_labels(scheduler: Scheduler, winner: str) -> tuple[dict[int, SuspectLabel], int]:
    """The suspects by image index, most probably wrong first, and the number of labels that were checked."""
    folds = scheduler.folds
    trials = _cross_validate_all_labels(scheduler, winner) or scheduler.results.list_ranking_trials(winner)
    indices = np.concatenate([trial.test.indices for trial in trials])
    held_out = TopProbabilities.concatenate([trial.test_probabilities for trial in trials])
    errors = estimate_label_errors(indices, folds.labels[indices], held_out, folds.num_known)
    labels, classes, suspects = folds.labels[errors.indices], folds.catalog.classes, {}
    has_suggestion = (errors.predicted_labels != labels) & (errors.predicted_labels < folds.num_known)
    rows = np.flatnonzero(has_suggestion & (errors.probabilities > MIN_ERROR_PROBABILITY))
    for row in rows[np.argsort(-errors.probabilities[rows], kind="stable")]:
        index = int(errors.indices[row])
        suspects[index] = SuspectLabel(
            file=folds.loaded_benchmark.data.get_image_name(index),
            given_label=classes[labels[row]],
            suggested_label=classes[errors.predicted_labels[row]],
            error_probability=round(float(errors.probabilities[row]), 4),
        )
    return suspects, len(errors.indices)


def render_suspects_csv(suspects: Iterable[SuspectLabel]) -> bytes:
    buffer = io.BytesIO()
    write_csv(buffer, list(SuspectLabel.model_fields), (list(dict(suspect).values()) for suspect in suspects))
    return buffer.getvalue()


def _cross_validate_all_labels(scheduler: Scheduler, winner: str) -> list[Trial]:
    """With a test set, no run has held out a training label, so the best candidate on cached features runs again.

    Returns no trials without a test set, such a candidate, or the time for every fold.
    """
    results, selection = scheduler.results, scheduler.folds.selection
    names = [name for name in (winner, *results.ranking) if results.candidates[name].uses_cached_features]
    if not (len(selection.test) and names):
        return []
    merged_selection = ImageSelection(np.sort(selection.labeled), selection.test[:0], selection.pool)
    try:
        folds = Folds(scheduler.folds.loaded_benchmark, merged_selection, scheduler.folds.num_known, None)
    except InputError:  # Too few groups.
        return []
    candidate = results.candidates[names[0]]
    return Scheduler([candidate], folds, scheduler.sampler, scheduler.runs_directory, may_stop=False).cross_validate(
        candidate.name
    )
