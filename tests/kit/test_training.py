import threading

import pytest
import torch
from torch import nn

import harness
from harness.kit import training
from harness.utils import hardware
from support import generate_noise

CPU = torch.device("cpu")


@pytest.mark.parametrize(("count", "batch_size"), [(10, 4), (3, 8), (1000, 7), (1, 1)])
def test_batches_cover_shuffled_epochs(count, batch_size):
    batches = training.Batches(count, batch_size, CPU)
    indices = torch.cat([batches[step] for step in range(300)])
    epochs = indices[: len(indices) // count * count].view(-1, count)
    assert len(indices) == 300 * batch_size
    assert (epochs.sort().values == torch.arange(count)).all()
    assert count == 1 or len(epochs.unique(dim=0)) > 1
    assert torch.equal(batches[5], indices[5 * batch_size : 6 * batch_size]), (
        "expected a batch to depend only on its step index"
    )


@pytest.mark.parametrize(("count", "steps", "size"), [(20, 1, 20), (40, 1, 32), (250, 7, 32)])
def test_epochs_drop_the_last_partial_batch(count, steps, size):
    batches = training.Batches(count, 32, CPU, drop_last=True)
    assert batches.steps_per_epoch == steps
    for epoch in (0, 1, 70):
        assert len(torch.cat([batches[epoch * steps + step] for step in range(steps)]).unique()) == steps * size


@pytest.fixture
def streamed_pixels(monkeypatch):
    """Labeled-then-pool pixels of two sources that do not fit on the device, and the same pixels as a tensor."""
    images = harness.Images.from_tensor(generate_noise(5, 4)) + harness.Images.from_tensor(
        generate_noise(30, 6, seed=1)
    )
    monkeypatch.setattr(hardware, "RESIDENT_CPU_BYTES", 0)
    return images.at(8), images.pixels(8)


def test_batch_loader_equals_indexing_at_any_step(streamed_pixels):
    labeled, pool = training.Batches(5, 3, CPU), training.Batches(30, 7, CPU, start=5)
    assert torch.cat([pool[step] for step in range(30)]).unique().tolist() == list(range(5, 35))
    for pixels in streamed_pixels:
        loader = training.BatchLoader(pixels, labeled, pool)
        for step in (*range(70), 69, 3, 500):
            assert torch.equal(loader[step], streamed_pixels[1][torch.cat([labeled[step], pool[step]])])


def test_batch_loader_reads_later_steps_in_background_threads(streamed_pixels, monkeypatch):
    pixels, batches = streamed_pixels[0], training.Batches(35, 7, CPU)
    read_batch, threads, next_step_was_read = type(pixels).read_batch, set(), threading.Event()

    def record_read(self, indices):
        threads.add(threading.current_thread())
        if torch.equal(indices, next_indices):
            next_step_was_read.set()
        return read_batch(self, indices)

    next_indices = batches[1]
    monkeypatch.setattr(type(pixels), "read_batch", record_read)
    loader = training.BatchLoader(pixels, batches)
    loader[0]
    assert next_step_was_read.wait(timeout=120)
    assert threading.main_thread() not in threads


def test_batch_loader_raises_a_read_error_in_the_training_loop(streamed_pixels, monkeypatch):
    def fail_to_read(self, indices):
        raise harness.InputError("1.jpg is missing")

    monkeypatch.setattr(type(streamed_pixels[0]), "read_batch", fail_to_read)
    with pytest.raises(harness.InputError, match="is missing"):
        training.BatchLoader(streamed_pixels[0], training.Batches(35, 7, CPU))[0]


@pytest.mark.parametrize(
    ("options", "weight", "mean"), [({}, 1.1, 2), ({"warmup": True}, 1.9, 2), ({"average_buffers": True}, 1.1, 0.2)]
)
def test_ema_update_matches_hand_computed_values(options, weight, mean):
    network = nn.BatchNorm1d(1)
    ema = training.Average(network, 0.9, **options)
    nn.init.constant_(network.weight, 2)
    network.running_mean.fill_(2)
    ema.update()
    assert (ema.network.weight.item(), ema.network.running_mean.item()) == pytest.approx((weight, mean))


def test_descent_scales_the_learning_rate_and_decays_only_matrices():
    layer = nn.Linear(1, 1)
    nn.init.ones_(layer.weight)
    nn.init.ones_(layer.bias)
    optimizer = torch.optim.SGD(training.decay_groups(layer.parameters(), 0.5), lr=0.2)
    train_step = training.Descent(lambda x: {"loss": x * (layer.weight + layer.bias).sum()}, optimizer)
    assert train_step(torch.tensor(3.0), rate_factor=0.5)["loss"] == 6
    assert (layer.weight.item(), layer.bias.item()) == pytest.approx((1 - 0.1 * 3.5, 1 - 0.1 * 3))


def test_balanced_truncates_every_class_to_the_smallest_count():
    images = harness.Images.from_tensor(generate_noise(6, 4))
    labels = torch.tensor([0, 0, 1, 0, 0, 1])
    task = training.balanced(
        harness.Task(labeled=images, labels=labels, unlabeled=images[:0], num_known=2, num_outputs=2)
    )
    assert task.labels.tolist() == [0, 0, 1, 1]
    assert torch.equal(task.labeled.pixels(), images.pixels()[[0, 1, 2, 5]])
