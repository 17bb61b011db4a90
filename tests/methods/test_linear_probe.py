import pytest
import torch
from sklearn.linear_model import LogisticRegression

import blobs
import harness
from blobs import TEST_IMAGES, compute_accuracy, compute_mean_confidence, fit_method
from harness_methods.linear_probe import LinearProbe


@pytest.fixture
def clusters(monkeypatch):
    blobs.install_mock_backbone(monkeypatch)


@pytest.mark.parametrize(("counts", "regularization"), [([1] * 5, 5e-4), ([40] * 5, 5e-4), ([60, 20, 6, 2], 0.02)])
def test_solution_matches_scikit_learn(clusters, counts, regularization):
    task = blobs.build_task(counts)
    method, metadata = fit_method(LinearProbe, task, regularization=regularization, balance_classes=False)

    train, test = (blobs.MockBackbone().image_features(images).double() for images in (task.labeled, TEST_IMAGES))
    center, std = train.mean(0), train.var(0, correction=0).sum().sqrt()
    reference = LogisticRegression(alpha=regularization * sum(counts) / len(counts), tol=1e-10, max_iter=5000)
    expected = reference.fit((train - center) / std, task.labels).predict_proba((test - center) / std)
    torch.testing.assert_close(
        method.predict(TEST_IMAGES).softmax(1), torch.tensor(expected).float(), atol=0.01, rtol=0
    )
    assert metadata.warnings == []


def test_balancing_subtracts_the_log_prior_and_improves_accuracy(clusters):
    counts = [100, 30, 10, 4, 2]
    balanced, unbalanced = (
        fit_method(LinearProbe, blobs.build_task(counts), balance_classes=enabled)[0].predict(TEST_IMAGES)
        for enabled in (True, False)
    )
    torch.testing.assert_close(unbalanced - balanced, (torch.tensor(counts) / 146).log().expand(len(TEST_IMAGES), -1))
    assert compute_accuracy(balanced) > compute_accuracy(unbalanced) + 3


@pytest.mark.parametrize(("shots", "min_accuracy"), [(1, 50), (4, 75), (500, 90)])
def test_default_regularization_is_accurate_and_calibrated_at_any_label_count(clusters, shots, min_accuracy):
    scores = fit_method(LinearProbe, blobs.build_task([shots] * 5))[0].predict(TEST_IMAGES)
    assert compute_accuracy(scores) > min_accuracy
    assert compute_mean_confidence(scores) == pytest.approx(compute_accuracy(scores), abs=8)


def test_single_labeled_image_gives_finite_scores(clusters):
    assert fit_method(LinearProbe, blobs.build_task([1]))[0].predict(TEST_IMAGES).isfinite().all()


def test_reaching_max_iterations_records_a_warning(clusters):
    assert "max_iterations=2" in fit_method(LinearProbe, blobs.build_task([4] * 5), max_iterations=2)[1].warnings[0]


def test_timm_backbone_is_recorded_and_reloads(tmp_path):
    backbone = "timm/test_vit.r160_in1k@32:random"
    options = {"seed": 0, "settings": {"backbone": backbone}, "results": tmp_path, "save_models": True}
    [record] = harness.evaluate("ssl", "linear_probe", **options)
    assert record.weights == {backbone: None}
    assert record.score > 30
    assert harness.load(next(tmp_path.glob("*.safetensors"))).scores(TEST_IMAGES[:3]).shape == (3, 10)
