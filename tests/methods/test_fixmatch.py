import pytest
import torch

import harness
from harness.runner.configured_method import configure_methods
from harness.runner.execution import run_method
from harness_methods.fixmatch import FixMatch, FixMatchConfig, FixMatchLoss
from support import build_consistency_batch, generate_noise


def compute_losses(weak):
    labeled, strong = torch.tensor([[0.75, 0.25]]).log(), torch.tensor([[0.5, 0.5], [0.1, 0.9]]).log()
    return FixMatchLoss(FixMatchConfig())(
        build_consistency_batch(labeled, torch.tensor([0]), weak, strong.requires_grad_())
    )


def test_loss_matches_hand_computed_values():
    weak = torch.tensor([[0.96, 0.04], [0.6, 0.4]]).log().requires_grad_()
    result = compute_losses(weak)
    assert {name: value.item() for name, value in result.items()} == pytest.approx(
        {"loss": 0.634256, "unlabeled_loss": 0.346574, "accepted": 0.5}, abs=1e-6
    )
    result["loss"].backward()
    assert not weak.grad.any()


def test_unlabeled_loss_is_zero_without_confident_images():
    assert compute_losses(torch.zeros(2, 2))["unlabeled_loss"] == 0


def test_paper_preset_has_the_published_hyperparameters():
    config = FixMatch.Config(**FixMatch.preset_settings("paper", "ssl", "cifar100"))
    assert (config.network, config.weight_decay, config.steps) == ("wrn-28-8", 1e-3, 2**20)
    assert (config.batch_size, config.unlabeled_ratio, config.threshold, config.short_run) == (64, 7, 0.95, False)


def test_short_run_learns_digits(tmp_path):
    settings = {"steps": 120, "image_size": 8, "unlabeled_ratio": 1}
    for record in harness.evaluate("ssl", ["fixmatch", "supervised"], seed=0, settings=settings, results=tmp_path):
        assert record.metrics["accuracy"] > 40


@pytest.mark.slow
def test_pool_improves_accuracy_on_digits(tmp_path):
    records = harness.evaluate("ssl", ["fixmatch", "supervised"], results=tmp_path)
    with_pool, without_pool = torch.tensor([record.metrics["accuracy"] for record in records]).view(2, 3).mean(1)
    assert with_pool >= max(90, without_pool + 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fixmatch", "supervised"])
@pytest.mark.parametrize(("dataset", "size"), [("cifar10", 32), ("cifar100", 32), ("stl10", 96), ("imagenet", 224)])
def test_paper_presets_run_a_step(name, dataset, size, monkeypatch):
    monkeypatch.setenv("HARNESS_COMPILE", "never")
    benchmark = harness.Benchmark(name="any", protocol="ssl", data=dataset)
    [configured_method] = configure_methods([name], "paper", {"batch_size": 1 + (name == "supervised")}, benchmark)
    images = harness.Images.from_tensor(generate_noise(4, size))
    task = harness.Task(labeled=images[:2], labels=torch.arange(2), unlabeled=images[2:], num_known=2, num_outputs=2)
    result = run_method(configured_method, task, {"test": images}, step_limit=2)
    assert torch.from_numpy(result.scores["test"]).isfinite().all()
    assert result.metadata.curves["train"]["loss"][0] > 0
    assert not result.metadata.warnings
