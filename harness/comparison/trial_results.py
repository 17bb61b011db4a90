"""Statistics over the finished trials: scores, paired differences, the ranking and the winner."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

import numpy as np

from harness.comparison import intervals, winner_selection
from harness.comparison.candidates import Candidate
from harness.comparison.folds import Fold, Folds
from harness.comparison.intervals import Interval
from harness.comparison.trials import Trial

# A candidate is slow if a run exceeds the fastest leader's by both this factor and this many seconds.
SLOW_FACTOR, SLOW_SECONDS = 3, 10


class TrialResults:
    """Candidates are identified by name."""

    def __init__(self, folds: Folds, candidates: Iterable[Candidate]) -> None:
        self.folds = folds
        self.candidates = {candidate.name: candidate for candidate in candidates}
        self.trials: dict[str, dict[Fold, Trial]] = {name: {} for name in self.candidates}

    def has_trials(self, name: str, folds: Iterable[Fold]) -> bool:
        return all(fold in self.trials[name] for fold in folds)

    def list_ranking_folds(self, name: str) -> list[Fold]:
        """The candidate's complete rounds, which weight all images equally, or else a prefix of its first round."""
        rounds = (self.folds.list_folds(repeat) for repeat in range(self.folds.repeat_count))
        complete_folds = list(chain.from_iterable(takewhile(lambda folds: self.has_trials(name, folds), rounds)))
        return complete_folds or list(takewhile(lambda fold: self.has_trials(name, [fold]), self.folds.list_folds()))

    def list_ranking_trials(self, name: str) -> list[Trial]:
        return [self.trials[name][fold] for fold in self.list_ranking_folds(name)]

    def uses_labels(self, name: str) -> bool:
        return self.list_ranking_trials(name)[0].record.labels_used > 0

    def compute_correctness(self, name: str, folds: Sequence[Fold] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sorted indices of the images that `folds` score, and the fraction of correct predictions per image."""
        predictions = [self.trials[name][fold].test for fold in folds or self.list_ranking_folds(name)]
        indices = np.concatenate([prediction.indices for prediction in predictions])
        is_correct = np.concatenate([prediction.outputs for prediction in predictions]) == self.folds.labels[indices]
        unique_indices, inverse, counts = np.unique(indices, return_inverse=True, return_counts=True)
        return unique_indices, np.bincount(inverse, is_correct) / counts

    def estimate_score(self, name: str, folds: Sequence[Fold] | None = None, balanced: bool | None = None) -> Interval:
        indices, correctness = self.compute_correctness(name, folds)
        return intervals.estimate_score(correctness, *self._get_classes_and_groups(indices, balanced))

    def estimate_gap(self, name: str, other_name: str) -> Interval:
        """The score of `name` minus that of `other_name`, on the folds that both have finished."""
        folds = min(self.list_ranking_folds(name), self.list_ranking_folds(other_name), key=len)
        (indices, first), (_, second) = (self.compute_correctness(key, folds) for key in (name, other_name))
        comparison_count = max(1, len(self.scored_names) - 1)
        return intervals.estimate_difference(first, second, *self._get_classes_and_groups(indices), comparison_count)

    def estimate_headroom(self, name: str) -> Interval:
        """The gap by which a classifier without errors would be ahead."""
        indices, correctness = self.compute_correctness(name)
        return intervals.estimate_difference(np.ones(len(indices)), correctness, *self._get_classes_and_groups(indices))

    def estimate_gain(self, name: str, ablation_folds: Sequence[Fold]) -> Interval | None:
        """The score of the first round minus that of `ablation_folds`, or `None` unless both are finished."""
        first_round = self.folds.list_folds()
        if not self.has_trials(name, [*ablation_folds, *first_round]):
            return None
        (indices, full), (_, ablated) = (
            self.compute_correctness(name, folds) for folds in (first_round, ablation_folds)
        )
        return intervals.estimate_difference(full, ablated, *self._get_classes_and_groups(indices))

    def estimate_run_seconds(self, name: str) -> float:
        """The low median, because the first run may include loading time."""
        return statistics.median_low(trial.seconds for trial in self.list_ranking_trials(name))

    def compute_novel_percentage(self, name: str) -> float | None:
        """The percentage of the pool sample that the candidate assigns to new classes."""
        outputs = np.concatenate([trial.pool.outputs for trial in self.list_ranking_trials(name)])
        return 100 * float(np.mean(outputs >= self.folds.num_known)) if len(outputs) else None

    @property
    def scored_names(self) -> list[str]:
        return [name for name in self.trials if Fold(0, 0) in self.trials[name]]

    @property
    def ranking(self) -> list[str]:
        """The candidates that scored the most images, best first, unless one that scored fewer is clearly ahead.

        Predicting no new class inflates a score, so it disqualifies.
        """
        names = [name for name in self.scored_names if self.compute_novel_percentage(name) != 0] or self.scored_names
        ranking = self._rank_deepest(names)
        ahead = [name for name in names if name not in ranking and self.estimate_gap(name, ranking[0]).low > 0]
        return self._rank_deepest(ahead) or ranking

    @property
    def leaders(self) -> list[str]:
        """The first of the ranking, and those that are not significantly worse."""
        ranking = self.ranking
        return [name for name in ranking if self.estimate_gap(name, ranking[0]).high >= 0]

    @property
    def winner(self) -> str | None:
        return self.select_best(self._list_eligible_names()) if self.scored_names else None

    def select_best(self, names: Sequence[str]) -> str:
        """Of candidates that scored the same images."""
        return names[winner_selection.select_winner(*self._build_selection_inputs(names))]

    def estimate_expected_score(self, name: str, label_count: float) -> Interval:
        """The score on new images of the winner `name`, once it is fitted on `label_count` labels."""
        folds = self.folds.list_folds(with_shots=False)
        if self.has_trials(name, folds):
            selection_bias = 0.0
        else:
            folds = self.list_ranking_folds(name)
            inputs = self._build_selection_inputs(self._list_eligible_names())
            selection_bias = winner_selection.estimate_selection_bias(*inputs)
        indices, correctness = self.compute_correctness(name, folds)
        return winner_selection.estimate_expected_score(
            correctness,
            *self._get_classes_and_groups(indices),
            selection_bias,
            label_count / self.folds.count_labels(folds),
            self.estimate_error_exponent(name),
        )

    def estimate_error_exponent(self, name: str) -> float:
        """How fast the error rate falls with more labels. See `winner_selection.PRIOR_EXPONENT`."""
        rounds = [self.folds.list_folds(halving_count=1), self.folds.list_folds()]
        if not self.uses_labels(name):
            return 0
        if not self.has_trials(name, chain(*rounds)):
            return winner_selection.PRIOR_EXPONENT
        half_error, full_error = (1 - self.estimate_score(name, folds).value / 100 for folds in rounds)
        half_count, full_count = map(self.folds.count_labels, rounds)
        group_count = len(np.unique(self.folds.catalog.get_groups(self.folds.scored_indices)))
        return winner_selection.estimate_error_exponent(half_error, full_error, full_count / half_count, group_count)

    def _rank_deepest(self, names: Sequence[str]) -> list[str]:
        depths = {name: min(len(self.list_ranking_folds(name)), self.folds.fold_count) for name in names}
        names = [name for name in names if depths[name] == max(depths.values())]
        return sorted(names, key=lambda name: -self.estimate_score(name).value)

    def _list_eligible_names(self) -> list[str]:
        """The ranking without the slow candidates, which therefore win only if they are clearly ahead."""
        min_seconds = min(map(self.estimate_run_seconds, self.leaders))
        max_seconds = max(SLOW_FACTOR * min_seconds, min_seconds + SLOW_SECONDS)
        return [
            name
            for name in self.ranking
            if self.candidates[name].uses_cached_features or self.estimate_run_seconds(name) <= max_seconds
        ]

    def _build_selection_inputs(
        self, names: Sequence[str]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray]:
        """The preferred candidates are those on cached features with the largest backbones, and then with the pool."""
        preferences = [
            (candidate.cost if candidate.cost < math.inf else 0, candidate.with_pool)
            if candidate.uses_cached_features
            else (0, False)
            for candidate in map(self.candidates.__getitem__, names)
        ]
        indices, rows = zip(*map(self.compute_correctness, names), strict=True)
        is_preferred = np.array([preference == max(preferences) for preference in preferences])
        return np.stack(rows), is_preferred, *self._get_classes_and_groups(indices[0])

    def _get_classes_and_groups(
        self, indices: np.ndarray, balanced: bool | None = None
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """The classes are `None` for accuracy, and the labels for balanced accuracy."""
        is_balanced = self.folds.uses_balanced_accuracy if balanced is None else balanced
        return self.folds.labels[indices] if is_balanced else None, self.folds.catalog.get_groups(indices)
