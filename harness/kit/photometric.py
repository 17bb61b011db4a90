"""Pillow's color operations on uint8 `[B, 3, H, W]` batches, each with one parameter per image (a `[B]` tensor)."""

import torch
from torch import Tensor

from harness.kit.geometric import filter_separably


def brightness(pixels: Tensor, factor: Tensor) -> Tensor:
    return _blend(0.0, pixels, factor)


def color(pixels: Tensor, factor: Tensor) -> Tensor:
    """Saturation: 0 gives the grey image, 1 the original."""
    return _blend(_compute_luma(pixels), pixels, factor)


def contrast(pixels: Tensor, factor: Tensor) -> Tensor:
    mean = _compute_luma(pixels).mean((2, 3), keepdim=True, dtype=torch.float64)
    return _blend((mean + 0.5).floor().float(), pixels, factor)


def sharpness(pixels: Tensor, factor: Tensor) -> Tensor:
    """0 gives a 3x3 smoothing of all but the border, 1 the original."""
    smooth = pixels.float()
    rows = smooth[:, :, :-2] + smooth[:, :, 1:-1] + smooth[:, :, 2:]
    total = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * smooth[:, :, 1:-1, 1:-1]
    smooth[:, :, 1:-1, 1:-1] = (total / 13).round()
    return _blend(smooth, pixels, factor)


def greyscale(pixels: Tensor) -> Tensor:
    return _compute_luma(pixels).byte().repeat(1, 3, 1, 1)


def posterize(pixels: Tensor, bits: Tensor) -> Tensor:
    """Keep the highest `bits` bits."""
    return pixels & _broadcast(256 - (256 >> bits.long())).to(torch.uint8)


def solarize(pixels: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above `threshold`."""
    return pixels ^ ((pixels >= _broadcast(threshold)).to(torch.uint8) * 255)


def autocontrast(pixels: Tensor) -> Tensor:
    """Stretch each channel to the full range."""
    # Doubles, and Pillow's order of operations, decide which way the exact multiples are truncated.
    low, high = pixels.amin((2, 3), keepdim=True).double(), pixels.amax((2, 3), keepdim=True).double()
    flat = low == high
    scale = torch.where(flat, 1.0, torch.full_like(low, 255) / (high - low))
    return pixels.double().mul_(scale).sub_(torch.where(flat, 0.0, low * scale)).byte()


def equalize(pixels: Tensor) -> Tensor:
    """Flatten each channel's histogram."""
    values = pixels.flatten(2).long()
    counts = torch.zeros(*values.shape[:2], 256, device=pixels.device)
    counts.scatter_add_(2, values, counts.new_ones(()).expand_as(values))
    brightest = counts.gather(2, pixels.flatten(2).amax(2, keepdim=True).long())
    step = ((values.shape[2] - brightest) / 255).floor()
    table = (counts.cumsum(2) - counts + (step / 2).floor()) / step.clamp(min=1)
    table = torch.where(step > 0, table.clamp(max=255), torch.arange(256.0, device=pixels.device))
    return table.byte().gather(2, values).view(pixels.shape)


def hue(pixels: Tensor, turn: Tensor) -> Tensor:
    """Rotate the hue by a fraction of the circle, through 8-bit HSV as torchvision does for Pillow images."""
    values = pixels.float()
    red, green, blue = values.split(1, 1)
    high = torch.maximum(torch.maximum(red, green), blue)
    value_range = high - torch.minimum(torch.minimum(red, green), blue)
    arc = torch.where(green == high, 2 * value_range + blue - red, 4 * value_range + red - green)
    arc = torch.where(red == high, green - blue, arc)
    angle = _wrap((arc * 42.5 / value_range.clamp(min=1)).floor(), 255)
    angle = _wrap(angle + _broadcast(turn * 255).trunc().float(), 256)
    chroma = high * (value_range * 255 / high.clamp(min=1)).floor() / 255
    # A channel is full within a sixth of the circle of its own hue, and empty beyond a third.
    hue_distance = (angle / 42.5 - torch.arange(0.0, 6.0, 2.0, device=pixels.device).view(3, 1, 1)).abs_()
    attenuation = (2 - hue_distance.sub_(3).abs_()).clamp_(0, 1)
    return (high + 0.5 - attenuation.mul_(chroma)).byte()


def gaussian_blur(pixels: Tensor, sigma: Tensor) -> Tensor:
    """Pillow's Gaussian blur: three passes of a box with fractional ends, repeating the edge pixels."""
    variance = sigma.float().view(-1, 1, 1) ** 2 / 3
    integer_radius = (((12 * variance + 1).sqrt() - 1) / 2).floor()
    radius = integer_radius + (2 * integer_radius + 1) * (integer_radius * (integer_radius + 1) - 3 * variance) / (
        6 * (variance - (integer_radius + 1) ** 2)
    )

    def compute_weights(length: int) -> Tensor:
        indices = torch.arange(length, device=pixels.device)
        cumulative_weights = ((indices[1:] - indices[:, None] + radius) / (2 * radius + 1)).clamp(0, 1)
        ends = cumulative_weights.new_zeros(len(pixels), length, 1)
        box = cumulative_weights.diff(prepend=ends, append=ends + 1)
        return box @ box @ box

    with torch.autocast(pixels.device.type, enabled=False):
        return filter_separably(pixels, compute_weights(pixels.shape[2]), compute_weights(pixels.shape[3]))


def _broadcast(parameter: Tensor) -> Tensor:
    return parameter.view(-1, 1, 1, 1)


def _wrap(values: Tensor, period: int) -> Tensor:
    return values - period * (values / period).floor()


def _compute_luma(pixels: Tensor) -> Tensor:
    # Pillow's fixed-point sum stays below 2^24, so float32 holds it exactly.
    red, green, blue = pixels.float().split(1, 1)
    return (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471).add_(32768).div_(65536).floor_()


def _blend(base: Tensor | float, pixels: Tensor, factor: Tensor) -> Tensor:
    return pixels.float().sub_(base).mul_(_broadcast(factor).float()).add_(base).clamp_(0, 255).byte()
