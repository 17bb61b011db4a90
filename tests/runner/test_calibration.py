"""The confidence is calibrated on held-out predictions, whatever the scale of a method's scores."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness.runner.calibration import fit_calibration
from harness.runner.probabilities import TOP_OUTPUT_COUNT, TopProbabilities

SCORE_KINDS = {
    "logits": lambda logits: logits.log_softmax(1),
    "cosines": lambda logits: (logits / 100).log_softmax(1),
    "distances": lambda logits: (logits * 1000).log_softmax(1),
    "hard": lambda logits: F.one_hot(logits.argmax(1), logits.shape[1]).log(),
}


def sample_logits(image_count, class_count, seed, separation=2.5):
    """Calibrated logits, and the labels."""
    labels = torch.arange(image_count) % class_count
    noise = torch.randn(image_count, class_count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return separation * (noise + separation * F.one_hot(labels, class_count)), labels


def calibrate(log_probabilities, labels, **options):
    predictions = TopProbabilities.from_log_probabilities(log_probabilities)
    return fit_calibration(predictions, labels.numpy(), **{"sample_size": len(labels)} | options)


def compute_calibration_error(probabilities, labels):
    confidence, outputs = probabilities.max(1)
    errors = torch.bincount((15 * confidence).long().clamp(max=14), confidence - (outputs == labels).double())
    return float(errors.abs().sum() / len(labels))


@pytest.mark.parametrize("class_count", [14, 2 * TOP_OUTPUT_COUNT])
@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_calibration_error_is_small_with_four_labels_a_class(kind, class_count):
    convert, errors = SCORE_KINDS[kind], []
    test_logits, test_labels = sample_logits(2000, class_count, seed=99)
    for seed in range(3):
        logits, labels = sample_logits(4 * class_count, class_count, seed)
        probabilities = calibrate(convert(logits), labels).compute_probabilities(convert(test_logits))
        assert torch.equal(probabilities.argmax(1), test_logits.argmax(1))
        errors.append(compute_calibration_error(probabilities, test_labels))
    assert np.mean(errors) <= 0.06


@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_folds_without_errors_give_high_confidence_but_not_certainty(kind):
    logits, labels = sample_logits(9, 3, seed=0, separation=8)
    log_probabilities = SCORE_KINDS[kind](logits)
    confidence = calibrate(log_probabilities, labels).compute_probabilities(log_probabilities).amax(1)
    assert 0.85 < confidence.mean() < 0.995


def test_refit_on_more_labels_is_more_confident():
    logits, labels = sample_logits(40, 10, seed=0)
    log_probabilities = SCORE_KINDS["cosines"](logits)
    fold, refit = (calibrate(log_probabilities, labels, label_ratio=ratio) for ratio in (1, 1.5))
    assert refit.temperature < fold.temperature
    assert refit.smoothing < fold.smoothing


def test_top_probabilities_do_not_grow_with_the_class_count():
    logits, _ = sample_logits(20, 10_000, seed=0, separation=4)
    predictions = TopProbabilities.from_log_probabilities(logits.log_softmax(1))
    assert sum(values.nbytes for values in vars(predictions).values()) < 20 * 300
    expected = logits.log_softmax(1).amax(1).numpy()
    assert predictions.get_log_probability(logits.argmax(1).numpy()) == pytest.approx(expected, abs=1e-5)
