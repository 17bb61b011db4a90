"""Pillow's geometric operations on uint8 `[B, 3, H, W]` batches, each with parameters of its own for every image.

Pairs such as `corner` and `extent` are `[B, 2]`: rows first, then columns.
"""

from typing import Literal

import torch
from torch import Tensor

Interpolation = Literal["bicubic", "bilinear"]
Padding = Literal["reflect", "zeros"]


def shift(pixels: Tensor, offset: Tensor, mirrored: Tensor, padding: Padding = "reflect") -> Tensor:
    """The window of the padded image whose corner lies at `offset`, mirrored where `mirrored` is set."""
    if padding not in ("reflect", "zeros"):
        raise ValueError(f"padding must be 'reflect' or 'zeros', got {padding!r}")
    height, width = pixels.shape[2:]
    rows = offset[:, :1] + torch.arange(height, device=pixels.device)
    columns = offset[:, 1:] + _get_columns(width, mirrored)
    inner_rows, inner_columns = _reflect(rows, height), _reflect(columns, width)
    planes = torch.arange(len(pixels) * 3, device=pixels.device).view(-1, 3, 1)
    shifted = pixels.reshape(-1, width).index_select(0, (planes * height + inner_rows[:, None]).flatten())
    shifted = shifted.view(pixels.shape).gather(3, inner_columns[:, None, None].expand(pixels.shape))
    return shifted if padding == "reflect" else shifted * _build_mask(rows == inner_rows, columns == inner_columns)


def cutout(pixels: Tensor, corner: Tensor, extent: tuple[int, int], value: int = 127) -> Tensor:
    """Fill a rectangle, clipped to the image."""
    rows = torch.arange(pixels.shape[2], device=pixels.device) - corner[:, :1]
    columns = torch.arange(pixels.shape[3], device=pixels.device) - corner[:, 1:]
    inside = _build_mask((rows >= 0) & (rows < extent[0]), (columns >= 0) & (columns < extent[1]))
    # On a CPU, byte arithmetic is several times faster than `where`.
    return (pixels * (1 - inside)).add_(inside * value)


def affine(pixels: Tensor, degrees: Tensor, shear: Tensor, offset: Tensor) -> Tensor:
    """Nearest-neighbor resampling that leaves uncovered pixels black.

    `degrees` turns anticlockwise about the center. The source of pixel (y, x) moves by `offset`, and by `shear` times
    (x, y). With only one of the three set, this is Pillow's `rotate` or its affine `transform`.
    """
    height, width = pixels.shape[2:]
    angle = degrees.double().deg2rad().view(-1, 1, 1)
    cos, sin = angle.cos(), angle.sin()
    shear, offset = shear.double()[..., None, None], offset.double()[..., None, None]
    y = torch.arange(height, device=pixels.device, dtype=torch.int32)[:, None]
    x = torch.arange(width, device=pixels.device, dtype=torch.int32)

    def compute_source_indices(per_row: Tensor, per_column: Tensor, origin: Tensor) -> Tensor:
        # Pillow's 16.16 fixed point, which decides the ties.
        terms = (per_row, per_column, origin + (per_row + per_column) / 2)
        per_row, per_column, origin = ((term * 65536 + 0.5).floor().int() for term in terms)
        return (origin + per_row * y + per_column * x) >> 16

    rows = compute_source_indices(cos, sin + shear[:, 0], offset[:, 0] + (height - cos * height - sin * width) / 2)
    columns = compute_source_indices(shear[:, 1] - sin, cos, offset[:, 1] + (width - cos * width + sin * height) / 2)
    inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    index = (inner_rows * width + inner_columns).long().flatten(1)[:, None].expand(-1, 3, -1)
    covered = ((rows == inner_rows) & (columns == inner_columns)).to(torch.uint8)
    return pixels.flatten(2).gather(2, index).view(pixels.shape) * covered[:, None]


def crop_and_resize(
    pixels: Tensor, corner: Tensor, extent: Tensor, size: int, mirrored: Tensor, interpolation: Interpolation
) -> Tensor:
    """Cut out a box and resize it to a square, with antialiasing. Pixels outside the box have no effect."""
    return _resample(pixels, corner, extent, extent / size, torch.zeros_like(corner), size, mirrored, interpolation)


def resize_and_crop(
    pixels: Tensor, extent: Tensor, resized: Tensor, corner: Tensor, size: int, mirrored: Tensor
) -> Tensor:
    """Resize the top-left `extent` to `resized` (bicubic), and cut out the square at `corner` of the result."""
    return _resample(pixels, torch.zeros_like(corner), extent, extent / resized, corner, size, mirrored, "bicubic")


def filter_separably(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Mix columns by `[B, W', W]` weights, then rows by `[B, H', H]`, rounding to 8 bits after each as Pillow does."""
    with torch.autocast(pixels.device.type, enabled=False):
        filtered = (pixels.float().flatten(1, 2) @ columns.mT).add_(0.5).floor_().clamp_(0, 255)
        filtered = rows[:, None] @ filtered.unflatten(1, (3, -1))
    return filtered.add_(0.5).clamp_(0, 255).to(torch.uint8)


def _resample(
    pixels: Tensor,
    start: Tensor,
    extent: Tensor,
    scale: Tensor,
    output_offset: Tensor,
    size: int,
    mirrored: Tensor,
    interpolation: Interpolation,
) -> Tensor:
    if interpolation not in ("bicubic", "bilinear"):
        raise ValueError(f"interpolation must be 'bicubic' or 'bilinear', got {interpolation!r}")

    def compute_weights(axis: int, outputs: Tensor) -> Tensor:
        step = scale[:, axis, None]
        inputs = torch.arange(pixels.shape[2 + axis], device=pixels.device) - start[:, axis, None]
        centers = (outputs + output_offset[:, axis, None] + 0.5) * step
        # Coordinates outside the box are moved out of every kernel's support.
        inputs = torch.where((inputs >= 0) & (inputs < extent[:, axis, None]), inputs + 0.5, -1e9)
        distance = (inputs[:, None] - centers[:, :, None]).abs_().div_(step.clamp(min=1)[:, None])
        kernel = _evaluate_cubic(distance) if interpolation == "bicubic" else (1 - distance).clamp_(min=0)
        return kernel.div_(kernel.sum(2, keepdim=True))

    rows, columns = torch.arange(size, device=pixels.device), _get_columns(size, mirrored)
    return filter_separably(pixels, compute_weights(0, rows), compute_weights(1, columns))


def _evaluate_cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = −0.5, times two. Its two pieces are each zero where the other applies."""
    near, far = distance.clamp(max=1), distance.clamp(1, 2)
    return (near * 3).sub_(5).mul_(near).mul_(near).add_(2).add_((1 - far).mul_(far.sub_(2).square_()))


def _get_columns(width: int, mirrored: Tensor) -> Tensor:
    columns = torch.arange(width, device=mirrored.device)
    return torch.where(mirrored[:, None], width - 1 - columns, columns)


def _reflect(indices: Tensor, length: int) -> Tensor:
    # The clamp changes no valid index. Without it, Inductor's range analysis fails if the shifted image is sliced.
    return (length - 1 - (length - 1 - indices.abs()).abs()).clamp(0, length - 1)


def _build_mask(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.to(torch.uint8)[:, None, :, None] * columns.to(torch.uint8)[:, None, None, :]
