"""Wrappers around a backbone's network. Saved models hold their import paths and attribute names."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.api.images import resize
from harness.utils import hardware


def disable_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def get_pooled_output(output: Any) -> Tensor:
    """Some of open_clip's towers also return their tokens."""
    if isinstance(output, dict):
        return output["pooled"]
    return output[0] if isinstance(output, tuple) else output


class AutocastEncoder(nn.Module):
    """Runs `source` in `dtype` whatever the caller's autocast state, and returns float32."""

    def __init__(self, source: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.source, self.dtype = source, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        with hardware.autocast(inputs.device, self.dtype):
            return get_pooled_output(self.source(inputs)).float()


class PixelEncoder(nn.Module):
    """A whole image encoder with its preprocessing: uint8 squares of any size to float32 features."""

    def __init__(self, size: int, normalize: nn.Module, encoder: nn.Module) -> None:
        super().__init__()
        self.size, self.normalize, self.encoder = size, normalize, encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return get_pooled_output(self.encoder(self.normalize(resize(pixels, self.size)))).float()
