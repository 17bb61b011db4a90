"""The result of a comparison. `--json` prints these fields."""

from collections import Counter
from pathlib import Path

import numpy as np

from harness.api.settings import Config, describe_preset
from harness.comparison.image_selection import ImageSelection
from harness.comparison.intervals import Interval
from harness.comparison.trial_results import TrialResults
from harness.data.loaded_dataset import LoadedDataset
from harness.results import html
from harness.results.approaches import APPROACHES, BOTH, PRETRAINED_MODEL, UNLABELED_DATA
from harness.utils.logging import format_duration


class DatasetSummary(Config):
    title: str
    labeled: dict[str, int]
    """Each class's labeled images, excluding the test set."""
    test: dict[str, int]
    """Empty without a test set."""
    unlabeled: int
    sizes: dict[str, tuple[int, int]]
    """The width and height of the `smallest`, the most common (`usual`) and the `largest` image."""
    duplicates: int
    conflicts: int
    """Images whose copies have different labels."""
    skipped: list[str]
    near_duplicates: int
    """Resized or re-encoded copies, not counting the first of each image."""
    groups: int
    """How many groups a column or sub-directories name."""
    test_overlap: int
    """Images that are left out because the test part holds a copy of them or an image of their group."""
    grouping: list[str]
    """The last three as sentences."""

    @classmethod
    def from_dataset(cls, data: LoadedDataset) -> DatasetSummary:
        images, catalog = ImageSelection.from_dataset(data), data.catalog

        def count_by_class(indices: np.ndarray) -> dict[str, int]:
            sizes = np.bincount(catalog.labels[indices], minlength=len(catalog.classes))
            return dict(zip(catalog.classes, sizes.tolist(), strict=True)) if len(indices) else {}

        sizes = Counter((width, height) for width, height in data.sizes[np.r_[images.labeled, images.pool]].tolist())
        smallest, largest = (select(sizes, key=lambda size: (size[0] * size[1], size)) for select in (min, max))
        return cls(
            title=data.dataset.title,
            labeled=count_by_class(images.train),
            test=count_by_class(images.test),
            unlabeled=len(images.pool),
            sizes={"smallest": smallest, "usual": sizes.most_common(1)[0][0], "largest": largest},
            duplicates=data.diagnostics.duplicate_count,
            conflicts=len(data.diagnostics.conflicts),
            skipped=[str(file) for file in data.diagnostics.skipped],
            near_duplicates=data.diagnostics.near_duplicate_count,
            groups=data.diagnostics.group_count,
            test_overlap=data.diagnostics.test_overlap_count,
            grouping=data.diagnostics.describe_groups(),
        )


class CurvePoint(Config):
    labels_per_class: float
    score: Interval


class MethodResult(Config):
    name: str
    """The candidate: the method's name, followed by what distinguishes it from the method's other candidates."""
    method: str
    backbone: str | None
    """The short names of its backbones, joined by ` + `."""
    preset: str
    approach: str
    """The effective approach: without a pool, or with random weights, it is less than the method declares."""
    rank: int | None
    """`None` if it scored fewer images than the ranked methods, or never predicts a new class while others do."""
    score: Interval
    accuracy: float
    balanced_accuracy: float
    gap: Interval | None
    """Its score minus the best method's, on the folds that both ran."""
    leader: bool
    """Whether it is the best method, or not significantly worse."""
    images: int
    runs: int
    seconds: float
    """For one run, once the images are encoded."""
    uses_labels: bool
    curve: list[CurvePoint]
    """Its first round with fewer labels, and with all."""
    doubling_gain: Interval | None
    """Its score with all labels minus its score with half of them."""
    pool_gain: Interval | None
    """Its score with the pool minus its score without."""
    new_share: float | None
    """The percentage of a sample of the pool that it assigns to new classes."""
    ties: int
    """Predictions, over all its runs, whose top score is shared by several outputs."""
    warnings: list[str]

    @property
    def is_pretrained(self) -> bool:
        return self.approach in (PRETRAINED_MODEL.lower(), BOTH.lower())

    @property
    def uses_pool(self) -> bool:
        return self.approach in (UNLABELED_DATA.lower(), BOTH.lower())

    def format_backbone(self) -> str:
        return self.backbone or ("pre-trained" if self.is_pretrained else "none")

    @classmethod
    def from_trials(cls, name: str, results: TrialResults) -> MethodResult:
        candidate, folds, ranking = results.candidates[name], results.folds, results.ranking
        configured_method, advantages = candidate.method, candidate.method.advantages
        records = [trial.record for trial in results.list_ranking_trials(name)]
        has_random_weights = None in records[0].weights.values()
        is_pretrained = (advantages.pretrained or bool(advantages.auxiliary_models)) and not has_random_weights
        rounds = [folds.list_folds(halving_count=count) for count in [*reversed(folds.halving_counts), 0]]
        curve = [
            CurvePoint(
                labels_per_class=round(folds.count_labels(round_folds) / folds.num_known, 2),
                score=results.estimate_score(name, round_folds),
            )
            for round_folds in rounds
            if results.has_trials(name, round_folds)
        ]
        scores = [results.estimate_score(other_name).value for other_name in ranking]
        return cls(
            name=name,
            method=configured_method.name,
            backbone=candidate.backbone,
            preset=describe_preset(configured_method.preset, configured_method.changed),
            approach=APPROACHES[candidate.with_pool and folds.has_pool, is_pretrained].lower(),
            rank=scores.index(results.estimate_score(name).value) + 1 if name in ranking else None,
            score=results.estimate_score(name),
            accuracy=results.estimate_score(name, balanced=False).value,
            balanced_accuracy=results.estimate_score(name, balanced=True).value,
            gap=None if name == ranking[0] else results.estimate_gap(name, ranking[0]),
            leader=name in results.leaders,
            images=len(results.compute_correctness(name)[0]),
            runs=len(records),
            seconds=round(results.estimate_run_seconds(name), 2),
            uses_labels=results.uses_labels(name),
            curve=curve if len(curve) > 1 else [],
            doubling_gain=results.estimate_gain(name, folds.list_folds(halving_count=1)),
            pool_gain=results.estimate_gain(name, folds.list_folds(with_pool=False)),
            new_share=results.compute_novel_percentage(name),
            ties=sum(record.ties or 0 for record in records),
            warnings=list(dict.fromkeys(message for record in records for message in record.warnings)),
        )


class SuspectLabel(Config):
    file: str
    """The image's absolute path, or for in-memory data a name such as `train[17]`."""
    given_label: str
    suggested_label: str
    error_probability: float
    """The estimated probability that `given_label` is wrong."""


class Comparison(Config):
    protocol: str
    found: DatasetSummary
    used: dict[str, int]
    """How many `labeled`, `test` and `unlabeled` images were used."""
    folds: int
    """1 with a test set."""
    metric: str
    """`accuracy` or `balanced_accuracy`."""
    methods: list[MethodResult]
    """One candidate of each method, best first: the winner, or else the method's best."""
    candidates: list[MethodResult]
    """All that were scored, best first."""
    left_out: dict[str, str]
    failed: dict[str, str]
    winner: str
    """The method's name."""
    backbone: str | None
    """The winner's."""
    expected_score: Interval
    """Of the saved model on new images: corrected for the selection of the winner, and for its additional labels."""
    recommendation: list[str]
    """The answer, then its reasons."""
    notes: list[str]
    """How the scores were computed, and their limitations."""
    suspect_labels: list[SuspectLabel]
    """The labels that are probably wrong, the most probable first."""
    checked_label_count: int
    """How many labels were held out, and so could be suspects."""
    suspect_labels_csv: Path
    report: Path
    model: Path | None
    """`None` if the refit failed or ran out of time, as `failed` then says."""
    model_method: str
    """The same as `winner`."""
    model_labels: int
    predict_command: str | None
    seconds: float

    def standing(self, method: str) -> MethodResult:
        """The entry of `methods` for a method's name, or of `candidates` for another `name`."""
        return ({row.name: row for row in self.candidates} | {row.method: row for row in self.methods})[method]

    def describe_suspect_labels(self) -> str:
        is_partial = self.checked_label_count < sum(self.found.labeled.values()) + sum(self.found.test.values())
        labels = f"the {self.checked_label_count:,} labels{' that were checked' if is_partial else ''}"
        if count := len(self.suspect_labels):
            return f"{count:,} of {labels} {'is' if count == 1 else 'are'} probably wrong"
        return f"None of {labels} stands out as wrong"

    def format_rank(self, result: MethodResult) -> str:
        is_tied = result.leader and sum(other.leader for other in self.candidates) > 1
        return f"{result.rank or '-'}{'=' * is_tied}"

    def format_cells(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the table of methods."""
        has_new_classes = self.methods[0].new_share is not None
        score_title = "Balanced acc., %" if self.metric == "balanced_accuracy" else "Accuracy, %"
        rows = [
            [
                *(self.format_rank(result), result.method, result.format_backbone()),
                *("yes" if result.uses_pool else "no", result.score.format_score()),
                *(f"{result.gap.value:+.1f}" if result.gap else "", format_duration(result.seconds)),
                *[f"{result.new_share or 0:.0f}%"] * has_new_classes,
            ]
            for result in self.candidates
        ]
        return ["#", "Method", "Backbone", "Pool", score_title, "Gap", "Time", *["New"] * has_new_classes], rows

    def _repr_html_(self) -> str:
        failures = [f"Failed: {name}: {reason}" for name, reason in self.failed.items()]
        notes = [*self.recommendation, "Brackets hold 95% intervals.", *failures, f"Report: {self.report}"]
        return html.render_table(self.found.title, *self.format_cells(), notes)
