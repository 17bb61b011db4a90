from dataclasses import replace

import pytest
import torch

import blobs
from blobs import TEST_IMAGES, compute_accuracy, compute_mean_confidence, compute_zero_shot_logits, fit_method
from harness_methods.gda import Gda, compute_held_out_logits, estimate_precision

# The logits of mrflogs/ICLR24 for the first two test images at α = 0.1, minus each row's mean.
FEW_SHOT_LOGITS = [[7.0770, -0.8608, -5.5658, 3.5534, -4.2037], [0.1725, 2.4250, 0.7380, -2.0856, -1.2499]]
NOVEL_CLASS_LOGITS = [[-2.5635, 4.6311, -2.0675], [1.6583, -0.8816, -0.7767]]


@pytest.fixture(autouse=True)
def clusters(monkeypatch):
    blobs.install_mock_backbone(monkeypatch)


def center_rows(scores):
    return scores - scores.mean(1, keepdim=True)


def test_shrunk_precision_matches_hand_computed_values():
    # The scatter is diag(2, 8), and the covariance's trace is 10/3.
    residuals = torch.tensor([[1.0, 0], [-1, 0], [0, 2], [0, -2]])
    torch.testing.assert_close(estimate_precision(residuals), torch.diag(torch.tensor([6 / 16, 6 / 34])).double())


def test_scores_match_the_reference():
    method = fit_method(Gda, blobs.build_task([4] * 5), mixing_weight=0.1)[0]
    scores = center_rows(method.predict(TEST_IMAGES[:2])) / method.sharpness
    torch.testing.assert_close(scores, torch.tensor(FEW_SHOT_LOGITS), atol=1e-3, rtol=0)


def test_novel_scores_match_the_reference_and_keep_their_zero_shot_probability():
    # 80 features of 48 dimensions, so that the novel classes' α is 0.1.
    scores = fit_method(Gda, blobs.build_task([40] * 2), mixing_weight=0.1 * 80 / 48)[0].predict(TEST_IMAGES)
    torch.testing.assert_close(center_rows(scores[:2, 2:]), torch.tensor(NOVEL_CLASS_LOGITS), atol=1e-3, rtol=0)
    torch.testing.assert_close(scores.exp()[:, 2:].sum(1), compute_zero_shot_logits().softmax(1)[:, 2:].sum(1))
    torch.testing.assert_close(scores.exp().sum(1), torch.ones(len(TEST_IMAGES)))


def test_mixing_weight_increases_when_class_names_are_wrong():
    (correct_names_method, correct_names_metadata), (wrong_names_method, wrong_names_metadata) = (
        fit_method(Gda, blobs.build_task([8] * 5, names=names)) for names in ("01234", "12340")
    )
    assert wrong_names_metadata.notes["mixing_weight"] > 10 * correct_names_metadata.notes["mixing_weight"]
    assert (
        compute_accuracy(correct_names_method.predict(TEST_IMAGES)) > compute_accuracy(compute_zero_shot_logits()) - 1
    )
    assert compute_accuracy(wrong_names_method.predict(TEST_IMAGES)) > 75


def test_held_out_logits_do_not_leak_the_label():
    features, labels = torch.randn(2, 40, 48, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 5
    features[1] = features[0]
    indices, logits = compute_held_out_logits(features, labels, 5, folds=4)
    assert sorted(indices.tolist()) == list(range(40))
    # The labels are independent of the features, so only leakage (also via the second view) could predict them.
    assert (logits.argmax(1) == labels[indices]).float().mean() < 0.45


@pytest.mark.parametrize("counts", [[1] * 5, [2] * 5, [40] * 5, [100, 30, 10, 2, 1], [1, 1], [1]])
def test_scores_are_accurate_and_calibrated_at_any_label_count(counts):
    scores = fit_method(Gda, blobs.build_task(counts))[0].predict(TEST_IMAGES)
    assert compute_accuracy(scores) > 75
    assert compute_mean_confidence(scores) == pytest.approx(compute_accuracy(scores), abs=15)


def test_one_label_per_class_affects_the_scores():
    task = blobs.build_task([1] * 5)
    scores = [
        fit_method(Gda, replace(task, labels=labels))[0].predict(TEST_IMAGES)
        for labels in (task.labels, 4 - task.labels)
    ]
    correct_label_logits, wrong_label_logits = (center_rows(logits - compute_zero_shot_logits()) for logits in scores)
    assert compute_accuracy(correct_label_logits) > 50
    assert compute_accuracy(wrong_label_logits) < 25


def test_views_are_random_crops_of_every_labeled_image(monkeypatch):
    calls = []

    def record_views(self, views, indices):
        calls.append((indices, views(indices)))
        return blobs.normalize_features(calls[-1][1])

    monkeypatch.setattr(blobs.MockBackbone, "view_features", record_views)
    scores = fit_method(Gda, blobs.build_task([2] * 5), **Gda.preset_settings("paper", "ssl", "digits"))[0].predict(
        TEST_IMAGES
    )
    [(indices, pixels)] = calls
    assert indices.bincount().tolist() == [10] * 10
    assert len(pixels[indices == 0].unique(dim=0)) > 2
    assert compute_accuracy(scores) > 75


def test_features_and_zero_shot_logits_may_come_from_different_spaces(monkeypatch):
    task = blobs.build_task([8] * 3, pool_size=60)
    expected = fit_method(Gda, task)[0].predict(TEST_IMAGES)
    scores = fit_method(Gda, task, **blobs.install_two_backbones(monkeypatch))[0].predict(TEST_IMAGES)
    torch.testing.assert_close(scores, expected, atol=1e-2, rtol=1e-3)
