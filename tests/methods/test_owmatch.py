from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import harness
from harness.kit import simclr
from harness.training_loop.run_metadata import RunMetadata
from harness.utils.files import hash_file
from harness_methods.owmatch import (
    CosineHead,
    Objective,
    OwMatch,
    OwMatchConfig,
    SelfLabels,
    Thresholds,
    compute_sinkhorn_labels,
)
from support import generate_noise

TINY_SETTINGS = {"network": "wrn-10-1", "steps": 2, "simclr_steps": 2, "batch_size": 8}


@pytest.fixture
def task():
    torch.manual_seed(0)
    images = harness.Images.from_tensor(generate_noise(40, 8))
    return harness.Task(
        labeled=images[:10], labels=torch.arange(10) % 2, unlabeled=images[10:], num_known=2, num_outputs=4
    )


def fit_owmatch(task, **settings):
    method = OwMatch(OwMatchConfig(**TINY_SETTINGS | settings))
    with RunMetadata().activate() as metadata:
        method.fit(task)
    return method, metadata


@pytest.mark.parametrize(
    ("logits", "first_column"),
    [
        ([[1, 0], [0, 1]], [0.880797, 0.119203]),
        ([[2, 0], [1, 0]], [0.731059, 0.268941]),
        ([[3, 1], [3, 1]], [0.5, 0.5]),
        ([[10, 0], [10, 0], [10, 0], [1, 0]], [2 / 3, 2 / 3, 2 / 3, 0]),
    ],
)
def test_sinkhorn_matches_hand_computed_values(logits, first_column):
    labels = compute_sinkhorn_labels(torch.tensor(logits).float(), 0.05, 10)
    assert labels[:, 0].tolist() == pytest.approx(first_column, abs=5e-5)
    assert labels.sum(1).tolist() == pytest.approx([1] * len(logits))


def test_sinkhorn_is_stable_for_extreme_logits_at_the_smallest_epsilon():
    logits = torch.tensor([10.0, -10.0, -10.0]).repeat(1024, 1)
    logits[0] = -10
    assert compute_sinkhorn_labels(logits, 0.03, 10).sum(1).tolist() == pytest.approx([1] * 1024)


def test_queue_holds_the_latest_rows_and_is_conditioned_on_true_labels():
    batches = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))
    conditioned = batches.clone()
    conditioned[:, 0, 4] = 10
    self_labels = SelfLabels(OwMatchConfig(queue_length=6), 3, 5)
    for index, batch in enumerate(batches):
        expected = compute_sinkhorn_labels(conditioned[max(0, index - 1) : index + 1].flatten(0, 1), 0.05, 10)[-3:]
        torch.testing.assert_close(self_labels(batch, torch.tensor([4])), expected)


def test_thresholds_match_hand_computed_values():
    thresholds = Thresholds(OwMatchConfig(), 2, 4)
    assert thresholds().tolist() == [0.5] * 4
    thresholds.update(torch.tensor([[0.7, 0.1, 0.1, 0.1], [0.1, 0.1, 0.2, 0.6]]))
    assert thresholds().tolist() == pytest.approx([0.502, 0.496, 0.497, 0.501])


def test_empty_group_keeps_its_thresholds_and_all_respect_threshold_floor():
    thresholds = Thresholds(OwMatchConfig(threshold_decay=0.5), 2, 4)
    for _ in range(30):
        thresholds.update(torch.tensor([[0.7, 0.1, 0.1, 0.1]]))
    assert thresholds().tolist() == pytest.approx([0.7, 0.3, 0.5, 0.5])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("crops", "losses", "gradient", "thresholds"),
    [
        (
            0,
            [6.161793, 4.776164, 6.349469, 11.306149, 6.307105, 6.182909],
            [-0.317296, 0.140958, 0.193516, -0.017178],
            [0.3, 0.63365, 0.46661, 0.689449],
        ),
        (
            2,
            [5.385493, 5.297982, 5.709559, 5.315211, 5.801801, 6.952197],
            [-0.359506, -0.235995, 0.541159, 0.054343],
            [0.3, 0.656381, 0.631379, 0.525998],
        ),
    ],
)
def test_six_steps_match_the_reference(crops, losses, gradient, thresholds, compiled):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(5, 4, generator=generator).requires_grad_()
    objective = Objective(OwMatchConfig(queue_length=20, threshold_decay=0.7), 8, 2, 4)

    def run_step(views, labels):
        return objective(lambda view: view @ weights, *views[:3], views[3:].flatten(0, 1) if crops else None, labels)

    run_step = torch.compile(run_step, fullgraph=True, backend="eager") if compiled else run_step
    for expected in losses:
        loss = run_step(torch.randn(3 + crops, 8, 5, generator=generator), torch.tensor([0, 1, 1]))["loss"]
        assert loss.item() == pytest.approx(expected, abs=1e-5)
    assert torch.autograd.grad(loss, weights)[0][0].tolist() == pytest.approx(gradient, abs=1e-5)
    assert objective.thresholds().tolist() == pytest.approx(thresholds, abs=1e-5)


@pytest.mark.parametrize(("classes", "count"), [(10, 11_173_952), (100, 11_220_032)])
def test_published_parameter_counts(classes, count):
    network = OwMatchConfig().build(classes, generate_noise(2, 32))
    network.head = CosineHead(network.feature_width, classes)
    assert sum(parameter.numel() for parameter in network.parameters()) == count
    assert network.head(3 * network.head.weight).diag().tolist() == pytest.approx([10] * classes)


def test_epochs_count_labeled_images_and_simclr_epochs_count_all_images(task):
    _, metadata = fit_owmatch(task, steps=None, epochs=2, simclr_steps=None, simclr_epochs=1, small_crops=0)
    assert {stage: len(curves["loss"]) for stage, curves in metadata.curves.items()} == {"simclr": 5, "train": 10}


def test_shrinkage_scales_the_weights_but_not_the_pixel_statistics(task):
    networks = []
    for shrinkage in (0, 0.5):
        torch.manual_seed(0)
        networks.append(fit_owmatch(task, steps=3, learning_rate=1e-9, average_decay=0, shrinkage=shrinkage)[0].network)
    torch.testing.assert_close(networks[1].head.weight, networks[0].head.weight / 4)
    torch.testing.assert_close(networks[1].body[0].weight, networks[0].body[0].weight / 4)
    assert torch.equal(networks[1].normalize.std, networks[0].normalize.std)


def test_random_initialization_causes_a_warning(task):
    _, metadata = fit_owmatch(task, simclr_steps=0)
    assert "random weights" in metadata.warnings[0]
    assert list(metadata.curves) == ["train"]


def test_empty_pool_is_rejected(task):
    with pytest.raises(harness.InputError, match="unlabeled images"):
        fit_owmatch(replace(task, unlabeled=task.unlabeled[:0]))


def test_checkpoint_replaces_simclr_and_is_recorded(tmp_path):
    body = OwMatchConfig(**TINY_SETTINGS).build(2, generate_noise(2, 8)).body
    path = tmp_path / "start.safetensors"
    safetensors.torch.save_file({name: values.contiguous() for name, values in body.state_dict().items()}, path)
    settings = TINY_SETTINGS | {"checkpoint": path}
    [record] = harness.evaluate("owssl", "owmatch", seed=0, settings=settings, results=tmp_path / "results")
    assert record.advantages.pretrained
    assert not OwMatch().advantages.pretrained
    assert record.weights == {"start.safetensors": hash_file(path)}
    assert list(record.curves) == ["train"]
    assert str(tmp_path) not in record.model_dump_json()


def test_checkpoint_may_use_the_reference_layer_names(tmp_path):
    source, target = (OwMatchConfig().build(2, generate_noise(2, 8)) for _ in range(2))
    state = {name.replace("downsample", "shortcut"): values for name, values in source.body.state_dict().items()}
    torch.save(state | {"projector.weight": torch.ones(3)}, tmp_path / "simclr.pth.tar")
    simclr.load(target, tmp_path / "simclr.pth.tar")
    torch.testing.assert_close(target.body.state_dict(), source.body.state_dict())


@pytest.mark.parametrize(
    ("name", "write_checkpoint", "message"),
    [
        ("missing.pt", lambda path: None, "Cannot read"),
        ("missing.safetensors", lambda path: None, "Cannot read"),
        ("empty.pt", lambda path: path.touch(), "only tensors"),
        ("text.pt", lambda path: path.write_text("some notes"), "only tensors"),
        ("text.safetensors", lambda path: path.write_text("some notes"), "only tensors"),
        ("objects.pt", lambda path: torch.save({"0.weight": Path("a")}, path), "only tensors"),
        ("list.pt", lambda path: torch.save([torch.ones(1)], path), "lacks 0.weight"),
        ("other.pt", lambda path: torch.save({"0.weight": torch.ones(1)}, path), r"0.weight of shape \[16, 3, 3, 3\]"),
    ],
)
def test_invalid_checkpoint_is_rejected(task, tmp_path, name, write_checkpoint, message):
    write_checkpoint(tmp_path / name)
    with pytest.raises(harness.InputError, match=message):
        fit_owmatch(task, checkpoint=tmp_path / name)


def test_simclr_reduces_the_contrastive_loss():
    torch.manual_seed(0)
    pixels = generate_noise(32, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
    with RunMetadata().activate() as metadata:
        network = OwMatchConfig(**TINY_SETTINGS).build(2, pixels)
        simclr.pretrain(network, pixels, steps=150, batch_size=32, learning_rate=0.1, mirror=False)
    losses = torch.tensor(metadata.curves["simclr"]["loss"])
    assert losses[-10:].mean() < losses[0] - 0.3


@pytest.mark.slow
def test_quick_preset_discovers_novel_digits(tmp_path):
    [record] = harness.evaluate("owssl", "owmatch", seed=0, preset="quick", results=tmp_path)
    assert min(record.metrics["seen"], record.metrics["novel"]) > 70
