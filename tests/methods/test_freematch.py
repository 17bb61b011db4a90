import math

import pytest
import torch

import harness
from harness_methods.freematch import FreeMatch, FreeMatchConfig, FreeMatchLoss, Thresholds, compute_fairness_loss
from support import build_consistency_batch


def test_six_steps_match_the_reference():
    """The values are those of `train_step` in microsoft/Semi-supervised-learning, on the same logits."""
    generator = torch.Generator().manual_seed(0)
    loss = FreeMatchLoss(FreeMatchConfig(fairness_weight=0.5, threshold_decay=0.5), 4)
    weight, thresholds = torch.randn(5, 4, generator=generator).requires_grad_(), loss.thresholds
    steps = []
    for _ in range(6):
        labeled, weak, strong = (torch.randn(15, 5, generator=generator) @ weight).split([3, 6, 6])
        steps.append(loss(build_consistency_batch(labeled, torch.arange(3), weak, strong)))
    steps[-1]["loss"].backward()
    for actual, expected in [
        ([step["loss"].item() for step in steps], [-3.618454, -2.25551, 4.048128, 0.473602, -4.100241, -4.473093]),
        ([6 * step["accepted"].item() for step in steps], [6, 4, 5, 6, 3, 3]),
        (weight.grad[0].tolist(), [-0.445604, -0.081371, 0.132919, 0.394056]),
        (thresholds.confidence.item(), 0.639173),
        (thresholds.probabilities.tolist(), [0.150153, 0.325791, 0.231143, 0.292913]),
        (thresholds.histogram.tolist(), [0.110677, 0.410156, 0.246094, 0.233073]),
    ]:
        assert actual == pytest.approx(expected, abs=1e-5)


def test_less_confident_class_gets_a_lower_threshold():
    thresholds = Thresholds(2, decay=0.5)
    thresholds.update(torch.tensor([[0.9, 0.1], [0.7, 0.3]]))
    assert thresholds.compute_class_thresholds().tolist() == pytest.approx([0.65, 0.35])
    assert thresholds.histogram.tolist() == [0.75, 0.25]


def test_fairness_loss_matches_a_hand_computed_value():
    strong = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.01, 0.99]]).log()
    # The accepted probabilities and their argmax counts both sum to (2, 1), so the normalized ratio is uniform.
    loss = compute_fairness_loss(strong, torch.tensor([True, True, True, False]), Thresholds(2, 0.5))
    assert loss.item() == pytest.approx(math.log(0.5))


def test_fairness_loss_and_gradient_are_zero_without_accepted_images():
    strong = torch.tensor([[1.0, 0.0], [0.0, 2.0]], requires_grad=True)
    loss = compute_fairness_loss(strong, torch.tensor([False, False]), Thresholds(2, 0.5))
    loss.backward()
    assert loss == 0
    assert not strong.grad.any()


def test_paper_preset_has_the_published_hyperparameters():
    config = FreeMatch.Config(**FreeMatch.preset_settings("paper", "ssl", "cifar100"))
    assert (config.network, config.weight_decay, config.steps, config.unlabeled_ratio) == ("wrn-28-8", 1e-3, 2**20, 7)
    assert (config.threshold_decay, config.fairness_weight, config.unlabeled_weight) == (0.999, 0.01, 1)


def test_fixed_threshold_is_rejected(tmp_path):
    with pytest.raises(harness.InputError, match="threshold"):
        harness.evaluate("ssl", "freematch", settings={"threshold": 0.9}, results=tmp_path)


def test_short_run_learns_digits_and_raises_the_threshold(tmp_path):
    settings = {"steps": 120, "image_size": 8, "unlabeled_ratio": 1}
    [record] = harness.evaluate("ssl", "freematch", seed=0, settings=settings, results=tmp_path)
    assert record.metrics["accuracy"] > 40
    assert record.curves["train"]["threshold"][-1] > 2 * record.curves["train"]["threshold"][0]
