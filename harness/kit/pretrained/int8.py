"""Linear layers with 8-bit weights and inputs, for frozen vision transformers. They need no calibration data.

Inputs are quantized by token and weights by output channel. A transformer's few outlier channels would take up most of
the 8 bits, so both operands are first multiplied by a block-diagonal Hadamard matrix, as in QuaRot (Ashkboos et al.,
2024). That matrix is orthogonal: it leaves the product unchanged, and spreads each outlier over its block.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.kit.pretrained.modules import disable_autocast
from harness.utils import hardware

# Part of every cache key. Increment when the layers' outputs change.
REVISION = 1
ROTATION_BLOCK_SIZE = 32
MAX_WEIGHT = 127
MAX_INPUT = 255
# With AVX2, a float32 product of more rows than this rounds a row differently depending on its index.
POOLING_BATCH_SIZE = 4


class Int8Linear(nn.Module):
    """An inference-only replacement for `source`, with float32 inputs and outputs."""

    rotation: Tensor
    scales: Tensor
    offsets: Tensor
    integer_weight: Tensor

    def __init__(self, source: nn.Linear, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("rotation", _build_rotation(math.gcd(source.in_features, ROTATION_BLOCK_SIZE)))
        weight, scales = _quantize_weight(self._rotate(source.weight.detach()))
        bias = torch.zeros_like(scales) if source.bias is None else source.bias.detach()
        self.register_buffer("scales", scales)
        self.register_buffer("offsets", torch.stack([weight.sum(1) * scales, bias]))
        self.uses_int8_kernel = hardware.has_int8_kernel(device)
        if self.uses_int8_kernel:
            self.integer_weight = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
            self.zero_points = torch.zeros(len(scales), dtype=torch.int64)
        else:
            self.register_buffer("integer_weight", weight)

    def forward(self, inputs: Tensor) -> Tensor:
        # Each rotated row is approximately `step * integers + minimum`.
        rows = self._rotate(inputs.flatten(0, -2))
        products, steps, minimums = self._multiply_int8(rows) if self.uses_int8_kernel else self._multiply_float(rows)
        outputs = products.mul_(steps).addmm_(F.pad(minimums, (0, 1), value=1), self.offsets)
        return outputs.unflatten(0, inputs.shape[:-1])

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)

    def _multiply_int8(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # This operator quantizes by row in one pass, and appends each row's step and minimum as two float32 values.
        packed = torch.ops.quantized.embedding_bag_byte_prepack(rows)
        integers, ranges = packed[:, :-8].contiguous(), packed[:, -8:].flatten().clone().view(torch.float32)
        products = torch.ops.onednn.qlinear_pointwise(
            integers,
            1.0,
            0,
            self.integer_weight,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return products, ranges[0::2, None], ranges[1::2, None]

    def _multiply_float(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same integers, multiplied in float32."""
        minimums = rows.amin(1, keepdim=True)
        ranges = rows.amax(1, keepdim=True) - minimums
        integers = ((rows - minimums) * (MAX_INPUT / (ranges + 1e-8))).round()
        return F.linear(integers, self.integer_weight) * self.scales, ranges / MAX_INPUT, minimums


class Int8Encoder(nn.Module):
    """Normalized images to features: `trunk` gives the last block's input tokens, and `pooling` does the rest."""

    def __init__(self, trunk: nn.Module, pooling: nn.Module, patch_count: int) -> None:
        super().__init__()
        self.trunk, self.pooling = trunk, pooling
        # Each call of the kernel has a fixed cost, which takes some 400 tokens to amortize.
        self.min_batch_size = 4 if patch_count >= 100 else 8

    def forward(self, inputs: Tensor) -> Tensor:
        with disable_autocast(inputs.device):
            tokens = self.trunk(inputs)
            if tokens.device.type != "cpu":
                return self.pooling(tokens)
            return torch.cat([self.pooling(part) for part in tokens.split(POOLING_BATCH_SIZE)])


def quantize_blocks(blocks: nn.Module, device: torch.device) -> None:
    """Replace every `nn.Linear` in `blocks`, which are on the CPU in float32, for inference on `device`."""
    for parent in list(blocks.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, Int8Linear(child, device))


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers `[N, K]` in float32, and each output channel's scale `[N]`.

    Without VNNI, oneDNN adds each two adjacent products in a saturating int16 (`vpmaddubsw`). So the scale also bounds
    the sum of each pair of weights, by 128 after rounding: 255 × 128 fits. Every processor then gives the exact sum.
    """
    pair_sums = weight[:, 0:-1:2] + weight[:, 1::2]
    bounds = torch.maximum(weight.abs().amax(1), pair_sums.abs_().amax(1))
    scales = (bounds / MAX_WEIGHT).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scales[:, None]).round_(), scales


def _build_rotation(size: int) -> Tensor:
    """An orthogonal Hadamard matrix `[size, size]`, where `size` is a power of 2."""
    matrix = torch.ones(1, 1)
    # Unlike Sylvester's matrix, the 4 × 4 factor does not gather a block's mean into one outlier.
    while len(matrix) < size:
        factor = 1 - 2 * torch.eye(4) if 4 * len(matrix) <= size else torch.tensor([[1.0, 1.0], [1.0, -1.0]])
        matrix = torch.kron(matrix, factor)
    return matrix / math.sqrt(size)
