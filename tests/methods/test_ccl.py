from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import harness
from harness.training_loop.run_metadata import RunMetadata
from harness_methods import ccl
from harness_methods.ccl import CCL, CCLConfig, Priors
from support import generate_noise

AXES = torch.eye(2)


@pytest.fixture
def memory_bank():
    """Two prototypes on the axes, and two labeled views on each."""
    return ccl.build_bank(AXES, AXES.repeat(2, 1), torch.tensor([0, 1, 0, 1]))


@pytest.fixture
def task():
    torch.manual_seed(0)
    images = harness.Images.from_tensor(generate_noise(30, 8))
    labels = torch.tensor([0] * 8 + [1] * 2)
    return harness.Task(labeled=images[:10], labels=labels, unlabeled=images[10:], num_known=2, num_outputs=2)


def estimate_class_prior(task, **settings):
    """Return the estimated class prior of a run in which every pseudo-label passes the energy threshold."""
    tiny_settings = {"network": "wrn-10-1", "steps": 4, "batch_size": 8, "energy_threshold": -100, "prior_windows": 2}
    with RunMetadata().activate() as metadata:
        CCL(CCLConfig(**tiny_settings | settings)).fit(task)
    return metadata.notes["estimated_unlabeled_shares"]


def test_reliable_loss_matches_a_hand_computed_value(memory_bank):
    assert ccl.compute_reliable_loss(*memory_bank).item() == pytest.approx(0.318485, abs=1e-6)


def test_masking_entries_equals_removing_them(memory_bank):
    torch.manual_seed(0)
    embeddings = F.normalize(torch.randn(6, 2)).requires_grad_()
    soft_labels, keep_mask = torch.rand(6, 2).softmax(1), torch.tensor([True, False, False, True, True, False])
    masked = ccl.compute_reliable_loss(
        torch.cat([memory_bank[0], embeddings]), torch.cat([memory_bank[1], soft_labels * keep_mask[:, None]])
    )
    selected = ccl.compute_reliable_loss(
        torch.cat([memory_bank[0], embeddings[keep_mask]]), torch.cat([memory_bank[1], soft_labels[keep_mask]])
    )
    torch.testing.assert_close(masked, selected)
    torch.testing.assert_close(torch.autograd.grad(masked, embeddings), torch.autograd.grad(selected, embeddings))


def test_smoothed_loss_matches_hand_computed_values(memory_bank):
    views = AXES.repeat(3, 1, 1)
    assert ccl.propagate_labels(views, *memory_bank)[0, 0].tolist() == pytest.approx([0.720347, 0.279653], abs=1e-6)
    assert ccl.compute_smoothed_loss(views, *memory_bank).item() == pytest.approx(0.430233, abs=1e-6)


def test_propagation_series_equals_the_matrix_inverse(memory_bank):
    torch.manual_seed(0)
    views = F.normalize(torch.randn(3, 20, 2), dim=2).requires_grad_()
    initial_labels = ccl.propagate_labels(views.view(-1, 1, 2), *memory_bank).view(3, 20, 2)
    exact = 0.8 * torch.linalg.solve(torch.eye(20) - 0.2 * (views @ views.mT).softmax(2), initial_labels)
    series = ccl.propagate_labels(views, *memory_bank)
    torch.testing.assert_close(series, exact)
    torch.testing.assert_close(series.sum(2), torch.ones(3, 20))
    torch.testing.assert_close(*(torch.autograd.grad(labels.log().mean(), views) for labels in (series, exact)))


def test_logit_adjustment_and_fusion_match_hand_computed_values():
    priors, zeros = Priors(torch.tensor([9, 1])), torch.zeros(2, 2)
    head_losses = ccl.compute_head_losses(zeros, zeros, torch.tensor([0, 1]), priors.labeled, 2)
    assert (head_losses - torch.tensor(2.0).log()).tolist() == pytest.approx([0.012270, 4.406719], abs=1e-6)
    assert ccl.fuse_logits(zeros, zeros, priors, 2, 0.5).softmax(1)[0].tolist() == pytest.approx([0.25, 0.75])


def test_low_confidence_images_are_neither_accepted_nor_counted():
    priors, zeros = Priors(torch.tensor([9, 1])), torch.zeros(12, 2)
    outputs = zeros, zeros, AXES.repeat(6, 1), AXES
    losses = ccl.compute_ccl_losses(outputs, torch.tensor([0, 1]), torch.tensor([True, True]), priors, CCLConfig())
    assert (losses["accepted"], losses["trusted"]) == (0, 0)
    assert losses["loss"].item() == pytest.approx(0.7 * (0.693147 + 2.209495) + 0.3 * 0.318485 + 0.430233, abs=1e-5)
    assert priors.unlabeled_counts.tolist() == priors.pool_counts.tolist() == [1, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_four_steps_match_the_reference(compiled):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(5, 10, generator=generator).requires_grad_()
    config, priors = CCLConfig(pool_prior_decay=0.9, first_prior_window=1), Priors(torch.tensor([6, 3, 1]))
    labels, unlabeled = torch.tensor([0, 0, 0, 1, 1, 2]), torch.arange(6) < 4
    compute_losses = (
        torch.compile(ccl.compute_ccl_losses, fullgraph=True, backend="eager") if compiled else ccl.compute_ccl_losses
    )
    for step, expected in enumerate([35.138683, 39.653786, 42.127251, 27.475283], 1):
        standard, balanced, embeddings = (torch.randn(36, 5, generator=generator) @ weights).split([3, 3, 4], 1)
        outputs = 6 * standard, 6 * balanced, F.normalize(embeddings), F.normalize(weights[:3, 6:])
        loss = compute_losses(outputs, labels, unlabeled, priors, config)["loss"]
        assert loss.item() == pytest.approx(expected, abs=1e-4)
        if step % 2 == 0:
            priors.close_window(step // 2, config)
    gradient = [-1.358864, 1.053466, 0.305398, -0.173983, 1.466503, -1.29252, -0.028995, 0.005972, -0.006658, 0.089647]
    assert torch.autograd.grad(loss, weights)[0][0].tolist() == pytest.approx(gradient, abs=1e-5)
    assert priors.unlabeled.tolist() == pytest.approx([0.333323, 0.476170, 0.190507], abs=1e-5)
    assert priors.pool.tolist() == pytest.approx([0.551074, 0.334484, 0.114441], abs=1e-5)


@pytest.mark.parametrize(("classes", "count"), [(10, 1_568_484), (100, 1_591_704)])
def test_published_parameter_counts(classes, count):
    network = ccl.Branches(CCLConfig().build(classes, generate_noise(2, 32)), classes)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.mark.parametrize(("dataset", "first_update"), [("cifar10", 11_000), ("cifar100", 3_500)])
def test_paper_preset_has_the_published_prior_schedule(dataset, first_update):
    config = CCLConfig(**CCL.preset_settings("paper", "ltssl", dataset))
    assert config.steps // config.prior_windows == 500
    assert config.first_prior_window * 500 == first_update


def test_priors_are_constant_before_first_prior_window(task):
    assert estimate_class_prior(task, first_prior_window=3) == [0.5, 0.5]
    assert estimate_class_prior(task, first_prior_window=2) != [0.5, 0.5]


def test_labeled_images_in_the_pool_do_not_count_as_unlabeled(task):
    labeled_only_task = replace(task, unlabeled=task.unlabeled[:0])
    assert estimate_class_prior(labeled_only_task, first_prior_window=1) == [0.5, 0.5]
    with pytest.raises(harness.InputError, match="count=0"):
        estimate_class_prior(labeled_only_task, labeled_in_pool=False)


def test_single_class_is_rejected(task):
    with pytest.raises(harness.InputError, match="at least two"):
        estimate_class_prior(replace(task, labels=task.labels * 0, num_known=1, num_outputs=1))


@pytest.mark.slow
def test_quick_preset_learns_the_tail_classes_of_digits(tmp_path):
    [record] = harness.evaluate("ltssl", "ccl", seed=0, preset="quick", results=tmp_path)
    assert min(record.metrics["accuracy"], record.metrics["tail"]) > 70
