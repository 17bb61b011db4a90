"""Each deterministic image operation against Pillow, with a different parameter for every image of a batch."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sklearn.datasets import load_sample_images
from torchvision.transforms import functional as TF

from harness.kit import augment, geometric, photometric

IMAGE_COUNT = 36


@pytest.fixture(scope="module", params=[(32, 32), (8, 8), (45, 70)], ids=str)
def pixels(request):
    """Crops of two photographs, noise with a wide and a narrow range, and constant images."""
    height, width = request.param
    generator = np.random.default_rng(0)
    images = []
    for photo in load_sample_images().images:
        for top, left in generator.integers(0, 250, (12, 2)):
            crop = Image.fromarray(photo[top : top + 170, left : left + 300]).resize((width, height))
            images.append(np.asarray(crop))
    for low, high in [(0, 256)] * 6 + [(90, 140)] * 3 + [(0, 1), (77, 78), (255, 256)]:
        images.append(generator.integers(low, high, (height, width, 3), dtype=np.uint8))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


def apply_pillow(function, pixels, *parameters):
    rows = zip(pixels, *(parameter.tolist() for parameter in parameters), strict=True)
    return torch.stack([TF.pil_to_tensor(function(TF.to_pil_image(image), *values)) for image, *values in rows])


def compute_errors(actual, expected):
    assert (actual.dtype, actual.shape) == (torch.uint8, expected.shape)
    return (actual.float() - expected.float()).abs()


def shuffle_linspace(low, high):
    return torch.linspace(low, high, IMAGE_COUNT)[
        torch.randperm(IMAGE_COUNT, generator=torch.Generator().manual_seed(0))
    ]


def mirror_if(image, should_mirror):
    return ImageOps.mirror(image) if should_mirror else image


def resize_image(image, height, width, interpolation="bicubic"):
    """Resize horizontally, then vertically. Pillow 13 swaps the order for some tall images, which changes clipping."""
    resample = Image.Resampling[interpolation.upper()]
    return image.resize((width, image.height), resample).resize((width, height), resample)


def build_truncating_enhancer(enhancer):
    """Return the enhancement of Pillow up to 13.0, which the papers' code used. Later versions round the blend."""

    def enhance(image, factor):
        base, values = (np.asarray(source, np.float32) for source in (enhancer(image).degenerate, image))
        return Image.fromarray((base + np.float32(factor) * (values - base)).clip(0, 255).astype(np.uint8))

    return enhance


def apply_float_autocontrast(image):
    """Autocontrast in floating point, as in Pillow up to 13.0. Later versions use integers and round differently."""
    levels, tables = np.arange(256), []
    for low, high in image.getextrema():
        tables.append(levels * (255 / (high - low)) - low * (255 / (high - low)) if high > low else levels)
    return image.point(np.concatenate(tables).clip(0, 255).astype(int).tolist())


ENHANCERS = {name: getattr(ImageEnhance, name.title()) for name in ("brightness", "color", "contrast", "sharpness")}
MIRROR_MASK = torch.arange(IMAGE_COUNT) % 2 == 0
EXACT_OPERATIONS = {
    "autocontrast": (apply_float_autocontrast,),
    "equalize": (ImageOps.equalize,),
    "greyscale": (lambda image: image.convert("L").convert("RGB"),),
    **{name: (build_truncating_enhancer(enhancer), shuffle_linspace(0, 1.9)) for name, enhancer in ENHANCERS.items()},
    "posterize": (ImageOps.posterize, shuffle_linspace(1, 8).long()),
    "solarize": (ImageOps.solarize, shuffle_linspace(0, 256)),
}


@pytest.mark.parametrize("name", EXACT_OPERATIONS)
def test_color_operations_equal_pillow(pixels, name):
    function, *parameters = EXACT_OPERATIONS[name]
    assert torch.equal(getattr(photometric, name)(pixels, *parameters), apply_pillow(function, pixels, *parameters))


@pytest.mark.parametrize("name", ["autocontrast", *ENHANCERS])
def test_truncating_operations_are_at_most_one_level_below_installed_pillow(pixels, name):
    def apply_installed_pillow(image, *factor):
        return ENHANCERS[name](image).enhance(*factor) if factor else ImageOps.autocontrast(image)

    _, *parameters = EXACT_OPERATIONS[name]
    difference = apply_pillow(apply_installed_pillow, pixels, *parameters).int() - getattr(photometric, name)(
        pixels, *parameters
    )
    assert set(difference.unique().tolist()) <= {0, 1}


def test_hue_is_within_one_step_of_pillow(pixels):
    hue_shift = shuffle_linspace(-0.5, 0.5)
    error = compute_errors(photometric.hue(pixels, hue_shift), apply_pillow(TF.adjust_hue, pixels, hue_shift))
    assert error.max() <= 6  # One of 255 steps of hue moves a saturated channel by six levels.
    assert (error > 0).float().mean() < 0.005


def test_blur_matches_pillow_within_rounding(pixels):
    sigma = shuffle_linspace(0.1, 2.0)
    expected = apply_pillow(lambda image, radius: image.filter(ImageFilter.GaussianBlur(radius)), pixels, sigma)
    error = compute_errors(photometric.gaussian_blur(pixels, sigma), expected)
    assert error.max() <= 2  # Pillow rounds after each of six passes.
    assert error.mean() < 0.4


def apply_pillow_operation(image, operation, level, sign):
    def apply_affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    name, amount = augment.OPERATIONS[operation], sign * level * 0.3 / 10
    if name in ENHANCERS:
        return EXACT_OPERATIONS[name][0](image, 0.05 + 0.09 * level)
    return {
        "autocontrast": lambda: apply_float_autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "posterize": lambda: ImageOps.posterize(image, 4 + int(0.4 * level)),
        "solarize": lambda: ImageOps.solarize(image, 256 - int(25.6 * level)),
        "rotate": lambda: image.rotate(3 * level * sign),
        "shear_x": lambda: apply_affine(1, amount, 0, 0, 1, 0),
        "shear_y": lambda: apply_affine(1, 0, 0, amount, 1, 0),
        "translate_x": lambda: apply_affine(1, 0, int(amount * image.width), 0, 1, 0),
        "translate_y": lambda: apply_affine(1, 0, 0, 0, 1, int(amount * image.height)),
        "identity": lambda: image,
    }[name]()


def test_every_operation_at_every_level_and_sign_equals_pillow(pixels):
    parameters = torch.cartesian_prod(torch.arange(len(augment.OPERATIONS)), torch.arange(1, 10), torch.tensor([-1, 1]))
    batch = pixels[torch.arange(len(parameters)) * 5 % IMAGE_COUNT]
    expected = apply_pillow(apply_pillow_operation, batch, *parameters.T)
    assert torch.equal(augment.operate(batch, *parameters.T), expected)


def test_probability_hint_does_not_change_the_output(pixels):
    torch.manual_seed(0)
    batch = pixels.repeat(14, 1, 1, 1)
    parameters = torch.randint(28, (len(batch),)), torch.randint(1, 10, (len(batch),)), torch.ones(len(batch))
    assert torch.equal(augment.operate(batch, *parameters, probability=1 / 28), augment.operate(batch, *parameters))


@pytest.mark.parametrize(
    ("name", "level", "expected"),
    [("solarize", 5, [55, 127, 127]), ("posterize", 1, [192, 112, 128]), ("brightness", 5, [100, 63, 64])],
)
def test_operation_matches_a_hand_computed_pixel(name, level, expected):
    image = torch.tensor([200, 127, 128], dtype=torch.uint8).view(1, 3, 1, 1).repeat(1, 1, 4, 4)
    parameters = torch.tensor([[augment.OPERATIONS.index(name)], [level], [1]])
    assert augment.operate(image, *parameters)[0, :, 0, 0].tolist() == expected


@pytest.mark.parametrize(("padding", "mode"), [("reflect", "reflect"), ("zeros", "constant")])
def test_shift_equals_padding_and_cropping(pixels, padding, mode):
    def pad_and_crop(image, offset, mirror):
        padded = TF.pad(image, 4, padding_mode=mode)
        return mirror_if(TF.crop(padded, 4 + offset[0], 4 + offset[1], image.height, image.width), mirror)

    offset = torch.stack([shuffle_linspace(-4, 4), shuffle_linspace(-4, 4).roll(1)], 1).round().long()
    expected = apply_pillow(pad_and_crop, pixels, offset, MIRROR_MASK)
    assert torch.equal(geometric.shift(pixels, offset, MIRROR_MASK, padding), expected)


def test_cutout_equals_a_pillow_rectangle(pixels):
    def draw_rectangle(image, corner):
        ImageDraw.Draw(image).rectangle((corner[1], corner[0], corner[1] + 6, corner[0] + 4), (127, 127, 127))
        return image

    corner = torch.stack([shuffle_linspace(0, 31), shuffle_linspace(0, 31).roll(1)], 1).long()
    assert torch.equal(geometric.cutout(pixels, corner, (5, 7)), apply_pillow(draw_rectangle, pixels, corner))


@pytest.mark.parametrize("size", [6, 18, 80])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_crop_and_resize_matches_pillow_within_rounding(pixels, size, interpolation):
    def crop_and_resize(image, corner, extent, mirror):
        return mirror_if(resize_image(TF.crop(image, *corner, *extent), size, size, interpolation), mirror)

    torch.manual_seed(0)
    corner, extent = augment.sample_boxes(torch.tensor(pixels.shape[2:]).expand(IMAGE_COUNT, 2), (0.08, 1.0))
    with torch.autocast("cpu", torch.bfloat16):
        actual = geometric.crop_and_resize(pixels, corner, extent, size, MIRROR_MASK, interpolation)
    error = compute_errors(actual, apply_pillow(crop_and_resize, pixels, corner, extent, MIRROR_MASK))
    assert error.max() <= 2  # An exact half may round either way, in each of two passes.
    assert error.mean() < 0.05


def test_resize_and_crop_matches_pillow_within_rounding(pixels):
    def resize_and_crop(image, extent, shape, corner, mirror):
        image = resize_image(TF.crop(image, 0, 0, *extent), *shape)
        return mirror_if(TF.crop(image, *corner, 16, 16), mirror)

    torch.manual_seed(0)
    extent = torch.tensor(pixels.shape[2:]) - torch.randint(4, (IMAGE_COUNT, 2))
    shape, corner = torch.randint(20, 50, (IMAGE_COUNT, 2)), torch.randint(5, (IMAGE_COUNT, 2))
    expected = apply_pillow(resize_and_crop, pixels, extent, shape, corner, MIRROR_MASK)
    error = compute_errors(geometric.resize_and_crop(pixels, extent, shape, corner, 16, MIRROR_MASK), expected)
    assert error.max() <= 2
    assert error.mean() < 0.05
