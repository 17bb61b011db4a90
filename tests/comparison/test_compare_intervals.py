"""The intervals of `harness compare`, against reference values and by simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest

from harness.comparison.intervals import estimate_difference, estimate_score

SIMULATION_COUNT = 1000


def build_correctness(count, total):
    return (np.arange(total) < count).astype(float)


def approximate_bounds(interval):
    return pytest.approx((interval.value, interval.low, interval.high), abs=0.01)


@pytest.mark.parametrize(("correct_count", "image_count"), [(8, 10), (0, 7), (160, 160), (433, 1000)])
def test_score_interval_matches_wilson(correct_count, image_count):
    low, high = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    assert approximate_bounds(estimate_score(build_correctness(correct_count, image_count))) == (
        100 * correct_count / image_count,
        100 * low,
        100 * high,
    )


def test_balanced_accuracy_interval_reflects_smallest_class():
    correctness, classes = np.r_[build_correctness(90, 90), build_correctness(1, 2)], np.r_[np.zeros(90), np.ones(2)]
    # Smoothed recalls 91/92 and 2/4 have the variance 0.03128, which is that of 6.08 images at their mean.
    # The ends are Wilson's at 0.75 ∓ (1/4 − 1/92)/2.
    assert approximate_bounds(estimate_score(correctness, classes)) == (75, 27.54, 98.02)
    assert estimate_score(correctness).value == pytest.approx(100 * 91 / 92, abs=0.01)


def test_equal_class_sizes_give_unweighted_intervals():
    generator, classes = np.random.default_rng(0), np.arange(60) % 6
    first, second = generator.integers(2, size=(2, 60)).astype(float)
    unweighted, gap = estimate_score(first), estimate_difference(first, second)
    assert approximate_bounds(estimate_score(first, classes)) == (unweighted.value, unweighted.low, unweighted.high)
    assert approximate_bounds(estimate_difference(first, second, classes)) == (gap.value, gap.low, gap.high)


def test_difference_interval_matches_bonett_price():
    # Of 98 images, only `first` is correct on 11 and only `second` on 3: (12 − 4)/100 ± 1.96 √((0.16 − 0.08²)/100).
    first, second = (
        np.r_[np.ones(11), np.zeros(3), build_correctness(70, 84)],
        np.r_[np.zeros(11), np.ones(3), build_correctness(70, 84)],
    )
    assert approximate_bounds(estimate_difference(first, second)) == (800 / 98, 0.32, 15.68)
    assert approximate_bounds(estimate_difference(second, first)) == (-800 / 98, -15.68, -0.32)
    assert approximate_bounds(estimate_difference(first, second, comparison_count=5)) == (800 / 98, -1.12, 17.12)


def test_significance_threshold_matches_sign_test():
    assert [
        estimate_difference(build_correctness(100, 100), build_correctness(100 - lead, 100)).low > 0
        for lead in (0, 5, 6)
    ] == [False, False, True]


@pytest.mark.parametrize("repeats", [1, 5])
@pytest.mark.parametrize(
    ("sizes", "recalls"), [([3, 3], [0.8, 0.8]), ([20] * 8, [0.97] * 8), ([90, 20, 3], [0.98, 0.9, 0.5])]
)
def test_intervals_cover_true_values(sizes, recalls, repeats):
    """Repeats of one image are correlated, so counting them as independent images would undercover."""
    generator, classes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    means, true_score = np.repeat(recalls, sizes), 100 * np.mean(recalls)
    covered_counts = np.zeros(2)
    for _ in range(SIMULATION_COUNT):
        first, second = (
            generator.binomial(repeats, generator.beta(0.3 * mean, 0.3 * (1 - mean))) / repeats
            for mean in (means, 0.9 * means)
        )
        score, gap = estimate_score(first, classes), estimate_difference(first, second, classes)
        covered_counts += [score.low <= true_score <= score.high, gap.low <= 0.1 * true_score <= gap.high]
    assert (covered_counts / SIMULATION_COUNT > 0.93).all()


def cross_validate(features, labels, generator):
    """The per-image correctness of a nearest-mean classifier, over three repeats of three folds."""
    correctness = np.zeros(len(labels))
    for _ in range(3):
        folds = np.concatenate([generator.permutation(np.sum(labels == label)) % 3 for label in np.unique(labels)])
        for is_held_out in (folds == fold for fold in range(3)):
            means = features[:, ~is_held_out].reshape(len(features), labels.max() + 1, -1, features.shape[2]).mean(2)
            outputs = ((features[:, is_held_out, None] - means[:, None]) ** 2).sum(3).argmin(2)
            correctness = correctness + (outputs == labels[is_held_out]) @ np.eye(len(labels))[is_held_out] / 3
    return correctness


@pytest.mark.parametrize("method_count", [2, 5])
def test_equal_methods_are_rarely_separated_under_cross_validation(method_count):
    """The methods have independent, equally informative features of the same images, and use the same folds."""
    generator, labels = np.random.default_rng(0), np.repeat(np.arange(4), 12)
    rejection_count = 0
    for _ in range(SIMULATION_COUNT):
        correctness = cross_validate(
            1.5 * np.eye(4)[labels] + generator.normal(size=(method_count, 48, 4)), labels, generator
        )
        rejection_count += (
            estimate_difference(
                correctness[0], correctness[correctness.mean(1).argmax()], comparison_count=method_count - 1
            ).high
            < 0
        )
    assert 0 < rejection_count / SIMULATION_COUNT < 0.05


def test_true_difference_is_detected_with_high_power():
    generator = np.random.default_rng(0)
    pairs = (generator.random((SIMULATION_COUNT, 2, 160)) < [[0.95], [0.8]]).astype(float)
    assert np.mean([estimate_difference(*pair, comparison_count=4).low > 0 for pair in pairs]) > 0.9


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("correlation", [0.3, 0.9])
@pytest.mark.parametrize("group_sizes", [[6] * 40, [100] * 10, [60, 30, 10] + [2] * 20])
def test_intervals_cover_true_values_with_correlated_groups(group_sizes, correlation, balanced):
    """Each group's accuracy is drawn from a beta distribution with the given intraclass correlation."""
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(len(group_sizes)), group_sizes)
    classes, concentration = groups % 3 if balanced else None, 1 / correlation - 1
    is_covered = []
    for _ in range(SIMULATION_COUNT // 2):
        group_means = (
            generator.beta(concentration * mean, concentration * (1 - mean), len(group_sizes)) for mean in (0.9, 0.8)
        )
        first, second = (generator.binomial(1, means[groups]).astype(float) for means in group_means)
        intervals = [
            (estimate_score(first, classes, groups), 90),
            (estimate_difference(first, second, classes, groups), 10),
            (estimate_score(first, classes), 90),
        ]
        is_covered.append([interval.low <= true_value <= interval.high for interval, true_value in intervals])
    score_coverage, difference_coverage, ungrouped_coverage = np.mean(is_covered, axis=0)
    assert min(score_coverage, difference_coverage) > 0.93
    assert ungrouped_coverage < 0.85


def test_groups_of_one_image_do_not_change_intervals():
    generator, classes = np.random.default_rng(0), np.repeat([0, 1], [50, 10])
    first, second = generator.integers(4, size=(2, 60)) / 3
    groups = generator.permutation(60)
    assert estimate_score(first, classes, groups) == estimate_score(first, classes)
    assert estimate_difference(first, second, classes, groups) == estimate_difference(first, second, classes)


def test_copies_of_every_image_do_not_change_intervals():
    first, second, groups = build_correctness(32, 40), build_correctness(25, 40), np.repeat(np.arange(40), 5)
    assert estimate_score(first[groups], groups=groups) == estimate_score(first)
    assert estimate_difference(first[groups], second[groups], groups=groups) == estimate_difference(first, second)


def test_uncorrelated_groups_widen_score_interval_only_slightly():
    correctness = np.random.default_rng(0).binomial(1, 0.8, 1000).astype(float)
    grouped, ungrouped = estimate_score(correctness, groups=np.arange(1000) // 5), estimate_score(correctness)
    assert grouped.high - grouped.low < 1.2 * (ungrouped.high - ungrouped.low)
