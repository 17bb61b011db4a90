"""The expected score, against the true accuracy of simulated candidates."""

import numpy as np
import pytest

from harness.comparison import winner_selection


@pytest.fixture(autouse=True)
def use_fewer_resamples(monkeypatch):
    monkeypatch.setattr(winner_selection, "BOOTSTRAP_COUNT", 30)


@pytest.mark.parametrize("copy_count", [1, 4])
def test_selection_bias_is_removed(copy_count):
    """Six candidates with independent errors have a true accuracy of 70%."""
    generator, groups, is_preferred = np.random.default_rng(0), np.repeat(np.arange(40), copy_count), np.zeros(6, bool)
    scores, intervals = [], []
    for _ in range(200):
        correctness = (generator.random((6, 40)) < 0.7).astype(float)[:, groups]
        row = correctness[winner_selection.select_winner(correctness, is_preferred, None, groups)]
        bias = winner_selection.estimate_selection_bias(correctness, is_preferred, None, groups)
        scores.append(100 * row.mean())
        intervals.append(winner_selection.estimate_expected_score(row, None, groups, bias, 1, 0))
    assert np.mean(scores) > 77
    assert np.mean([interval.value for interval in intervals]) == pytest.approx(70, abs=1.5)
    assert np.mean([interval.low <= 70 <= interval.high for interval in intervals]) > 0.93


def test_extrapolation_removes_pessimism_of_folds():
    """A nearest-mean classifier has 3 labels in each of 20 classes, and 2 in a fold."""
    generator, labels, groups = np.random.default_rng(0), np.arange(20), np.arange(60)

    def compute_correctness(train, test):
        return (((test[..., None, :] - train.mean(0)) ** 2).sum(-1).argmin(-1) == labels).ravel()

    errors, is_covered = [], []
    for _ in range(150):
        images = 4 * np.eye(20) + generator.normal(size=(23, 20, 20))
        full, half = (
            np.concatenate(
                [compute_correctness(np.delete(images[:3], part, 0)[:count], images[part]) for part in range(3)]
            )
            for count in (2, 1)
        )
        exponent = winner_selection.estimate_error_exponent(1 - half.mean(), 1 - full.mean(), 2, 60)
        interval = winner_selection.estimate_expected_score(full, None, groups, 0, 1.5, exponent)
        true_score = 100 * compute_correctness(images[:3], images[3:]).mean()
        errors.append([100 * full.mean() - true_score, interval.value - true_score])
        is_covered.append(interval.low <= true_score <= interval.high)
    uncorrected_bias, bias = np.mean(errors, 0)
    assert uncorrected_bias < -4
    assert abs(bias) < abs(uncorrected_bias) / 2
    assert np.mean(is_covered) > 0.9
