"""Runs the candidates in order.

A candidate is skipped if it does not fit in the remaining time (`_run_folds`), and stopped if it cannot plausibly
change the answer (`_find_stop_reason`).
"""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.comparison.candidates import Candidate
from harness.comparison.folds import Fold, Folds
from harness.comparison.image_sampler import ImageSampler
from harness.comparison.time_budget import TimeLimitExceeded
from harness.comparison.trial_results import TrialResults
from harness.comparison.trials import Trial, read_trial, run_trial
from harness.runner.evaluate import CHECKPOINT_SECONDS, report_failure
from harness.runner.run import Run
from harness.utils.errors import InputError
from harness.utils.logging import format_duration, logger

# Multiplies every estimated duration.
SAFETY_FACTOR = 1.2
# A candidate that trains is repeated only if a round takes at most this fraction of the budget.
FAST_ROUND_FRACTION = 0.05
# No further default candidate runs once the winner's interval lies above this score.
CEILING_SCORE = 98
# The pool takes far longer to encode than the labels, so for skipping it a lower bound of this score suffices.
POOL_CEILING_BOUND = 90


class Scheduler:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        folds: Folds,
        sampler: ImageSampler,
        runs_directory: Path,
        *,
        may_stop: bool,
    ) -> None:
        """`may_stop` is false for methods that the user named."""
        self.folds, self.sampler, self.runs_directory, self.may_stop = folds, sampler, runs_directory, may_stop
        self.budget, self.results = sampler.budget, TrialResults(folds, candidates)
        self.left_out: dict[str, str] = {}
        self.failed: dict[str, str] = {}
        self.has_answered = False
        self._aborted_runs: set[tuple[str, Fold]] = set()

    def run_candidates(self) -> None:
        results, first_round = self.results, self.folds.list_folds()
        cached = [candidate for candidate in results.candidates.values() if candidate.uses_cached_features]
        trained = [candidate for candidate in results.candidates.values() if not candidate.uses_cached_features]
        for candidate in cached:
            if not candidate.with_pool:
                self.score_candidate(candidate, first_round)
        pooled = self._select_pool_candidates([candidate for candidate in cached if candidate.with_pool])
        self._add_pool(pooled or [candidate for candidate in trained if candidate.with_pool])
        for candidate in pooled:
            self.score_candidate(candidate, first_round)
        self._refine_scores()
        for candidate in trained:
            self.score_candidate(candidate, first_round[:1])
        scored = [candidate for candidate in trained if candidate.name in results.scored_names]
        for candidate in sorted(scored, key=lambda candidate: -results.estimate_score(candidate.name).value):
            self.score_candidate(candidate, first_round)
        self._refine_scores()

    def load_trials(self, folds_by_name: Mapping[str, Sequence[Fold]]) -> bool:
        """Read these trials from disk. If one is missing or damaged, keep none and return false."""
        trials = {
            name: {fold: trial for fold in folds if (trial := read_trial(self._build_run(name, fold)))}
            for name, folds in folds_by_name.items()
        }
        if is_complete := all(len(trials[name]) == len(folds) for name, folds in folds_by_name.items()):
            self.results.trials |= trials
        return is_complete

    def score_candidate(self, candidate: Candidate, folds: Sequence[Fold]) -> None:
        name, results = candidate.name, self.results
        if name in self.left_out or name in self.failed or results.has_trials(name, folds):
            return
        is_new = name not in results.scored_names
        if reason := self._find_stop_reason(candidate):
            if is_new:
                self.left_out[name] = f"{reason}; --method {candidate.method.name} runs it"
            return
        if is_new and not self._encode_labels(candidate):
            return
        if not candidate.uses_cached_features:
            logger.info(f"{name}: running, with {format_duration(max(0, self.budget.remaining_seconds))} left.")
        self._run_folds(name, folds)
        if name in self.left_out:
            logger.info(f"{name} is left out: {self.left_out[name]}.")
        elif results.has_trials(name, folds):
            prefix, self.has_answered = "" if self.has_answered else "First answer: ", True
            score, image_count = results.estimate_score(name, folds), len(results.compute_correctness(name, folds)[0])
            logger.info(
                f"{prefix}{name} scores {score.value:.1f}% on {image_count:,} held-out images, after "
                f"{format_duration(self.budget.elapsed_seconds)}."
            )

    def cross_validate(self, name: str) -> list[Trial]:
        """Run as many repeats as fit in the remaining time, and return the trials of the complete ones."""
        for repeat in range(self.folds.repeat_count):
            self._run_folds(name, self.folds.list_folds(repeat))
            if not self.results.has_trials(name, self.folds.list_folds()):
                return []
        return self.results.list_ranking_trials(name)

    def estimate_refit_seconds(self, name: str) -> float:
        """Slow methods have a fixed step count, so only fast ones get extra time for the additional labels."""
        run_seconds = self.results.estimate_run_seconds(name)
        label_ratio = len(self.folds.selection.labeled) / self.folds.count_labels([Fold(0, 0)])
        extra_seconds = min(run_seconds * (label_ratio - 1), FAST_ROUND_FRACTION * self.budget.total_seconds)
        return SAFETY_FACTOR * run_seconds + extra_seconds

    def _find_stop_reason(self, candidate: Candidate) -> str | None:
        """Why more runs of `candidate` cannot plausibly change the winner, or `None` if they can."""
        results = self.results
        if not self.may_stop or (winner := results.winner) is None or results.compute_novel_percentage(winner) == 0:
            return None
        score, adds_pool = results.estimate_score(winner), candidate.with_pool and not self.folds.has_new_classes
        if score.value >= CEILING_SCORE and score.low >= (POOL_CEILING_BOUND if adds_pool else CEILING_SCORE):
            return "the winner makes almost no errors"
        if candidate.uses_cached_features or candidate.name == winner:
            return None
        # A candidate that trains is slow, so it wins only if it is clearly ahead.
        if results.estimate_headroom(winner).low <= 0:
            return "the winner makes so few errors that no method could be shown to be better"
        if candidate.name in results.scored_names:
            proxies = [candidate.name]
        else:
            proxies = [name for name in results.scored_names if results.candidates[name].cost <= candidate.cost]
        if proxies and all(results.estimate_gap(name, winner).value < 0 for name in proxies):
            return (
                f"every method {'with no larger backbone' if candidate.cost else 'from scratch'} is behind the winner"
            )
        return None

    def _select_pool_candidates(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """For each method, the settings that were best without the pool, or else the largest whose backbones fit."""
        results, selected = self.results, []
        for method_name in dict.fromkeys(candidate.method.name for candidate in candidates):
            variants = [candidate for candidate in reversed(candidates) if candidate.method.name == method_name]
            if names := [name for name in results.ranking if results.candidates[name].method.name == method_name]:
                best_method = results.candidates[results.select_best(names)].method
                variants = [candidate for candidate in variants if candidate.method is best_method]
            for candidate in variants:
                if self._find_stop_reason(candidate) or self._encode_labels(candidate):
                    selected.append(candidate)
                    break
        return selected

    def _add_pool(self, candidates: Sequence[Candidate]) -> None:
        """Give the folds as many unlabeled images as the backbones of `candidates` can encode in time."""
        if methods := [candidate.method for candidate in candidates if not self._find_stop_reason(candidate)]:
            try:
                self.folds.set_pool(self.sampler.sample_pool(methods, self._compute_timeout()))
            except Exception as error:
                self.failed["encoding the pool"] = report_failure("encoding the pool", error)
            for candidate in candidates:
                if candidate.uses_cached_features and not self.folds.has_pool and not self.folds.has_new_classes:
                    self.left_out[candidate.name] = "no unlabeled image was encoded in time; increase --time"

    def _encode_labels(self, candidate: Candidate) -> bool:
        """Whether the candidate's backbones encoded the labeled images in time."""
        name = candidate.name
        try:
            self.sampler.encode_labels(candidate.method, self.folds.selection.labeled, self._compute_timeout())
        except TimeLimitExceeded:
            self.left_out[name] = "no time was left to encode the labeled images; increase --time"
        except Exception as error:
            self.failed[name] = report_failure(name, error)
        return name not in self.left_out | self.failed

    def _refine_scores(self) -> None:
        """Rerun the winner with other labels and without the pool, and repeat the cross-validation of fast leaders."""
        results, folds = self.results, self.folds
        for repeat in range(1, folds.repeat_count):
            for name in filter(self._is_fast, results.leaders):
                self._run_folds(name, folds.list_folds(repeat))
        if (winner := results.winner) is None:
            return
        names = [name for name in (winner, *results.ranking) if results.has_trials(name, folds.list_folds())]
        if folds.shots and winner in names:
            self._run_folds(winner, folds.list_folds(with_shots=False))
        for name in self._select_ablation_names([name for name in names if results.uses_labels(name)]):
            for count in folds.halving_counts:
                self._run_folds(name, folds.list_folds(halving_count=count))
        for name in self._select_ablation_names([name for name in names if results.candidates[name].with_pool]):
            if folds.has_pool:
                self._run_folds(name, folds.list_folds(with_pool=False))

    def _select_ablation_names(self, names: list[str]) -> list[str]:
        """The first of `names` and, because that may be too slow, the first fast one."""
        return [*list(filter(self._is_fast, names))[:1], *names[:1]]

    def _is_fast(self, name: str) -> bool:
        round_seconds = self.results.estimate_run_seconds(name) * self.folds.fold_count
        is_short = round_seconds <= FAST_ROUND_FRACTION * self.budget.total_seconds
        return is_short or self.results.candidates[name].uses_cached_features

    def _compute_timeout(self, *names: str) -> float:
        """The remaining time, without that for refitting the winner, or one of `names` if it becomes the winner."""
        winner = self.results.winner
        refit_seconds = map(self.estimate_refit_seconds, [winner, *names] if winner else names)
        return self.budget.remaining_seconds - max(refit_seconds, default=0)

    def _run_folds(self, name: str, folds: Sequence[Fold]) -> None:
        """Run those of `folds` that are not on disk, if all of them fit in the remaining time."""
        trials = self.results.trials[name]
        for fold in folds:
            if fold not in trials and (trial := read_trial(self._build_run(name, fold))):
                trials[fold] = trial
        missing_folds = [fold for fold in folds if fold not in trials]
        for index, fold in enumerate(missing_folds):
            if name in self.results.scored_names:
                timeout_seconds = self._compute_timeout(name)
                required_seconds = self.results.estimate_run_seconds(name) * (len(missing_folds) - index)
                # A first run on cached features may have spent most of its time on loading.
                is_estimated = len(trials) > 1 or not self.results.candidates[name].uses_cached_features
                if is_estimated and required_seconds * (1 if index else SAFETY_FACTOR) > timeout_seconds:
                    return
            else:
                timeout_seconds = min(self._compute_timeout(), self.budget.remaining_seconds / (1 + SAFETY_FACTOR))
            if (name, fold) in self._aborted_runs or not self._run_fold(name, fold, timeout_seconds):
                self._aborted_runs.add((name, fold))
                return

    def _run_fold(self, name: str, fold: Fold, timeout_seconds: float) -> bool:
        """Whether the run finished."""
        try:
            with self.budget.enforce_timeout(timeout_seconds) as monitor:
                self.results.trials[name][fold] = run_trial(self._build_run(name, fold), monitor)
            return True
        except TimeLimitExceeded as timeout:
            if name not in self.results.scored_names:
                self.left_out[name] = _describe_timeout(timeout.estimated_seconds, timeout_seconds)
        except Exception as error:
            if fold not in self.folds.list_folds(fold.repeat):
                logger.warning(f"{name} cannot run with {'other labels' if fold.with_pool else 'no pool'}: {error}")
            else:
                self.results.trials[name].clear()
                if isinstance(error, InputError):
                    self.left_out[name] = str(error).rstrip(".")
                else:
                    self.failed[name] = report_failure(name, error)
            traceback.clear_frames(error.__traceback__)  # Frees the failed run's tensors before the next run.
        return False

    def _build_run(self, name: str, fold: Fold) -> Run:
        candidate = self.results.candidates[name]
        seed_split = self.folds.create_split(fold if candidate.with_pool else fold._replace(with_pool=False))
        return Run(seed_split, candidate.method, self.sampler.device, self.runs_directory, CHECKPOINT_SECONDS)


def _describe_timeout(estimated_seconds: float | None, timeout_seconds: float) -> str:
    if timeout_seconds <= 0:
        return "no time was left for it; increase --time"
    estimate = f"about {format_duration(estimated_seconds)}, " if estimated_seconds else ""
    return f"one run takes {estimate}more than the {format_duration(timeout_seconds)} available; increase --time"
