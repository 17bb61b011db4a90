import numpy as np
import pytest

import harness
from harness.suggestion.herding import select_by_coverage


def create_points(angles):
    return np.c_[np.cos(angles), np.sin(angles)].astype(np.float32)


def test_selection_equals_the_exhaustive_greedy_rule():
    features = np.random.default_rng(0).normal(1, 1, (203, 6)).astype(np.float32)
    unit = features - features.mean(0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    kernel = np.exp(-np.square(unit[:, None] - unit[:200]).sum(2))
    coverage, expected = kernel[200:].max(0), []
    for _ in range(12):
        expected.append(np.maximum(kernel[:200] - coverage, 0).sum(1).argmax())
        coverage = np.maximum(coverage, kernel[expected[-1]])
    assert select_by_coverage(features[:200], features[200:], np.arange(3), 12) == expected


def test_with_enough_labels_an_uncovered_class_boundary_precedes_a_larger_gap_inside_a_class():
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    # The boundaries are at 90° and 270°, in gaps of 84°. The gaps around 0° and 180° have 96°.
    labeled = create_points(np.radians([-48, 48, 48, -48, 132, 228, 132, 228]))
    labels = np.repeat([0, 1], 4)
    [unweighted_index] = select_by_coverage(create_points(angles), labeled, np.arange(8), 1)
    [weighted_index] = select_by_coverage(create_points(angles), labeled, labels, 1)
    assert abs(unweighted_index % 180 - 90) > 80
    assert abs(weighted_index % 180 - 90) < 10


def test_single_image_is_selected():
    assert select_by_coverage(np.ones((1, 4), np.float32), np.ones((0, 4), np.float32), np.arange(0), 5) == [0]


@pytest.mark.slow
def test_100_suggestions_cover_most_cifar100_classes(samples_directory, tmp_path):
    (tmp_path / "unlabeled").symlink_to(samples_directory / "cifar100-sample" / "train")
    assert len({file.parent.name for file in harness.suggest(tmp_path, 100).files}) >= 78
