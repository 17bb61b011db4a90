"""A model's resizing as matrix products, for images whose size is known only at run time.

ONNX's `Resize` is not used: runtimes differ in whether they antialias, and it does not clip between the axes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.data.variants import Variant
from harness.kit.backbones import Backbone
from harness.kit.pretrained.backbone import SQUASH_SOURCE_SIZE
from harness.runner.saved_model import Model

# The parameter `a` of Keys' cubic kernel, as in Pillow.
CUBIC_COEFFICIENT = -0.5


@dataclass(frozen=True)
class _PaddedImages:
    pixels: Tensor
    """float32 `[N, 3, H, W]` from 0 to 255."""
    shape: Tensor
    """float32 `[2]`: the height and width of the images, which occupy the top-left corner of `pixels`."""

    @classmethod
    def from_pixels(cls, pixels: Tensor) -> _PaddedImages:
        lengths = [torch.scalar_tensor(length, device=pixels.device) for length in pixels.shape[2:]]
        return cls(pixels, torch.stack(lengths))


def preprocess_images(images: Tensor, model: Model, backbone: Backbone, view_size: int | None) -> Tensor:
    """From uint8 `[N, H, W, 3]` to float32 `[N, 3, size, size]`: `backbone`'s pixels in `model.classify`."""
    batch = _PaddedImages.from_pixels(images.float().permute(0, 3, 1, 2))
    is_stretched, description = model.transform.resize == "stretch", backbone.description
    for size in filter(None, (Variant(model.variant).image_size, model.image_size)):
        batch = _resize_to_square(batch, size, is_stretched)
    if view_size:
        view = _resize_to_square(batch, view_size, is_stretched)
        return _resize_to_square(view, backbone.size, is_stretched).pixels
    size = description.uncropped_size
    if description.squash and model.image_size is None:
        batch = _fit_in_square(batch, max(SQUASH_SOURCE_SIZE, size), is_stretched)
        pixels = _resample(batch, batch.shape.new_full([2], size), size, round_rows=False)
    else:
        pixels = _resize_to_square(batch, size, is_stretched).pixels
    return description.crop_center(pixels)


def _resize_to_square(batch: _PaddedImages, size: int, is_stretched: bool) -> _PaddedImages:
    """`ImageTransform.resize_to_square`."""
    square_shape = batch.shape.new_full([2], size)
    if is_stretched:
        return _PaddedImages(_resample(batch, square_shape, size), square_shape)
    # Adding 0.5 keeps an integer quotient from being rounded down.
    shape = ((size * batch.shape + 0.5) / batch.shape.min()).floor()
    return _PaddedImages(_resample(batch, shape, size, offset=((shape - size) / 2).round()), square_shape)


def _fit_in_square(batch: _PaddedImages, size: int, is_stretched: bool) -> _PaddedImages:
    """`ImageTransform.render_square` with `uncropped=True`."""
    max_length = batch.shape.max()
    shape = max_length.expand(2) if is_stretched else batch.shape
    shape = (shape * max_length.clamp(max=size) / max_length).round().clamp(min=1)
    return _PaddedImages(_resample(batch, shape, size), shape)


def _resample(
    batch: _PaddedImages, shape: Tensor, size: int, *, offset: Tensor | None = None, round_rows: bool = True
) -> Tensor:
    """Resize to `shape` with antialiased bicubic interpolation, and return the `size` × `size` pixels at `offset`."""
    offset = torch.zeros_like(shape) if offset is None else offset
    vertical, horizontal = (
        _compute_weights(batch.pixels.shape[2 + axis], batch.shape[axis], shape[axis], offset[axis], size)
        for axis in (0, 1)
    )
    rows = batch.pixels @ horizontal.T
    return _round_to_8_bits(vertical @ (_round_to_8_bits(rows) if round_rows else rows))


def _compute_weights(
    padded_length: int, input_length: Tensor, output_length: Tensor, offset: Tensor, size: int
) -> Tensor:
    """`[size, padded_length]`: each input pixel's weight in each output pixel, along one axis."""
    scale, a = input_length / output_length, CUBIC_COEFFICIENT
    input_centers = torch.arange(padded_length, device=scale.device).float() + 0.5
    # The minimum keeps the padding's weights from summing to zero.
    output_centers = torch.minimum((torch.arange(size, device=scale.device) + offset + 0.5) * scale, input_length)
    x = ((input_centers - output_centers[:, None]).abs() / scale.clamp(min=1)).clamp(max=2)
    weights = torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
    weights = weights * (input_centers < input_length)
    return weights / weights.sum(1, keepdim=True)


def _round_to_8_bits(pixels: Tensor) -> Tensor:
    return (pixels + 0.5).floor().clamp(0, 255)
