import math
from dataclasses import replace

import open_clip
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import harness
import tiny_clip
from harness.kit import clip
from harness.utils import hardware
from harness_methods import finessl
from harness_methods.finessl import FineSSL, FineSSLConfig, LearningStatus
from support import generate_noise

TINY_SETTINGS = {"epochs": 2, "epoch_steps": 4, "batch_size": 4, "unlabeled_ratio": 2, "prompt_tokens": 3}
TASK = replace(
    tiny_clip.create_task(labels=(0, 1, 2, 1, 0, 2)), unlabeled=tiny_clip.generate_images(14, seed=2), mirror=True
)


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr(hardware, "compute_dtype", lambda device: torch.float32)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return tiny_clip.write_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


def fit_finessl(task=TASK, **settings):
    return tiny_clip.fit_tiny_method(FineSSL, task, **TINY_SETTINGS | settings)


@pytest.mark.parametrize(
    ("blocks", "losses", "last_gradients", "logits"),
    [
        (
            None,
            [7.68093, 14.55263, 12.48617, 9.56341, 7.97317, 28.02794, 12.94177, 8.962],
            [3.27585, 11.02242, 0.15731],
            [1.27631, -5.38265, -4.30324, 1.71857, -4.43687, -3.69052],
        ),
        (
            2,
            [8.47149, 14.70228, 10.75794, 10.29234, 4.22473, 16.42323, 19.56882, 25.33729],
            [9.17522, 33.44809, 0.02054],
            [-1.19116, -0.68536, 0.66409, 0.05404, -0.97878, 2.55109],
        ),
    ],
)
def test_two_epochs_match_the_reference(weights_path, blocks, losses, last_gradients, logits):
    """The values are those of Gank0078/FineSSL's trainer in fp32, from the same weights and views."""
    with tiny_clip.record_gradients() as step_gradients:
        method, metadata = fit_finessl(
            backbone=f"tiny-clip:{weights_path}", prompted_blocks=blocks, learning_rate=0.003
        )
    assert metadata.curves["train"]["loss"] == pytest.approx(losses, rel=1e-3)
    assert [float(gradient.norm()) for gradient in step_gradients[-1]] == pytest.approx(last_gradients, abs=1e-3)
    assert method.predict(tiny_clip.generate_images(2, seed=1)).flatten().tolist() == pytest.approx(logits, abs=1e-3)


def test_margins_follow_each_images_latest_confident_pseudo_label():
    learning_status = LearningStatus(pool_size=6, num_classes=3)
    assert not learning_status.compute_margins().any()
    learning_status.update(
        torch.arange(5), torch.tensor([0, 0, 1, 1, 2]), torch.tensor([True, True, True, True, False])
    )
    learning_status.update(torch.tensor([0, 3]), torch.tensor([2, 0]), torch.tensor([False, True]))
    # Counts of 3, 1 and 0.
    assert learning_status.compute_margins().tolist() == pytest.approx([0, 0.5, 1])
    learning_status.update(torch.tensor([5]), torch.tensor([2]), torch.tensor([True]))
    assert learning_status.compute_margins().tolist() == pytest.approx([0, 1 / 3, 1 / 3])
    learning_status.reset()
    assert not learning_status.compute_margins().any()


def test_losses_match_hand_computed_values():
    margins = torch.tensor([0, math.log(3)])
    losses = finessl.compute_margin_loss(torch.zeros(2, 2), torch.arange(2), margins)
    assert losses.tolist() == pytest.approx([math.log(2), math.log(4)])
    smoothed = finessl.compute_smoothed_loss(torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([0]), smoothing=0.5)
    assert smoothed.item() == pytest.approx(1.5 * math.log(2))


def test_unconfident_pool_trains_only_the_main_head():
    strong, index = torch.zeros(2, 2, 2, requires_grad=True), torch.tensor([0])
    uniform_logits = torch.zeros(2, 1, 2)
    losses = finessl.compute_finessl_losses(
        uniform_logits, index, uniform_logits, strong, index, LearningStatus(1, 2), FineSSLConfig()
    )
    losses["loss"].backward()
    assert losses["loss"].item() == pytest.approx((1 + 3 * 0.5 + 1) * math.log(2))
    assert [bool(head.any()) for head in strong.grad] == [True, False]


@pytest.mark.parametrize(("size", "blocks"), [(32, 3), (16, 1), (48, 2)])
def test_deep_prompted_tower_matches_open_clip(weights_path, size, blocks):
    reference = open_clip.create_model("tiny-clip", str(weights_path), force_image_size=size).eval().visual
    torch.manual_seed(0)
    inputs, prompts = torch.randn(2, 3, size, size), torch.randn(blocks, 5, 48, requires_grad=True)
    tokens = reference._embeds(inputs)
    for block, rows in zip(reference.transformer.resblocks, [*[prompts[0, :0]] * (3 - blocks), *prompts], strict=True):
        tokens = block(torch.cat([tokens, rows.expand(2, -1, -1)], 1))[:, : tokens.shape[1]]
    actual = clip.load(f"tiny-clip:{weights_path}", "cpu").image_tower.pool_with_deep_prompts(inputs, prompts)
    gradients = [torch.autograd.grad(pooled.square().sum(), prompts)[0] for pooled in (actual, tokens[:, 0])]
    torch.testing.assert_close(actual, tokens[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mirror", [False, True])
def test_weak_views_cover_all_crops_of_the_pillow_padded_image(mirror):
    pixels = generate_noise(1, 8)
    image = T.Compose([T.Resize(18), T.Pad(2, padding_mode="reflect"), T.PILToTensor()])
    padded = image(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()))
    crops = padded.unfold(1, 16, 1).unfold(2, 16, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
    crops = torch.cat([crops, crops.flip(3)]) if mirror else crops
    torch.manual_seed(0)
    views = finessl.make_weak_view(pixels.repeat(1500, 1, 1, 1), 16, mirror)
    distances, nearest = torch.cdist(views.flatten(1).float(), crops.flatten(1).float(), p=math.inf).min(1)
    assert distances.max() <= 2
    assert len(nearest.unique()) == len(crops)


def test_cutout_is_17_pixels_at_image_size_224():
    torch.manual_seed(0)
    views = finessl.make_strong_view(torch.zeros(8, 3, 32, 32, dtype=torch.uint8), 224, mirror=True)
    assert (views[:, 0] == 127).sum((1, 2)).max() == 17**2


def test_warm_start_initializes_the_head_from_labeled_features(weights_path):
    task = replace(tiny_clip.create_task(labels=(0, 1, 2)), num_outputs=3)
    method = fit_finessl(task, backbone=f"tiny-clip:{weights_path}", warm_start=True, learning_rate=1e-9)[0]
    torch.testing.assert_close(method.predict(task.labeled).diagonal(), torch.full([3], 1 / 0.07))


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (TASK, {"prompted_blocks": 4}, "has 3 blocks"),
        (TASK, {"image_size": 20}, "patches of 8 pixels"),
        (TASK, {"backbone": "tiny-clip-resnet:random"}, "vision transformer"),
        (tiny_clip.create_task(labels=(0, 0)), {}, "at least two"),
    ],
)
def test_invalid_settings_and_tasks_are_rejected(task, settings, message):
    with pytest.raises(harness.InputError, match=message):
        fit_finessl(task, **settings)


def test_paper_preset_has_the_published_hyperparameters():
    config = FineSSL.Config(**FineSSL.preset_settings("paper", "ssl", "cifar10"))
    assert (config.epochs, config.epoch_steps, config.batch_size, config.prompt_tokens) == (30, 500, 32, 50)
    assert (config.image_size, config.prompted_blocks, config.warm_start) == (None, None, False)
