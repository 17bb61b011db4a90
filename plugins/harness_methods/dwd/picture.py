"""A picture of pool images beside their redrawn versions."""

import torch
import torch.nn.functional as F
from torch import Tensor

import harness

ROWS, PAIRS = 20, 8
TILE, GAP = 48, 6
BACKGROUND, FRAME = (255, 255, 255), (230, 120, 0)


def render_redrawn_pairs(task: harness.Task, redrawn: harness.Images, targets: Tensor) -> Tensor:
    """One row for each of the first classes: a framed labeled image, then pairs of a pool image and its redrawing."""
    row_count = min(task.num_known, ROWS)
    height, pair_width = TILE + 2 * GAP, 2 * TILE + 3 * GAP
    picture = _build_color(BACKGROUND).repeat(1, row_count * height, height + PAIRS * pair_width)
    for label, row in enumerate(picture.split(height, 1)):
        row[:, 1:-1, :height] = _build_color(FRAME)
        for example in _read_tiles(task.labeled, torch.where(task.labels == label)[0][:1]):
            row[:, GAP:-GAP, GAP : GAP + TILE] = example
        indices = torch.where(targets == label)[0][:PAIRS]
        for column, pair in enumerate(
            zip(_read_tiles(task.unlabeled, indices), _read_tiles(redrawn, indices), strict=True)
        ):
            left = height + column * pair_width + 2 * GAP
            row[:, GAP:-GAP, left : left + 2 * TILE] = torch.cat(pair, 2)
    return picture


def _build_color(channels: tuple[int, int, int]) -> Tensor:
    return torch.tensor(channels, dtype=torch.uint8).view(3, 1, 1)


def _read_tiles(images: harness.Images, indices: Tensor) -> Tensor:
    """Small images are enlarged without smoothing, so that the picture shows the pixels as they are."""
    return F.interpolate(images[indices].to("cpu").pixels(min(images.size, TILE)).float(), TILE).to(torch.uint8)
