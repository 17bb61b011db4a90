"""Every shipped method that declares the pool learns from it, and from the correct view of it."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import harness
import tiny_clip
from harness.kit.networks import Normalize
from shipped_methods import BUILTIN_METHODS, load_tiny_settings

POOL_METHODS = [name for name, entry in BUILTIN_METHODS.items() if entry.item.advantages.unlabeled]
IMAGE_SIZE = 8
CUTOUT_VALUE = 127
# The corners of a regular tetrahedron, so that no pool color is nearer to one labeled color than to the other.
LABELED_COLORS = torch.tensor([[200, 60, 60], [60, 60, 200]], dtype=torch.uint8)
POOL_COLORS = torch.tensor([[60, 200, 60], [200, 200, 200]], dtype=torch.uint8)


@pytest.fixture(autouse=True)
def eager_mode(monkeypatch):
    monkeypatch.setenv("HARNESS_COMPILE", "never")


@pytest.fixture
def constant_statistics(monkeypatch):
    """Freeze batch norm and pixel normalization, through which the pool changes the scores without any loss."""

    def freeze_batch_norm(module, _):
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval()

    monkeypatch.setattr(Normalize, "of", lambda pixels: Normalize((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)))
    with register_module_forward_pre_hook(freeze_batch_norm):
        yield


def make_solid_pixels(colors):
    return colors[:, :, None, None].repeat(1, 1, IMAGE_SIZE, IMAGE_SIZE)


def fit_method(name, settings, pool_pixels):
    """Fit from seed 0 on one solid image of each of `LABELED_COLORS`. `settings` override the tiny ones."""
    task = harness.Task(
        labeled=harness.Images.from_tensor(make_solid_pixels(LABELED_COLORS)),
        labels=torch.arange(2),
        unlabeled=harness.Images.from_tensor(pool_pixels),
        num_known=2,
        num_outputs=2,
        class_names=("cat", "ship"),
    )
    cls = BUILTIN_METHODS[name].load()
    overrides = load_tiny_settings(name) | settings
    method = cls(cls.Config(**cls.resolve_preset("quick", "ssl", "cifar10", overrides) | overrides))
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(0)
    method.fit(task.limited_to(method.advantages))
    return method


def predict_colors(method, colors):
    return method.predict(harness.Images.from_tensor(make_solid_pixels(colors)))


COMMON_IMAGE_COUNT = 4
CSCOWSSL_POOL_TERMS = ("instance_contrast", "auxiliary", "distillation", "entropy", "margin")
# Each entry disables the method's other terms over the pool, which would hide the absence of the named one.
SETTINGS_BY_TERM = {
    "freematch": {"consistency": {"fairness_weight": 0}},
    "dwd": {
        "classifier": {},
        "fixmatch": {"variant": "ut", "threshold": 0},
        "denoiser": {"autoencoder_steps": 0, "redraw_limit": COMMON_IMAGE_COUNT, "diffusion_warmup": 1},
    },
    "owmatch": {"cluster": {"simclr_steps": 0, "threshold_floor": 1}},
    "ccl": {
        "classification": {"classification_weight": 1, "smoothed_weight": 0},
        "reliable": {"classification_weight": 0, "smoothed_weight": 0, "energy_threshold": -1e9},
        "smoothed": {"classification_weight": 1, "threshold": 1},
    },
    # The labeled images are scored, so the one neighbor that votes is the image itself.
    "transclip": {"mixture": {"neighbours": 1}},
    "finessl": {"consistency": {"margin": 0}},
    "simgcd": {"distillation": {"block_learning_rate": 0, "entropy_weight": 0}},
    # Typos are off because the pool's captions would shift the random samples for the labeled images' captions.
    "textgcd": {
        "distillation": {"block_learning_rate": 0, "typo_chance": 0, "entropy_weight": 0, "taught_share": 0},
        "co_teaching": {"block_learning_rate": 0, "typo_chance": 0, "supervised_weight": 1},
    },
    "cscowssl": {
        term: {"without": [other for other in CSCOWSSL_POOL_TERMS if other != term]} for term in CSCOWSSL_POOL_TERMS
    },
}


def measure_pool_effect(name, settings):
    """The largest change in a score when the pool's images after the first `COMMON_IMAGE_COUNT` are replaced."""
    first_pool, second_pool = (tiny_clip.generate_images(24, seed, IMAGE_SIZE).pixels(IMAGE_SIZE) for seed in (1, 2))
    second_pool = torch.cat([first_pool[:COMMON_IMAGE_COUNT], second_pool[COMMON_IMAGE_COUNT:]])
    first_scores, repeated_scores, second_scores = (
        predict_colors(fit_method(name, settings, pool), LABELED_COLORS)
        for pool in (first_pool, first_pool, second_pool)
    )
    assert torch.equal(first_scores, repeated_scores), "fit is not deterministic, so any two pools would differ"
    return float((first_scores - second_scores).abs().max())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param(name, settings, id=f"{name}-{term}")
        for name in POOL_METHODS
        for term, settings in SETTINGS_BY_TERM.get(name, {"all": {}}).items()
    ],
)
def test_pool_term_changes_the_scores(name, settings, constant_statistics):
    assert measure_pool_effect(name, settings) > 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fixmatch", {"unlabeled_weight": 0}),
        ("finessl", {"unlabeled_weight": 0, "margin": 0}),
        ("cscowssl", {"without": CSCOWSSL_POOL_TERMS}),
    ],
)
def test_pool_without_a_loss_term_leaves_the_scores_unchanged(name, settings, constant_statistics):
    """The control: neither statistics nor random samples can make `test_pool_term_changes_the_scores` pass."""
    assert measure_pool_effect(name, settings) < 1e-7


# With this `start_time`, DWD's untrained denoiser returns each image almost unchanged.
DWD_IDENTITY_REDRAW = {"autoencoder_steps": 0, "start_time": 0.002, "redraw_limit": None, "redraw_batch_size": 64}
PROPAGATION_SETTINGS = {
    "fixmatch": {"steps": 40, "threshold": 0.8},
    "freematch": {"steps": 40},
    "dwd": {"steps": 60, **DWD_IDENTITY_REDRAW},
    "owmatch": {"steps": 60, "simclr_steps": 0, "small_crops": 0, "learning_rate": 0.02},
    "ccl": {"steps": 40, "threshold": 0.8},
}


def make_mixed_pixels(pool_colors):
    """Images of each of `LABELED_COLORS` in which 10% to 75% of the pixels have the matching one of `pool_colors`."""
    generator = torch.Generator().manual_seed(0)
    fractions = torch.linspace(0.1, 0.75, 24)
    ranks = torch.stack([torch.randperm(IMAGE_SIZE**2, generator=generator) for _ in fractions])
    mask = (ranks < IMAGE_SIZE**2 * fractions[:, None]).view(-1, 1, 1, IMAGE_SIZE, IMAGE_SIZE)
    return torch.where(mask, make_solid_pixels(pool_colors), make_solid_pixels(LABELED_COLORS)).flatten(0, 1)


def measure_propagation(name, settings):
    """The mean probability of each pool color's class, over both assignments of `POOL_COLORS` to the classes."""
    probabilities = [
        predict_colors(fit_method(name, settings, make_mixed_pixels(colors)), colors).softmax(1).diagonal()
        for colors in (POOL_COLORS, POOL_COLORS.flip(0))
    ]
    return float(torch.cat(probabilities).mean())


@pytest.mark.parametrize(
    "name", [name for name in POOL_METHODS if not BUILTIN_METHODS[name].item.advantages.pretrained]
)
def test_labels_propagate_to_colors_that_only_the_pool_contains(name):
    """A method that ignores the pool predicts the same under both assignments, and so scores about 0.5."""
    assert measure_propagation(name, PROPAGATION_SETTINGS[name]) > 0.7


def test_hybrid_propagates_labels_to_colors_that_only_the_pool_contains(tmp_path):
    backbone = f"tiny-clip:{tiny_clip.write_weights(tmp_path / 'tiny.safetensors')}"
    assert measure_propagation("hybrid", {"backbone": backbone, "use_names": False}) > 0.7


@dataclass
class ViewGradients:
    """For each view that entered the network, whether the loss has a nonzero gradient with respect to it."""

    labeled_weak: list[bool] = field(default_factory=list)
    pool_weak: list[bool] = field(default_factory=list)
    pool_strong: list[bool] = field(default_factory=list)


def contains_color(view, colors, tolerance=10):
    distances = (view.flatten(1).T[:, None].int() - colors.int()).abs().amax(2)
    return bool((distances <= tolerance).any())


def record_view_gradients(name, settings):
    """Fit on solid images. A view's color identifies its set, and a cutout marks it as strong."""
    batches = []

    def record_batch(module, arguments, output):
        if isinstance(module, Normalize):
            batches.append((arguments[0].clone(), output.requires_grad_()))

    with register_module_forward_hook(record_batch):
        fit_method(name, settings, make_solid_pixels(POOL_COLORS.repeat(12, 1)))

    gradients = ViewGradients()
    for views, inputs in batches:
        for index, view in enumerate(views):
            has_gradient = inputs.grad is not None and bool(inputs.grad[index].any())
            is_strong = bool((view == CUTOUT_VALUE).all(0).any())
            if contains_color(view, POOL_COLORS):
                (gradients.pool_strong if is_strong else gradients.pool_weak).append(has_gradient)
            elif contains_color(view, LABELED_COLORS) and not is_strong:
                gradients.labeled_weak.append(has_gradient)
    return gradients


METHODS_WITHOUT_STRONG_VIEWS = ("transclip", "hybrid", "simgcd", "textgcd", "cscowssl")
VIEW_SETTINGS = {
    "dwd": {"variant": "ut", "threshold": 0, **DWD_IDENTITY_REDRAW},
    "owmatch": {"simclr_steps": 0},
}


@pytest.mark.parametrize("name", [name for name in POOL_METHODS if name not in METHODS_WITHOUT_STRONG_VIEWS])
def test_strong_views_are_trained_and_weak_views_are_targets(name, constant_statistics):
    gradients = record_view_gradients(name, VIEW_SETTINGS.get(name, {}))
    assert any(gradients.labeled_weak)
    assert any(gradients.pool_strong)
    # OwMatch also trains on a second weak view of each image, and on small crops.
    assert set(gradients.pool_weak) == ({False, True} if name == "owmatch" else {False})


def test_owmatch_trains_strong_views_only_above_the_threshold(constant_statistics):
    """The weak view of the cluster loss has a gradient too. Only the threshold distinguishes it from the strong one."""
    gradients = record_view_gradients("owmatch", {"simclr_steps": 0, "threshold_floor": 1})
    assert set(gradients.pool_strong) == {False}
