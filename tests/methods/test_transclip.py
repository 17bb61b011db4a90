import pytest
import torch

import blobs
import harness
from blobs import TEST_IMAGES, compute_accuracy, compute_zero_shot_logits, fit_method
from harness_methods.transclip import TransClip, get_default_label_weight, initialize_means

# Outputs of MaxZanella/transduction-for-vlms at γ = 0.02, with its graph's rows in the order of its assignments and
# each labeled image's nearest neighbour kept: the log-assignments of three pool images, and each class's total.
EXPECTED_LOG_ASSIGNMENTS = [
    [-0.1561, -3.8172, -2.9282, -2.9802, -4.0023],
    [-2.2721, -0.3255, -2.3749, -3.0181, -3.4164],
    [-4.0222, -3.0725, -0.1346, -2.9932, -4.4566],
]
EXPECTED_CLASS_TOTALS = [10.1817, 12.2882, 14.7284, 13.0456, 9.7561]


@pytest.fixture(autouse=True)
def clusters(monkeypatch):
    blobs.install_mock_backbone(monkeypatch)


def test_pool_assignments_match_the_reference():
    assignments = fit_method(TransClip, blobs.build_task([2] * 5, pool_size=60), label_weight=0.02)[0].assignments[:60]
    torch.testing.assert_close(assignments[:3].log(), torch.tensor(EXPECTED_LOG_ASSIGNMENTS), atol=1e-3, rtol=0)
    torch.testing.assert_close(assignments.sum(0), torch.tensor(EXPECTED_CLASS_TOTALS), atol=1e-3, rtol=0)


def test_prediction_is_one_update_against_the_fitted_state():
    task, model = blobs.build_task([2] * 5, pool_size=60), blobs.MockBackbone()
    method, features = fit_method(TransClip, task)[0], model.image_features(TEST_IMAGES)
    gaussian = torch.distributions.Normal(method.means, method.variance.sqrt()).log_prob(features[:, None]).sum(2)
    cosines, indices = (features @ model.image_features(task.unlabeled + task.labeled).T).topk(3)
    votes = (cosines[..., None] * method.assignments[indices]).mean(1)
    expected = (0.5 * compute_zero_shot_logits() + gaussian / 50 + votes).log_softmax(1)
    torch.testing.assert_close(method.predict(TEST_IMAGES), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(method.predict(TEST_IMAGES[7:8]), expected[7:8], atol=1e-4, rtol=0)


@pytest.mark.parametrize("counts", [[1] * 5, [10] * 2, [100, 30, 10, 4, 2]])
def test_pool_improves_on_zero_shot_accuracy(counts):
    scores = fit_method(TransClip, blobs.build_task(counts, pool_size=500))[0].predict(TEST_IMAGES)
    assert compute_accuracy(scores) > compute_accuracy(compute_zero_shot_logits()) + 1.5


def test_class_without_labels_is_initialized_from_its_most_confident_images():
    pool, probabilities = torch.eye(9), torch.tensor([0.4, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.1])
    zero_shot = torch.stack([1 - probabilities, probabilities], 1).log()
    means = initialize_means(pool, zero_shot, torch.stack([3 * pool[8], torch.zeros(9)]), torch.tensor([3.0, 0]))
    torch.testing.assert_close(means, torch.stack([pool[8], torch.tensor([2.0, *[1] * 7, 0]) / 11**0.5]))


def test_default_label_weight_is_in_the_reference_range():
    assert [get_default_label_weight(10 * shots, 10) for shots in (1, 10, 500)] == pytest.approx([0.002, 0.02, 0.2])


@pytest.mark.parametrize("pool", [1, 3])
def test_pool_smaller_than_the_neighbour_count_gives_finite_scores(pool):
    assert fit_method(TransClip, blobs.build_task([1] * 2, pool_size=pool))[0].predict(TEST_IMAGES).isfinite().all()


def test_empty_pool_is_rejected():
    with pytest.raises(harness.InputError, match="pool is empty"):
        fit_method(TransClip, blobs.build_task([2] * 5))


def test_features_and_zero_shot_logits_may_come_from_different_spaces(monkeypatch):
    task = blobs.build_task([8] * 3, pool_size=60)
    expected = fit_method(TransClip, task)[0].predict(TEST_IMAGES)
    scores = fit_method(TransClip, task, **blobs.install_two_backbones(monkeypatch))[0].predict(TEST_IMAGES)
    torch.testing.assert_close(scores, expected, atol=1e-2, rtol=1e-3)
