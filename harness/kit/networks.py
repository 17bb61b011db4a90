"""The convolutional networks that semi-supervised methods train from scratch."""

import re
from collections import OrderedDict
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from pydantic import Field, field_validator
from torch import Tensor, nn

from harness.api.images import Pixels
from harness.api.settings import Config
from harness.utils.errors import InputError

STATISTICS_IMAGE_COUNT = 10_000
MAX_SMALL_IMAGE_SIZE = 64
NEGATIVE_SLOPE = 0.1


class Normalize(nn.Module):
    """uint8 pixels to channels-last floats. `mean` and `std` are per channel, on a scale of 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor | tuple[float, ...], std: Tensor | tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.as_tensor(mean, dtype=torch.float32).reshape(3, 1, 1))
        self.register_buffer("std", torch.as_tensor(std, dtype=torch.float32).reshape(3, 1, 1))

    @classmethod
    def of(cls, pixels: Pixels) -> Normalize:
        """With the statistics of up to 10,000 evenly spaced images, on their device."""
        if len(pixels) == 0:
            raise InputError("Cannot estimate color statistics: the split has 0 training images.")
        indices = torch.arange(0, len(pixels), -(-len(pixels) // STATISTICS_IMAGE_COUNT))
        batches = (pixels[batch_indices] for batch_indices in indices.split(256))
        counts = torch.stack(
            [torch.stack([_compute_histogram(batch[:, c]) for c in range(3)]) for batch in batches]
        ).sum(0)
        frequencies = counts.double() / counts.sum(1, keepdim=True)
        levels = torch.arange(256, device=counts.device) / 255
        mean = (frequencies * levels).sum(1)
        std = (frequencies * (levels - mean[:, None]) ** 2).sum(1).sqrt()
        # A constant channel must not divide by zero.
        return cls(mean, std.clamp(min=1 / 255))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() - 255 * self.mean) / (255 * self.std)).contiguous(memory_format=torch.channels_last)


def _compute_histogram(values: Tensor) -> Tensor:
    return values.flatten().bincount(minlength=256)


class Network(nn.Module):
    """A `body` that makes feature maps, their global mean, and a linear `head`."""

    def __init__(self, body: nn.Module, feature_width: int, num_outputs: int) -> None:
        super().__init__()
        self.body = body
        self.feature_width = feature_width
        self.head: nn.Module = nn.Linear(feature_width, num_outputs)

    def features(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self.body(images), 1).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class WideBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int, norm_momentum: float, is_first_stage: bool
    ) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels, momentum=norm_momentum)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(out_channels, momentum=norm_momentum)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.shortcut = (
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            if in_channels != out_channels or stride > 1
            else None
        )
        # The port skips `norm1` where a later stage begins. Its unused parameters are kept, so that counts agree.
        self.activates_input = is_first_stage or self.shortcut is None

    def forward(self, inputs: Tensor) -> Tensor:
        activated = F.leaky_relu(self.norm1(inputs), NEGATIVE_SLOPE, inplace=True) if self.activates_input else inputs
        residual = self.conv2(F.leaky_relu(self.norm2(self.conv1(activated)), NEGATIVE_SLOPE, inplace=True))
        return residual + (inputs if self.shortcut is None else self.shortcut(activated))


class WideResNet(Network):
    """The Wide ResNet of kekmodel's FixMatch port. `depth` counts three stages: WRN-37-2 is `depth=28, stages=4`."""

    def __init__(
        self,
        num_outputs: int,
        *,
        depth: int = 28,
        width: int = 2,
        stages: int = 3,
        first_stride: int = 1,
        norm_momentum: float = 0.001,
    ) -> None:
        if depth < 10 or (depth - 4) % 6:
            raise ValueError(f"A Wide ResNet's depth is 10, 16, 22, 28 and so on, got {depth}")
        layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)]
        channels = 16
        for stage in range(stages):
            for block in range((depth - 4) // 6):
                stride = 1 if block else 2 if stage else first_stride
                layers.append(
                    WideBlock(channels, 16 * width << stage, stride, norm_momentum, is_first_stage=stage == 0)
                )
                channels = 16 * width << stage
        layers += [nn.BatchNorm2d(channels, momentum=norm_momentum), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)]
        super().__init__(nn.Sequential(*layers), channels, num_outputs)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight)
                nn.init.zeros_(module.bias)


class ResNet(Network):
    """torchvision's ResNet, whose layer names `body` keeps. `small_images` gives a 3x3 stem and no max-pool."""

    def __init__(
        self, num_outputs: int, *, depth: int = 18, small_images: bool = True, norm_momentum: float = 0.1
    ) -> None:
        if depth not in (18, 50):
            raise ValueError(f"A ResNet's depth is 18 or 50, got {depth}")
        norm = partial(nn.BatchNorm2d, momentum=norm_momentum)
        reference = torchvision.models.get_model(f"resnet{depth}", norm_layer=norm)
        if small_images:
            reference.conv1, reference.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
            nn.init.kaiming_normal_(reference.conv1.weight, mode="fan_out")
        layers = OrderedDict(
            (name, layer) for name, layer in reference.named_children() if name not in ("avgpool", "fc")
        )
        super().__init__(nn.Sequential(layers), reference.fc.in_features, num_outputs)


class Classifier(nn.Module):
    """A network that takes uint8 pixels. Its `head` may be replaced by any module."""

    def __init__(self, normalize: Normalize, network: Network) -> None:
        super().__init__()
        self.normalize = normalize
        self.body = network.body
        self.feature_width = network.feature_width
        self.head = network.head

    def features(self, pixels: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(self.body(self.normalize(pixels)), 1).flatten(1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.features(pixels))


class NetworkConfig(Config):
    """Settings that choose a network. A method's `Config` inherits them."""

    network: str = "wrn-28-2"
    """`wrn-DEPTH-WIDTH`, `resnet-18` or `resnet-50`."""
    image_size: int | None = Field(None, ge=8)
    """The size that images are resized to. By default, their native size."""

    @field_validator("network")
    @classmethod
    def _validate_network(cls, name: str) -> str:
        match = re.fullmatch(r"wrn-([1-9][0-9]+)-[1-9][0-9]*", name)
        if not (name in ("resnet-18", "resnet-50") or (match and (match[1] == "37" or int(match[1]) % 6 == 4))):
            raise ValueError("use resnet-18, resnet-50, or wrn-DEPTH-WIDTH with a depth of 10, 16, 22, 28, ... or 37")
        return name

    def build(self, num_outputs: int, pixels: Pixels, *, norm_momentum: float = 0.1) -> Classifier:
        """A new network on the device of `pixels`, normalizing by their statistics and with a stem for their size."""
        normalize = Normalize.of(pixels)
        family, *numbers = self.network.split("-")
        depth = int(numbers[0])
        network: Network
        if family == "resnet":
            small_images = pixels[:1].shape[-1] <= MAX_SMALL_IMAGE_SIZE
            network = ResNet(num_outputs, depth=depth, small_images=small_images, norm_momentum=norm_momentum)
        else:
            depth, stages = (28, 4) if depth == 37 else (depth, 3)
            width = int(numbers[1])
            network = WideResNet(num_outputs, depth=depth, width=width, stages=stages, norm_momentum=norm_momentum)
        classifier = Classifier(normalize, network)
        return classifier.to(normalize.mean.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
