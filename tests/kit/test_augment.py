"""The random augmentations: their distributions, and that parameters are sampled per image."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from scipy import stats
from sklearn.datasets import load_sample_image
from torch._subclasses import FakeTensorMode
from torchvision import transforms
from torchvision.transforms import functional as TF

from harness.kit import augment
from support import has_static_shapes

MIN_P_VALUE = 1e-4
VIEWS = {
    "weak": (augment.weak, 32),
    "weak with zeros": (partial(augment.weak, padding="zeros"), 32),
    "strong": (augment.strong, 32),
    "resized crop": (partial(augment.resized_crop, size=40), 40),
    "random crop": (partial(augment.random_crop, size=24, resize_to=48), 24),
    "contrastive": (augment.contrastive, 32),
    "small crop": (partial(augment.small_crop, size=18), 18),
}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def photo():
    return TF.pil_to_tensor(Image.fromarray(load_sample_image("china.jpg")).resize((32, 32)))


def repeat_image(image, count):
    return image.repeat(count, 1, 1, 1)


def compute_statistics(views):
    """Per image: mean, contrast, colorfulness, a hue, two gradients, two asymmetries, and black and gray fractions."""
    views = views.float()
    half = views.shape[3] // 2
    maps = [
        views,
        (views - views.mean((1, 2, 3), keepdim=True)).abs(),
        (views - views.mean(1, keepdim=True)).abs(),
        views[:, :1] - views[:, 1:2],
        views.diff(dim=2).abs(),
        views.diff(dim=3).abs(),
        views[:, :, :half] - views[:, :, -half:],
        views[..., :half] - views[..., -half:],
        (views == 0).all(1, keepdim=True) * 100.0,
        (views == 127).all(1, keepdim=True) * 100.0,
    ]
    return torch.stack([values.mean((1, 2, 3)) for values in maps], 1).numpy()


@pytest.mark.parametrize("name", VIEWS)
def test_copies_of_an_image_get_different_views_and_the_input_is_unchanged(photo, name):
    view, size = VIEWS[name]
    batch = repeat_image(photo, 32)
    views = view(batch)
    assert (views.dtype, views.shape) == (torch.uint8, (32, 3, size, size))
    assert len(views.unique(dim=0)) > 24
    assert torch.equal(batch, repeat_image(photo, 32))


@pytest.mark.parametrize("name", VIEWS)
def test_views_do_not_depend_on_autocast_or_memory_format(photo, name):
    expected = VIEWS[name][0](repeat_image(photo, 16))
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(VIEWS[name][0](repeat_image(photo, 16).to(memory_format=torch.channels_last)), expected)


@pytest.mark.parametrize("name", VIEWS)
def test_view_compiles_to_one_graph_with_static_shapes(photo, name):
    def check_graph(graph, inputs):
        assert has_static_shapes(graph)
        return graph

    view, _ = VIEWS[name]
    expected = view(repeat_image(photo, 100))
    torch.manual_seed(0)
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(view, fullgraph=True, backend=check_graph, dynamic=False)(repeat_image(photo, 100)), expected
    )


@pytest.mark.parametrize("name", VIEWS)
def test_view_stays_on_its_device_without_synchronization(name):
    view, size = VIEWS[name]
    with FakeTensorMode():
        views = view(torch.empty(100, 3, 32, 32, dtype=torch.uint8, device="cuda"))
    assert (views.device.type, views.shape) == ("cuda", (100, 3, size, size))


@pytest.mark.parametrize("name", VIEWS)
def test_view_of_an_empty_batch_is_empty(name):
    view, size = VIEWS[name]
    assert view(torch.empty(0, 3, 32, 32, dtype=torch.uint8)).shape == (0, 3, size, size)


@pytest.mark.parametrize("name", VIEWS)
def test_mirror_false_disables_flipping(name):
    ramps = repeat_image(torch.arange(1, 97, 3, dtype=torch.uint8).expand(3, 32, 32), 300)

    def measure_ascending_fraction(views):
        return (views.float().diff(dim=3).sign().mean((1, 2, 3)) >= 0).float().mean()

    # Solarization inverts a few ramps.
    assert measure_ascending_fraction(VIEWS[name][0](ramps, mirror=False)) > 0.9
    assert 0.4 < measure_ascending_fraction(VIEWS[name][0](ramps)) < 0.6


def test_flip_mirrors_half_of_the_images(photo):
    views = augment.flip(repeat_image(photo, 1000))
    is_mirrored, is_unchanged = ((views == image).flatten(1).all(1) for image in (photo.flip(2), photo))
    assert (is_mirrored ^ is_unchanged).all()
    assert 450 < is_mirrored.sum() < 550


def test_weak_views_are_uniform_over_shifts_and_mirrors():
    noise = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    _, counts = augment.weak(repeat_image(noise, 2000)).unique(dim=0, return_counts=True)
    assert len(counts) == 5 * 5 * 2
    assert stats.chisquare(counts).pvalue > MIN_P_VALUE


def test_strong_views_match_the_reference_statistics(photo):
    # `compute_statistics` of 40,000 views of this photograph by kekmodel/FixMatch-pytorch.
    means = np.array([128.22, 55.25, 6.72, -1.07, 12.47, 12.15, 63.79, 0.1, 2.84, 24.59])
    stds = np.array([25.25, 11.01, 2.74, 5.19, 3.44, 3.2, 35.69, 35.1, 5.4, 4.98])
    actual = np.concatenate([compute_statistics(augment.strong(repeat_image(photo, 500))) for _ in range(16)])
    assert (np.abs(actual.mean(0) - means) < 4 * stds / np.sqrt(len(actual))).all()
    assert actual.std(0) == pytest.approx(stds, rel=0.08)


def test_cutout_is_9_to_17_pixels_wide():
    # No operation turns black into mid gray.
    is_gray = (augment.strong(torch.zeros(1000, 3, 32, 32, dtype=torch.uint8)) == 127).all(1)
    for axis in (1, 2):
        assert is_gray.any(axis).sum(1).unique().tolist() == list(range(9, 18))


@pytest.mark.parametrize(("shape", "area"), [((32, 32), (0.08, 1.0)), ((90, 300), (0.3, 1.0)), ((200, 60), (0.9, 1.0))])
def test_sample_boxes_matches_torchvision_including_its_fallback(shape, area):
    sample_box = partial(transforms.RandomResizedCrop.get_params, torch.empty(3, *shape), area, augment.ASPECT_RATIOS)
    expected = np.array([sample_box() for _ in range(1500)])
    actual = torch.cat(augment.sample_boxes(torch.tensor(shape).expand(20_000, 2), area), 1).numpy()
    assert (actual[:, :2] + actual[:, 2:] <= shape).all()
    assert stats.ks_2samp(actual, expected, method="asymp").pvalue.min() > MIN_P_VALUE


def apply_randomly(probability, function):
    return transforms.RandomApply([function], probability)


@pytest.mark.parametrize(
    ("name", "area", "final_transforms"),
    [
        (
            "contrastive",
            (0.2, 1.0),
            [
                transforms.RandomGrayscale(0.2),
                apply_randomly(
                    0.5, lambda image: image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * torch.rand(()).item()))
                ),
            ],
        ),
        (
            "small crop",
            (0.3, 0.75),
            [
                apply_randomly(0.2, lambda image: ImageOps.solarize(image, 256 * torch.rand(()).item())),
                apply_randomly(0.2, ImageOps.equalize),
            ],
        ),
    ],
)
def test_composed_views_match_the_torchvision_distribution(photo, name, area, final_transforms):
    view, size = VIEWS[name]
    crop, jitter = transforms.RandomResizedCrop(size, area), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)
    reference_transform = transforms.Compose(
        [crop, transforms.RandomHorizontalFlip(), apply_randomly(0.8, jitter), *final_transforms]
    )
    expected = torch.stack([TF.pil_to_tensor(reference_transform(TF.to_pil_image(photo))) for _ in range(2000)])
    actual = view(repeat_image(photo, 2000))
    assert (
        stats.ks_2samp(compute_statistics(actual), compute_statistics(expected), method="asymp").pvalue.min()
        > MIN_P_VALUE
    )


@pytest.mark.parametrize("name", ["resized crop", "random crop"])
def test_crops_exclude_each_images_padding(name):
    shapes = torch.randint(5, 65, (200, 2))
    valid_mask = (torch.arange(64)[:, None] < shapes[:, :1, None]) & (torch.arange(64) < shapes[:, 1:, None])
    padded = (valid_mask[:, None].expand(-1, 3, -1, -1) * 200).byte()
    assert (VIEWS[name][0](padded, shapes=shapes) == 200).all()


def test_random_crops_are_uniform_over_the_resized_image():
    noise = torch.randint(256, (3, 10, 14), dtype=torch.uint8)
    views, counts = augment.random_crop(repeat_image(noise, 1000), 8, resize_to=10, mirror=False).unique(
        dim=0, return_counts=True
    )
    windows = noise.unfold(1, 8, 1).unfold(2, 8, 1).permute(1, 2, 0, 3, 4).flatten(0, 1)
    assert torch.equal(views, windows.unique(dim=0))
    assert stats.chisquare(counts).pvalue > MIN_P_VALUE


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(augment.weak, padding="zero"), "padding must be"),
        (partial(augment.resized_crop, size=8, interpolation="nearest"), "interpolation must be"),
        (partial(augment.random_crop, size=32, resize_to=16), "Cannot crop 32 px"),
    ],
)
def test_error_names_the_invalid_argument(photo, call, message):
    with pytest.raises(ValueError, match=message):
        call(photo[None])
