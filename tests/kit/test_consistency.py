"""The inputs that `ConsistencyMethod` passes to a subclass's loss module."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness
from harness.kit import consistency
from harness.training_loop.run_metadata import RunMetadata
from support import SimulatedInterrupt, generate_noise, interrupt_training, record_predictions

SETTINGS = {"network": "wrn-10-1", "steps": 4, "batch_size": 2, "unlabeled_ratio": 3, "image_size": 8}


class CountingLoss(nn.Module):
    """Depends on a parameter, a buffer and every field of the batch."""

    def __init__(self, pool_size, feature_dim):
        super().__init__()
        self.projector = nn.Linear(feature_dim, 2)
        self.register_buffer("visit_counts", torch.zeros(pool_size))

    def forward(self, batch):
        self.visit_counts.index_add_(0, batch.indices, torch.ones_like(batch.indices, dtype=torch.float32))
        weights = batch.progress * self.visit_counts.sum() / 100 * self.visit_counts[batch.indices]
        losses = consistency.compute_pseudo_label_losses(batch, batch.teacher_logits.softmax(1), weights)
        distance = F.mse_loss(self.projector(batch.strong_features), self.projector(batch.weak_features))
        return losses | {"loss": losses["loss"] + distance}


class CountingMatch(consistency.ConsistencyMethod):
    name = "counting_match"
    uses_teacher = True

    def build_loss(self, task, pool_size, feature_dim):
        return CountingLoss(pool_size, feature_dim)


def test_loss_receives_features_indices_progress_and_teacher_logits(monkeypatch):
    batches, weights, forward = [], [], CountingLoss.forward

    def record_batch(self, batch):
        batches.append(batch)
        weights.append(self.projector.weight.detach().clone())
        return forward(self, batch)

    monkeypatch.setattr(CountingLoss, "forward", record_batch)
    images = harness.Images.from_tensor(generate_noise(12, 8))
    task = harness.Task(labeled=images[:2], labels=torch.arange(2), unlabeled=images[2:], num_known=2, num_outputs=3)
    with RunMetadata().activate():
        CountingMatch(CountingMatch.Config(**SETTINGS)).fit(task)

    assert [float(batch.progress) for batch in batches] == [0, 0.25, 0.5, 0.75]
    assert torch.cat([batch.indices for batch in batches[:2]]).sort().values.tolist() == list(range(12))
    first = batches[0]
    assert (first.labeled_logits.shape, first.labeled_features.shape) == ((2, 3), (2, 64))
    assert first.weak_logits.shape == first.strong_logits.shape == first.teacher_logits.shape == (6, 3)
    assert (first.strong_features.requires_grad, first.teacher_logits.requires_grad) == (True, False)
    assert not torch.equal(weights[0], weights[-1]), "expected the loss module's parameters to be trained"


def test_loss_buffers_and_parameters_are_checkpointed(tmp_path, monkeypatch):
    calls = record_predictions(CountingMatch, monkeypatch)
    options = {"seed": 0, "settings": SETTINGS, "device": "cpu"}
    harness.evaluate("ssl", CountingMatch, results=tmp_path / "uninterrupted", **options)
    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ssl", CountingMatch, results=tmp_path / "resumed", checkpoint_seconds=0, **options)
    with interrupt_training("train", at=0):
        harness.evaluate("ssl", CountingMatch, results=tmp_path / "resumed", **options)
    assert torch.equal(calls[0][1], calls[-1][1])


@pytest.mark.parametrize("overrides", [{}, {"backbone": "tiny-clip:random"}])
@pytest.mark.parametrize("preset", ["quick", "short", "paper"])
def test_inherited_presets_name_only_the_base_settings(preset, overrides):
    for dataset in ("imagenet", "cifar100", "digits", "folder"):
        settings = CountingMatch.resolve_preset(preset, "ssl", dataset, overrides)
        assert settings.keys() <= consistency.ConsistencyConfig.model_fields.keys()
