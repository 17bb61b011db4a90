"""DWD's stages, and end-to-end runs."""

import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import harness
from harness.kit.networks import Classifier
from harness.training_loop.run_metadata import RunMetadata
from harness_methods.dwd import DWD, picture, spaces
from harness_methods.dwd.diffusion import compute_signal_fraction
from harness_methods.dwd.redrawing import redraw_pool
from harness_methods.fixmatch import FixMatch
from support import SimulatedInterrupt, generate_noise, interrupt_training, record_predictions

TINY_SETTINGS = tomllib.loads((Path(__file__).parents[1] / "tiny_settings" / "dwd.toml").read_text())
PRIMARY_COLOR_PIXELS = 255 * torch.eye(3, dtype=torch.uint8).view(3, 3, 1, 1).expand(3, 3, 8, 8)


def build_tiny_config(**overrides):
    return DWD.Config(**DWD.preset_settings("quick", "ossl", "digits") | TINY_SETTINGS | overrides)


def create_task(labeled, pool, **task_fields):
    """Create a task with one class per labeled image."""
    torch.manual_seed(0)
    return harness.Task(
        labeled=harness.Images.from_tensor(labeled),
        labels=torch.arange(len(labeled)),
        unlabeled=harness.Images.from_tensor(pool),
        **{"num_known": len(labeled), "num_outputs": len(labeled)} | task_fields,
    )


class ExactDenoiser:
    """The optimal denoiser for classes that consist of one image each."""

    def __init__(self, images):
        self.latents = spaces.to_signed(images)

    def predict_guided(self, latents, times, classes, guidance):
        signal_fraction = compute_signal_fraction(times).view(-1, 1, 1, 1)
        return (latents - signal_fraction.sqrt() * self.latents[classes]) / (1 - signal_fraction).sqrt()


@pytest.mark.parametrize("rule", ["nearest", "random"])
def test_each_image_is_redrawn_as_its_target(rule):
    colors = torch.tensor([2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2])
    task = create_task(PRIMARY_COLOR_PIXELS, PRIMARY_COLOR_PIXELS[colors] // 4 * 3 + generate_noise(12, 8) // 8)
    config = build_tiny_config(autoencoder_steps=0, targets=rule, redraw_limit=11)
    redrawn, targets = redraw_pool(
        config, task, spaces.build_space(config, task, 8), ExactDenoiser(PRIMARY_COLOR_PIXELS)
    )
    assert torch.equal(targets, colors[:11]) == (rule == "nearest")
    assert targets.unique().tolist() == [0, 1, 2]
    assert (redrawn.pixels().float() - PRIMARY_COLOR_PIXELS[targets]).abs().mean() < 2


@pytest.mark.parametrize("mirror", [False, True])
def test_cached_latents_are_the_scaled_encodings_of_images_and_their_mirrors(mirror, monkeypatch):
    monkeypatch.setattr("harness.utils.hardware.compute_dtype", lambda device: torch.float32)
    torch.manual_seed(0)
    pixels, autoencoder = generate_noise(32, 8), spaces.build_autoencoder(build_tiny_config())
    # Make the posterior's variance negligible, so that a sample equals its mean.
    autoencoder.quant_conv.bias.data[3:] = -30
    space = spaces.LatentSpace(autoencoder, harness.Images.from_tensor(pixels), 8, mirror=mirror)
    unmirrored, mirrored = (autoencoder.encode(view / 127.5 - 1).latent_dist.mean for view in (pixels, pixels.flip(3)))
    latents = space.latents(torch.arange(32), mirror=mirror)
    is_unmirrored, is_mirrored = (
        (latents - encoding / unmirrored.std()).abs().amax((1, 2, 3)) < 1e-3 for encoding in (unmirrored, mirrored)
    )
    assert (is_unmirrored ^ is_mirrored).all()
    assert is_unmirrored.any()
    assert is_mirrored.any() == mirror
    decoded = spaces.to_pixels(autoencoder.decode(unmirrored).sample)
    torch.testing.assert_close(space.decode(unmirrored / unmirrored.std()), decoded, atol=1, rtol=0)


def test_picture_puts_each_pair_in_the_row_of_its_target():
    task, redrawn = create_task(PRIMARY_COLOR_PIXELS, generate_noise(3, 8)), generate_noise(3, 8, seed=1)
    rendered = picture.render_redrawn_pairs(task, harness.Images.from_tensor(redrawn), torch.tensor([2, 0, 2]))
    tile, gap = picture.TILE, picture.GAP
    rows = [row[:, gap : -gap : tile // 8] for row in rendered.chunk(3, 1)]
    for label, source in [(0, 1), (2, 0)]:
        assert torch.equal(rows[label][..., gap : gap + tile : tile // 8], PRIMARY_COLOR_PIXELS[label])
        pair = rows[label][..., tile + 4 * gap :: tile // 8][..., :16]
        assert torch.equal(pair, torch.cat([task.unlabeled[source], redrawn[source]], 2))
    assert (rows[1][..., tile + 2 * gap :] == 255).all()


def test_record_has_target_counts_and_a_picture(tmp_path):
    [record] = harness.evaluate("ossl", "dwd", seed=0, settings=TINY_SETTINGS | {"redraw_limit": 5}, results=tmp_path)
    assert list(record.curves) == ["autoencoder", "diffusion", "redraw", "train"]
    assert (len(record.notes["target_counts"]), sum(record.notes["target_counts"])) == (6, 5)
    assert any("No pool image was redrawn as" in warning for warning in record.warnings)
    [picture_path] = tmp_path.glob("*.redrawn.png")
    with Image.open(picture_path) as image:
        assert image.height == 6 * (picture.TILE + 2 * picture.GAP)


@pytest.mark.parametrize("variant", ["sl", "ut"])
def test_state_has_only_the_classifier_at_an_odd_image_size(variant):
    task = create_task(generate_noise(3, 9), generate_noise(7, 9, seed=1), num_outputs=5)
    method = DWD(build_tiny_config(variant=variant, image_size=None, diffusion_size=None, denoiser_multipliers=[1, 1]))
    method.fit(task)
    assert {name: type(value) for name, value in method.state_dict().items()} == {"network": Classifier, "size": int}
    assert method.size == 9
    assert method.predict(task.unlabeled).shape == (7, 5)


def test_ut_variant_passes_the_redrawn_pool_to_fixmatch_and_resumes(tmp_path, monkeypatch):
    pools, fit = [], FixMatch.fit
    monkeypatch.setattr(FixMatch, "fit", lambda self, task: pools.append(task.unlabeled.pixels()) or fit(self, task))
    calls = record_predictions(DWD, monkeypatch)
    options = {"seed": 0, "settings": TINY_SETTINGS | {"variant": "ut", "autoencoder_steps": 0}, "device": "cpu"}
    [record] = harness.evaluate("ossl", "dwd", results=tmp_path / "uninterrupted", **options)
    assert "accepted" in record.curves["train"]
    assert len(pools[0]) == TINY_SETTINGS["redraw_limit"]
    # Digits are grayscale, and an untrained denoiser's outputs are not.
    assert not torch.equal(pools[0][:, 0], pools[0][:, 1])

    with interrupt_training("train", at=2), pytest.raises(SimulatedInterrupt):
        harness.evaluate("ossl", "dwd", results=tmp_path / "resumed", checkpoint_seconds=0, **options)
    with interrupt_training(*record.curves, at=0):
        harness.evaluate("ossl", "dwd", results=tmp_path / "resumed", **options)
    assert len(calls) == 4, "each run scores the test images and the outliers"
    assert torch.equal(calls[2][1], calls[0][1])


def test_empty_pool_is_rejected():
    task = create_task(PRIMARY_COLOR_PIXELS, generate_noise(1, 8))
    with pytest.raises(harness.InputError, match="needs unlabeled images"):
        DWD(build_tiny_config()).fit(replace(task, unlabeled=task.unlabeled[:0]))


@pytest.mark.parametrize("overrides", [{"denoiser_width": 48}, {"known_share": 1}, {"start_time": 0.001}])
def test_invalid_settings_are_rejected(overrides, tmp_path):
    with pytest.raises(harness.InputError, match=next(iter(overrides))):
        harness.evaluate("ossl", "dwd", settings=overrides, results=tmp_path)


@pytest.mark.parametrize(
    ("ignoring_variant", "using_variant", "overrides"),
    [
        ("sl", "ut", {"learning_rate": 0.1}),
        ("sl", "ut", {"threshold": 0.5}),
        ("sl", "ut", {"unlabeled_ratio": 2}),
        ("ut", "sl", {"sl_learning_rate": 0.5}),
    ],
)
def test_setting_that_the_variant_ignores_is_rejected(ignoring_variant, using_variant, overrides, tmp_path):
    [(name, value)] = overrides.items()
    with pytest.raises(harness.InputError, match=f"{name} has no effect with variant={ignoring_variant}"):
        harness.evaluate("ossl", "dwd", settings=overrides | {"variant": ignoring_variant}, results=tmp_path)
    assert getattr(build_tiny_config(variant=using_variant, **overrides), name) == value


@pytest.mark.parametrize("variant", ["sl", "ut"])
@pytest.mark.parametrize("preset", ["quick", "short", "paper"])
def test_every_preset_is_valid_for_both_variants(preset, variant):
    def build_config(dataset):
        return DWD.Config(**DWD.preset_settings(preset, "ossl", dataset), variant=variant)

    assert {build_config(dataset).variant for dataset in ("digits", "cifar10", "imagenet30")} == {variant}
    assert build_config("stl10-labeled") == build_config("stl10")


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "size"), [("cifar10", 32), ("imagenet30", 224)])
def test_paper_preset_runs_one_step_of_each_stage(dataset, size):
    step_overrides = dict.fromkeys(["autoencoder_steps", "diffusion_steps", "steps", "autoencoder_batch_size"], 1)
    batch_overrides = dict.fromkeys(["diffusion_labeled", "diffusion_unlabeled", "batch_size"], 2)
    task = create_task(generate_noise(2, size), generate_noise(1, size, seed=1), mirror=size == 32)
    method = DWD(DWD.Config(**DWD.preset_settings("paper", "ossl", dataset) | step_overrides | batch_overrides))
    with RunMetadata().activate() as metadata:
        method.fit(task)
    assert list(metadata.curves) == ["autoencoder", "diffusion", "redraw", "train"]
    assert not any("unchanged" in warning for warning in metadata.warnings)
    assert method.predict(task.labeled).isfinite().all()
