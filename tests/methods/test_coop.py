from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import harness
import tiny_clip
from harness.kit import clip
from harness.utils import hardware
from harness_methods.coop import Config, CoOp, get_default_epochs, sample_round_robin
from tiny_clip import fit_tiny_method


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)


def build_schedule(label_count, epochs, **settings):
    return clip.Schedule.of(Config(**settings), tiny_clip.create_task([0] * label_count, size=2), epochs)


def test_five_epochs_match_the_reference(tmp_path):
    """The values are those of KaiyangZhou/CoOp's trainer in fp32, from the same weights, context and batches."""
    backbone = f"tiny-clip:{tiny_clip.write_weights(tmp_path / 'tiny.safetensors')}"
    with tiny_clip.record_gradients() as step_gradients:
        method, metadata = fit_tiny_method(CoOp, tiny_clip.create_task(), backbone=backbone, epochs=5, smallest_crop=1)
    assert metadata.curves["train"]["loss"] == pytest.approx([1.34464, 1.34456, 1.31544, 1.27896, 1.24659], abs=6e-4)
    norms = [float(gradient.norm()) for [gradient] in step_gradients]
    assert norms == pytest.approx([2.78215, 2.78200, 2.72903, 2.66531, 2.61233], abs=1e-4)
    expected = torch.tensor([[2.6351, 2.9027, 2.9984, 3.6942, 2.4835], [0.1599, 0.4012, 0.3928, 1.7957, -0.1595]])
    torch.testing.assert_close(method.predict(tiny_clip.generate_images(2, seed=1)), expected, atol=2e-4, rtol=0)


def test_loss_matches_a_hand_computed_value(monkeypatch):
    model, cosines = clip.load("tiny-clip:random", "cpu"), torch.tensor([0.30, 0.28, 0.25])
    monkeypatch.setattr(model, "scale", 100.0)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model.logits(torch.tensor([[1.0, 0.0]]), torch.stack([cosines, (1 - cosines**2).sqrt()], 1))
    assert logits.softmax(1)[0].tolist() == pytest.approx([0.8756, 0.1185, 0.0059], abs=1e-4)
    assert float(F.cross_entropy(logits, torch.tensor([1]))) == pytest.approx(2.1328, abs=1e-4)


def test_schedule_has_the_published_learning_rates_and_step_counts():
    schedule = build_schedule(250, 50)
    learning_rates = [
        0.002 * schedule.rate_factor(7 * epoch + step_offset) for step_offset in (0, 6) for epoch in (0, 1, 26, 49)
    ]
    assert learning_rates == pytest.approx([1e-5, 0.002, 0.001, 7.885e-6] * 2, rel=1e-3)
    assert [build_schedule(label_count, 1).steps for label_count in (20, 40, 250)] == [1, 1, 7]
    assert [len(build_schedule(label_count, 1).batches[0]) for label_count in (20, 40)] == [20, 32]
    assert [
        build_schedule(label_count, get_default_epochs(label_count, 10)).steps for label_count in (40, 250, 4000)
    ] == [100, 1400, 25_000]


@pytest.mark.parametrize(("max_steps", "steps", "epochs"), [(120, 120, 50), (7, 7, 7), (1000, 350, 50)])
def test_max_steps_compresses_the_whole_schedule(max_steps, steps, epochs):
    schedule = build_schedule(250, 50, max_steps=max_steps)
    assert schedule.steps == steps
    assert [schedule.epoch(step) for step in range(steps) if schedule.ends_epoch(step)] == list(range(epochs))


def test_word_embedding_context_gives_zero_shot_features():
    model = clip.load("tiny-clip:random", "cpu")
    text = model.text_tower
    features = text(text.pack(clip.name_texts(tiny_clip.CLASS_NAMES), 4), text.word_embeddings("a photo of a")[None])
    torch.testing.assert_close(F.normalize(features), model.text_features(tiny_clip.create_task().prompts))


def test_training_changes_only_the_context_and_ignores_novel_names():
    model = clip.load("tiny-clip:random", "cpu")
    weights = [weight for tower in (model.image_tower, model.text_tower) for weight in tower.parameters()]
    original_weights = [weight.clone() for weight in weights]
    method = fit_tiny_method(CoOp, tiny_clip.create_task(), epochs=3)[0]
    assert all(torch.equal(new, old) for new, old in zip(weights, original_weights, strict=True))
    assert torch.equal(
        fit_tiny_method(CoOp, tiny_clip.create_task(names=tiny_clip.CLASS_NAMES[:3]), epochs=3)[0].context,
        method.context,
    )
    assert not torch.equal(fit_tiny_method(CoOp, tiny_clip.create_task(), epochs=1)[0].context, method.context)


def test_cached_uncropped_views_train_like_uncached_views():
    settings = {"epochs": 4, "smallest_crop": 1}
    cached_method = fit_tiny_method(CoOp, tiny_clip.create_task(), cached_views=8, **settings)[0]
    torch.testing.assert_close(
        cached_method.context, fit_tiny_method(CoOp, tiny_clip.create_task(), **settings)[0].context
    )


def test_quick_on_user_images_encodes_no_views_and_trains_like_uncropped_ones(monkeypatch):
    task = replace(tiny_clip.create_task(), mirror=False)
    # One batch holds all views, because sampling crops changes the random order of batches.
    settings = CoOp.preset_settings("quick", "ssl", "folder") | {"max_steps": 4, "cached_views": 16, "batch_size": 16}
    expected = fit_tiny_method(CoOp, task, **settings | {"augment": True, "smallest_crop": 1})[0].class_features
    monkeypatch.setattr(clip.Clip, "view_features", lambda *_: pytest.fail("Views were encoded."))
    torch.testing.assert_close(fit_tiny_method(CoOp, task, **settings)[0].class_features, expected)


def test_small_view_cache_covers_every_class_and_records_labels_used():
    labels = [0] * 9 + [1] * 2 + [2] * 4
    indices = sample_round_robin(torch.tensor(labels), 8)
    assert len(indices.unique()) == 8
    assert torch.tensor(labels)[indices].bincount().tolist() == [3, 2, 3]
    assert sample_round_robin(torch.tensor(labels), 30).bincount().tolist() == [2] * 15
    assert fit_tiny_method(CoOp, tiny_clip.create_task(labels), cached_views=8, epochs=2)[1].notes == {"labels_used": 8}


@pytest.mark.parametrize("mirror", [False, True])
def test_views_are_mirrored_only_if_task_mirror_is_set(mirror):
    torch.manual_seed(0)
    task = replace(tiny_clip.create_task(), mirror=mirror)
    views = clip.Views(task, Config(smallest_crop=1), 32)(torch.zeros(20, dtype=torch.int64))
    assert all(torch.equal(view, task.labeled[0]) for view in views) != mirror


@pytest.mark.parametrize("preset", ["paper", "short", "quick"])
def test_long_tailed_labels_are_balanced(preset):
    settings = {**CoOp.preset_settings(preset, "ltssl", "digits"), "max_steps": 2}
    assert fit_tiny_method(CoOp, tiny_clip.create_task([0] * 5 + [1] * 2), **settings)[1].notes == {"labels_used": 4}


def test_resnet_is_supported_and_a_nonstandard_text_tower_is_rejected():
    method = fit_tiny_method(CoOp, tiny_clip.create_task(), backbone="tiny-clip-resnet:random", epochs=2)[0]
    assert method.predict(tiny_clip.generate_images(2)).shape == (2, 5)
    with pytest.raises(harness.InputError, match="tiny-clip-unusual:random has another kind of text tower"):
        fit_tiny_method(CoOp, tiny_clip.create_task(), backbone="tiny-clip-unusual:random")
