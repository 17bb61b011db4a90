"""Random views of uint8 `[B, 3, H, W]` batches, made on their device with a separate draw for every image.

Draws come from torch's global generator. Shapes are static and nothing is read back to the host. Draw only
through the `_sample_*` functions, whose calls `cached_views.PerImageRandom` intercepts.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from harness.kit import geometric, photometric
from harness.kit.geometric import Interpolation, Padding

OPERATIONS = (
    "autocontrast",
    "equalize",
    "brightness",
    "color",
    "contrast",
    "sharpness",
    "posterize",
    "solarize",
    "rotate",
    "shear_y",
    "shear_x",
    "translate_y",
    "translate_x",
    "identity",
)
ASPECT_RATIOS = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
OVERFLOW_PROBABILITY = 1e-12


def flip(pixels: Tensor) -> Tensor:
    """Mirror each image with probability 0.5."""
    return geometric.shift(pixels, pixels.new_zeros(len(pixels), 2, dtype=torch.int64), _sample_mask(pixels, 0.5))


def weak(pixels: Tensor, *, mirror: bool = True, padding: Padding = "reflect") -> Tensor:
    """A mirror, and a shift of up to an eighth of the side."""
    max_shifts = [length // 8 for length in pixels.shape[2:]]
    offset = torch.stack([_sample_integers(pixels, -max_shift, max_shift + 1) for max_shift in max_shifts], 1)
    return geometric.shift(pixels, offset, _sample_mirrored(pixels, mirror), padding)


def strong(pixels: Tensor, *, mirror: bool = True) -> Tensor:
    """FixMatch's strong view as kekmodel's port has it: a weak view, two of `OPERATIONS`, and cutout."""
    pixels = rand_augment(weak(pixels, mirror=mirror))
    height, width = pixels.shape[2:]
    corner = [(_sample_uniform(pixels, 0, length) - length // 2 / 2).clamp(min=0).long() for length in (height, width)]
    return geometric.cutout(pixels, torch.stack(corner, 1), (height // 2 + 1, width // 2 + 1))


def rand_augment(pixels: Tensor) -> Tensor:
    """Two of `OPERATIONS` for each image, at random levels."""
    for _ in range(2):
        # A drawn operation runs half of the time: indices past the list do nothing.
        operation = _sample_integers(pixels, 0, 2 * len(OPERATIONS))
        level, sign = _sample_integers(pixels, 1, 10), 2 * _sample_integers(pixels, 0, 2) - 1
        pixels = operate(pixels, operation, level, sign, probability=1 / (2 * len(OPERATIONS)))
    return pixels


def operate(pixels: Tensor, operation: Tensor, level: Tensor, sign: Tensor, *, probability: float = 1.0) -> Tensor:
    """Apply `OPERATIONS[operation]` to each image, at a level from 1 to 9 and with a sign of ±1.

    If operations are drawn independently, `probability` may give the probability of any one of them, which saves work.
    """
    pixels, level = pixels.clone(), level.double()
    factor = level * 0.9 / 10 + 0.05
    color_operations: list[tuple[Callable[..., Tensor], tuple[Tensor, ...]]] = [
        (photometric.autocontrast, ()),
        (photometric.equalize, ()),
        (photometric.brightness, (factor,)),
        (photometric.color, (factor,)),
        (photometric.contrast, (factor,)),
        (photometric.sharpness, (factor,)),
        (photometric.posterize, (4 + (level * 4 / 10).long(),)),
        (photometric.solarize, (256 - (level * 256 / 10).short(),)),
    ]
    for index, (function, parameters) in enumerate(color_operations):
        _apply_masked(pixels, operation == index, probability, function, *parameters)

    geometric_mask = operation[:, None] == OPERATIONS.index("rotate") + torch.arange(5, device=pixels.device)
    signed_level = geometric_mask * (sign * level)[:, None]
    amount = signed_level * 0.3 / 10
    offset = torch.stack([amount[:, 3] * pixels.shape[2], amount[:, 4] * pixels.shape[3]], 1).trunc()
    _apply_masked(
        pixels,
        geometric_mask.any(1),
        min(1.0, 5 * probability),
        geometric.affine,
        3 * signed_level[:, 0],
        amount[:, 1:3],
        offset,
    )
    return pixels


def resized_crop(
    pixels: Tensor,
    size: int,
    *,
    area: tuple[float, float] = (0.08, 1.0),
    shapes: Tensor | None = None,
    mirror: bool = True,
    interpolation: Interpolation = "bicubic",
) -> Tensor:
    """torchvision's `RandomResizedCrop`, and a mirror. `shapes` is what `Images.uncropped` gives."""
    corner, extent = sample_boxes(_get_shapes(pixels, shapes), area)
    return geometric.crop_and_resize(pixels, corner, extent, size, _sample_mirrored(pixels, mirror), interpolation)


def sample_boxes(shapes: Tensor, area: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Corners and extents of `RandomResizedCrop`: the first of ten attempts that fits, or else a central box."""
    areas = shapes.prod(1, keepdim=True) * _sample_uniform(shapes, *area, CROP_ATTEMPTS)
    aspects = _sample_uniform(shapes, math.log(ASPECT_RATIOS[0]), math.log(ASPECT_RATIOS[1]), CROP_ATTEMPTS).exp()
    attempts = torch.stack([areas / aspects, areas * aspects], 2).sqrt().round().long()
    fits = ((attempts > 0) & (attempts <= shapes[:, None])).all(2)
    first = attempts.gather(1, fits.int().argmax(1).view(-1, 1, 1).expand(-1, 1, 2))[:, 0]
    longest = torch.stack([shapes[:, 1] / ASPECT_RATIOS[0], shapes[:, 0] * ASPECT_RATIOS[1]], 1).round().long()
    has_match = fits.any(1, keepdim=True)
    extent = torch.where(has_match, first, torch.minimum(shapes, longest))
    return torch.where(has_match, _sample_up_to(shapes - extent), (shapes - extent) // 2), extent


def random_crop(
    pixels: Tensor, size: int, *, resize_to: int, shapes: Tensor | None = None, mirror: bool = True
) -> Tensor:
    """Resize the shorter side to `resize_to` (bicubic), cut out a square of `size` anywhere, and mirror."""
    if size > resize_to:
        raise ValueError(f"Cannot crop {size} px from images resized to {resize_to} px")
    shapes = _get_shapes(pixels, shapes)
    resized = shapes * resize_to // shapes.amin(1, keepdim=True)
    return geometric.resize_and_crop(
        pixels, shapes, resized, _sample_up_to(resized - size), size, _sample_mirrored(pixels, mirror)
    )


def jitter(pixels: Tensor, *, chance: float = 0.8, strength: float = 0.4, hue: float = 0.1) -> Tensor:
    """torchvision's `ColorJitter` with probability `chance`: brightness, contrast, saturation and hue, in any order."""
    pixels, jittered = pixels.clone(), _sample_mask(pixels, chance)
    factors = _sample_uniform(pixels, max(0.0, 1 - strength), 1 + strength, 3)
    amounts = [*factors.unbind(1), _sample_uniform(pixels, -hue, hue)]
    functions = [photometric.brightness, photometric.contrast, photometric.color, photometric.hue]
    for operation in _sample_uniform(pixels, 0, 1, 4).argsort(1).unbind(1):
        for index, function in enumerate(functions):
            _apply_masked(pixels, jittered & (operation == index), chance / 4, function, amounts[index])
    return pixels


def contrastive(pixels: Tensor, *, mirror: bool = True, blur: bool = True) -> Tensor:
    """CCL's view of square images, after SimCLR: a resized crop, color jitter, greyscale and blur."""
    pixels = jitter(resized_crop(pixels, pixels.shape[3], area=(0.2, 1.0), mirror=mirror, interpolation="bilinear"))
    _apply_masked(pixels, _sample_mask(pixels, 0.2), 0.2, photometric.greyscale)
    if blur:
        _apply_masked(
            pixels, _sample_mask(pixels, 0.5), 0.5, photometric.gaussian_blur, _sample_uniform(pixels, 0.1, 2.0)
        )
    return pixels


def small_crop(pixels: Tensor, size: int, *, mirror: bool = True) -> Tensor:
    """OwMatch's local view: a resized crop of 30% to 75% of the area, color jitter, solarizing and equalizing."""
    pixels = jitter(resized_crop(pixels, size, area=(0.3, 0.75), mirror=mirror, interpolation="bilinear"))
    _apply_masked(pixels, _sample_mask(pixels, 0.2), 0.2, photometric.solarize, _sample_uniform(pixels, 0, 256))
    _apply_masked(pixels, _sample_mask(pixels, 0.2), 0.2, photometric.equalize)
    return pixels


def _apply_masked(
    pixels: Tensor, mask: Tensor, probability: float, function: Callable[..., Tensor], *parameters: Tensor
) -> None:
    """Apply `function` in place to the images in `mask`, each of which was selected independently with `probability`.

    It runs on a fixed number of rows, so that shapes stay static without every image paying for every operation. By
    Bernstein's inequality, more images than that are selected with a probability below `OVERFLOW_PROBABILITY`.
    """
    mean, margin = len(pixels) * probability, -math.log(OVERFLOW_PROBABILITY) / 3
    capacity = min(len(pixels), math.ceil(mean + margin + math.sqrt(margin**2 + 6 * margin * mean * (1 - probability))))
    row_mask, rows = mask.to(torch.uint8).topk(capacity, sorted=False)
    original = pixels.index_select(0, rows)
    transformed = function(original, *(parameter[rows] for parameter in parameters))
    pixels[rows] = original + (transformed - original) * row_mask.view(-1, 1, 1, 1)


def _get_shapes(pixels: Tensor, shapes: Tensor | None) -> Tensor:
    if shapes is not None:
        return shapes
    return torch.stack([pixels.new_full((len(pixels),), length, dtype=torch.int64) for length in pixels.shape[2:]], 1)


def _sample_uniform(batch: Tensor, low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(len(batch), *shape, device=batch.device)


def _sample_integers(batch: Tensor, low: int, high: int) -> Tensor:
    return torch.randint(low, high, (len(batch),), device=batch.device)


def _sample_up_to(highest: Tensor) -> Tensor:
    return torch.randint_like(highest, 2**31 - 1) % (highest + 1)


def _sample_mask(batch: Tensor, probability: float) -> Tensor:
    return torch.rand(len(batch), device=batch.device) < probability


def _sample_mirrored(batch: Tensor, mirror: bool) -> Tensor:
    return _sample_mask(batch, 0.5 if mirror else 0.0)
