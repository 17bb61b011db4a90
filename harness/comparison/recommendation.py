"""The sentences of a comparison's recommendation and notes."""

from collections.abc import Iterator, Mapping, Sequence

from harness.api.declarations import OUTLIERS
from harness.comparison.folds import Folds
from harness.comparison.intervals import Interval
from harness.comparison.result import DatasetSummary, MethodResult
from harness.comparison.trial_results import SLOW_SECONDS, TrialResults

# A smaller difference, in points, is described as none.
MIN_NOTABLE_POINTS = 1


def build_recommendation(
    rows: Sequence[MethodResult], results: TrialResults, expected_score: Interval, left_out: Mapping[str, str]
) -> list[str]:
    """The answer; whether more labels, the unlabeled images and pre-training help; and why the winner was chosen."""
    winner_name = results.winner
    winner = next(row for row in rows if row.name == winner_name)
    return [
        _describe_answer(winner, results.folds, expected_score),
        _describe_label_effect(winner, rows, results, expected_score),
        _describe_pool_effect(winner, rows, results, left_out),
        _describe_pretraining_effect(winner, rows, results, left_out),
        *_describe_lead(winner, rows),
    ]


def _describe_answer(winner: MethodResult, folds: Folds, score: Interval) -> str:
    backbone = f" on {winner.backbone}" if winner.backbone else ""
    pool = ", with your unlabeled images" if winner.uses_pool and len(folds.selection.pool) else ""
    images = "new images of the labeled classes" if folds.has_new_classes else "new images"
    percentage = "over 99%" if score.value >= 99.5 else f"about {score.value:.0f}%"
    weighting = ", counting every class equally" if folds.uses_balanced_accuracy else ""
    return (
        f"Use {winner.method}{backbone}{pool}. Expect it to get {percentage} of {images} right"
        f"{weighting} (very likely between {score.low:.0f}% and {score.high:.0f}%)."
    )


def _describe_label_effect(
    winner: MethodResult, rows: Sequence[MethodResult], results: TrialResults, expected_score: Interval
) -> str:
    error = 100 - expected_score.value
    if error < 2 * MIN_NOTABLE_POINTS and expected_score.low < 90:
        return "It made almost no errors on your labels. More labels would mainly make that estimate more certain."
    for row in (winner, *rows):
        if gain := row.doubling_gain:
            points = error * (1 - 2 ** -results.estimate_error_exponent(row.name))
            if row is not winner:
                verdict = "may help" if gain.value >= MIN_NOTABLE_POINTS else "may not help"
                amount = _format_points(max(0, gain.value))
                return f"More labels {verdict}. This was tested only with {row.name}: twice as many added {amount}."
            if points < MIN_NOTABLE_POINTS:
                return "More labels would add little: less than 1 point for twice as many."
            verdict = "would help" if gain.low > 0 else "would probably help"
            return f"More labels {verdict}: twice as many should add {_format_points(points)}."
    if not any(row.uses_labels for row in rows):
        return "Whether more labels help was not tested: no method that learns from labels ran."
    if not results.folds.halving_counts:
        return "More labels very likely help, but you have too few to measure by how much."
    return "Whether more labels help was not tested: it takes further runs, so increase --time."


def _describe_pool_effect(
    winner: MethodResult, rows: Sequence[MethodResult], results: TrialResults, left_out: Mapping[str, str]
) -> str:
    for row in (winner, *rows):
        if gain := row.pool_gain:
            subject = (
                "Your unlabeled images" if row.method == winner.method else f"With {row.method}, your unlabeled images"
            )
            return _describe_effect(subject, gain, row.images)
    prefix = "Whether unlabeled images help was not tested"
    if not (results.folds.has_pool or len(results.folds.loaded_benchmark.data.unlabeled)):
        return (
            f"{prefix}: there are none. Put some in unlabeled/ (in a table, leave their labels empty), or pass "
            "--shots K, which keeps K labels in each class and hides the rest."
        )
    if pool_row := next((row for row in rows if row.uses_pool), None):
        return f"{prefix}: {pool_row.method} did not run without them."
    if name := next((name for name, item in results.candidates.items() if item.with_pool and name in left_out), None):
        return f"{prefix}. {results.candidates[name].method.name} did not run with them: {left_out[name]}."
    if any(results.candidates[row.name].with_pool for row in rows):
        return f"{prefix}: the labels took all the time for encoding, so increase --time."
    return f"{prefix}: no method that uses them ran."


def _describe_pretraining_effect(
    winner: MethodResult, rows: Sequence[MethodResult], results: TrialResults, left_out: Mapping[str, str]
) -> str:
    if other := next((row for row in rows if row.is_pretrained != winner.is_pretrained), None):
        pretrained, baseline = (winner, other) if winner.is_pretrained else (other, winner)
        gap, subject = results.estimate_gap(pretrained.name, baseline.name), "Pre-trained models"
        return _describe_effect(
            subject, gap, min(winner.images, other.images), f" against {baseline.method} from scratch"
        )
    prefix = "Whether a pre-trained model helps was not tested"
    names = [name for name, item in results.candidates.items() if item.cost == 0 and name in left_out]
    if winner.is_pretrained and names:
        return f"{prefix}. {names[0]}, which uses none, was left out: {left_out[names[0]]}."
    return f"{prefix}: no method {'without' if winner.is_pretrained else 'with'} one ran."


def _describe_effect(subject: str, gain: Interval, image_count: int, baseline: str = "") -> str:
    amount = f"{_format_points(abs(gain.value))}{baseline}"
    verb, uncertainty = "help" if gain.value > 0 else "do harm", f"{image_count:,} scored images are too few to be sure"
    if abs(gain.value) < MIN_NOTABLE_POINTS:
        is_certain = max(-gain.low, gain.high) < 3 * MIN_NOTABLE_POINTS
        return f"{subject} made no difference{baseline}" + ("." if is_certain else f", but {uncertainty}.")
    if gain.low > 0 or gain.high < 0:
        return f"{subject} {verb} ({amount})."
    is_likely = abs(gain.value) > (gain.high - gain.low) / 4
    return f"{subject} {'probably' if is_likely else 'may'} {verb} ({amount}), but {uncertainty}."


def _describe_lead(winner: MethodResult, rows: Sequence[MethodResult]) -> Iterator[str]:
    best, *others = rows
    leading_methods = dict.fromkeys(row.method for row in rows if row.leader)
    if winner.score.value < best.score.value:
        reason = (
            "is much faster" if best.seconds > winner.seconds + SLOW_SECONDS else "has larger backbones or more data"
        )
        yield f"{best.name} scored higher, but by so little that it may be chance, and the winner {reason}."
    elif tied_methods := [method for method in leading_methods if method != winner.method]:
        yield f"{format_list(tied_methods)} may be as good: your labels cannot tell."
    elif row := next((row for row in others if row.method != winner.method and row.gap and row.gap.high < 0), None):
        lead = _format_points(-row.gap.value if row.gap else 0)
        yield f"It is clearly ahead of the next method, {row.method}, by {lead}."
    for row in rows:
        if row.images < best.images and row.new_share != 0 and row.gap and row.gap.value > 0:
            yield (
                f"More --time may change this: {row.name} scored only {row.images:,} of the {best.images:,} images, "
                f"and on those it was ahead by {_format_points(row.gap.value)}."
            )


def build_notes(rows: Sequence[MethodResult], results: TrialResults, summary: DatasetSummary) -> list[str]:
    return [*_describe_splits(rows[0], results.folds, summary), *_describe_limitations(rows, results)]


def _describe_splits(best: MethodResult, folds: Folds, summary: DatasetSummary) -> Iterator[str]:
    selection, label_count = folds.selection, _format_count(folds.count_labels(folds.list_folds()) / folds.num_known)
    training = f"Every method trained on the same labels, {label_count} a class"
    if len(selection.test):
        yield f"{training}; {best.images:,} test images were scored."
    else:
        scoring = f"each fold was held out in turn, which scored {best.images:,} images"
        if best.runs < folds.fold_count:
            scoring = f"there was time for {best.runs}, so the ranking covers only {best.images:,} images"
        yield (f"The labels were split into {folds.fold_count} stratified folds, and {scoring}. {training}.")
    parts = [
        ("labeled", len(selection.train), sum(summary.labeled.values())),
        ("test", len(selection.test), sum(summary.test.values())),
        ("unlabeled", len(selection.pool), summary.unlabeled),
    ]
    if samples := [f"{count:,} of the {total:,} {role}" for role, count, total in parts if 0 < count < total]:
        yield f"To fit the time, the methods got the same random {format_list(samples)} images. More --time uses more."
    if folds.shots:
        yield f"At most {folds.shots} labels a class were used in training; any other training images joined the pool."
    if unscored_labels := sorted(set(range(folds.num_known)) - set(folds.labels[folds.scored_indices].tolist())):
        names = format_list([repr(folds.catalog.classes[label]) for label in unscored_labels])
        yield f"Learned but not scored, for lack of {'test images' if summary.test else 'a second label'}: {names}."
    if folds.uses_balanced_accuracy:
        yield "The score is balanced accuracy, the mean recall, so that a small class counts as much as a large one."
    # With new classes, the recommendation already says that only the labeled classes are scored.
    headline = folds.loaded_benchmark.headline
    if headline not in ("accuracy", "balanced_accuracy") and not folds.has_new_classes:
        yield f"Methods are ranked by accuracy, not by {headline!r}, which is in the records in runs/."


def _describe_limitations(methods: Sequence[MethodResult], results: TrialResults) -> Iterator[str]:
    folds = results.folds
    yield (
        "The expected score differs from the table's: it is corrected for having picked the winner, and for the saved "
        "model's additional labels."
    )
    sampling_unit = "Intervals count each image once, however often it was scored."
    if folds.catalog.has_groups(folds.scored_indices):
        group_count = len(set(folds.catalog.get_groups(folds.scored_indices).tolist()))
        sampling_unit = f"Intervals treat the {group_count:,} groups, not their images, as independent."
    yield (
        f"{sampling_unit} They assume new images like the labeled ones: if you labeled the clearest, expect less, and "
        "if the hardest, more."
    )
    if tie_counts := [f"{result.ties:,} of {result.name}" for result in methods if result.ties]:
        yield f"Predictions with tied top scores count as the first of the tied classes: {format_list(tie_counts)}."
    trained = [results.candidates[result.name] for result in methods if not result.leader]
    non_leaders = [candidate.method for candidate in trained if not candidate.uses_cached_features]
    if shortened := [method.name for method in non_leaders if method.preset == "quick" and method.is_shortened]:
        yield f"The quick preset shortens {format_list(shortened)}. With a GPU, try --preset short and more --time."
    if OUTLIERS in folds.loaded_benchmark.protocol.compare_tags:
        yield (
            "The pool's other classes have no labels, so only your classes are scored. The saved model rejects "
            "unrelated images, but may give one of your classes to an image of a similar class."
        )
    if folds.has_new_classes:
        yield (
            "The new classes have no labels, so how well they are found is not scored. The score covers your labeled "
            "classes, where an image assigned to a new class is wrong. The report shows the images of each new class: "
            "inspect them. To have a new class scored, label a few of its images."
        )
        if names := [result.name for result in methods if result.new_share == 0]:
            yield f"No unlabeled image was assigned to a new class by {format_list(names)}, which inflates that score."


def _format_count(mean_count: float) -> str:
    return f"{mean_count:,.1f}".removesuffix(".0")


def _format_points(points: float) -> str:
    return {0: "less than 1 point", 1: "about 1 point"}.get(round(points), f"about {points:.0f} points")


def format_list(items: Sequence[str], max_count: int = 12) -> str:
    if len(items) > max_count:
        items = [*items[:max_count], f"{len(items) - max_count:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
