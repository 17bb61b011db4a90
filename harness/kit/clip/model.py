"""open_clip's models as backbones, with access to their towers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy import open_clip

from harness.api import registry
from harness.api.images import Images
from harness.api.method import Task
from harness.api.settings import Config
from harness.kit.clip import class_names
from harness.kit.clip.towers import ClassTokenEncoder, ImageTower, ImageTrunk, TextTower
from harness.kit.parallel import parallel_map
from harness.kit.pretrained.backbone import Backbone, Encode, Quantization, get_instance, isolate_construction
from harness.kit.pretrained.description import Description, check_name, get_description
from harness.kit.pretrained.int8 import Int8Encoder
from harness.kit.pretrained.names import DEFAULT_BACKBONE, BackboneName, is_open_clip_name
from harness.utils.errors import InputError
lazy from harness.kit.clip import building, resolving

type TowerKind = Literal["image", "text"]
_STANDARD_TOWERS = {
    "image": "a vision transformer that pools its class token",
    "text": "a causal text transformer that pools its end token",
}


class ClipConfig(Config):
    """For a method that needs an open_clip model."""

    required_towers: ClassVar[tuple[TowerKind, ...]] = ()
    """Which of `Clip.image_tower` and `Clip.text_tower` the method uses. A backbone without one is rejected early."""

    backbone: BackboneName = DEFAULT_BACKBONE
    """An open_clip model: a short name, `MODEL:TAG`, `MODEL:/path/to/weights`, `MODEL:random`, `MODEL` or a file."""

    def check_backbone(self) -> None:
        check_clip_name(self.backbone)
        name = _expand_clip_name(self.backbone)
        for kind in self.required_towers:
            # A file alone has no architecture until it is read, so `Clip` checks it later.
            if (model := resolving.find_architecture(name)) and not building.has_standard_tower(model, kind):
                raise _create_tower_error(name, kind)

    def check_class_names(self, task: Task) -> None:
        check_class_names(self.backbone, task)


def load(
    backbone: str, device: torch.device | str, *, dtype: torch.dtype | None = None, quantization: Quantization = "none"
) -> Clip:
    """`load_backbone` for a method that needs an open_clip model's towers.

    `dtype` is that of the large matrices, by default the fastest for the device.
    """
    return get_instance(Clip, describe_clip(backbone), device, dtype, quantization=quantization)


def describe_clip(name: str) -> Description:
    return get_description(_expand_clip_name(name), _parse_name)


def check_clip_name(name: str) -> None:
    """Raise `InputError` unless `name` is an open_clip model, without downloading or reading weights."""
    check_name(_expand_clip_name(name), _parse_name)


def check_class_names(name: str, task: Task) -> None:
    """Check that the open_clip model `name` can read and distinguish the task's class names."""
    class_names.check_tokens(describe_clip(name), task)


def _create_tower_error(name: str, kind: TowerKind) -> InputError:
    return InputError(
        f"it needs {_STANDARD_TOWERS[kind]}, as in clip-b16, and {registry.shorten_backbone_name(name)} has another "
        f"kind of {kind} tower"
    )


def _expand_clip_name(name: str) -> str:
    name = registry.expand_backbone_name(name)
    if not is_open_clip_name(name):
        raise InputError(
            f"{registry.shorten_backbone_name(name)} is not a CLIP model, and this method needs one, such as clip-b16. "
            "To change the backbone of one method only, use --set METHOD.backbone=NAME."
        )
    return name


def _parse_name(name: str) -> Callable[[], Description]:
    # Passing `resolving.parse_name` itself would import open_clip even when the description is cached.
    return resolving.parse_name(name)


class Clip(Backbone):
    """A backbone from open_clip. Each tower is built separately, on first use."""

    has_text_encoder = True

    def build_image_encoder(self) -> nn.Module:
        return building.build_image_tower(self.description)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        return self._text_encoder.encode(texts)

    def image_features(self, images: Images, prompts: Tensor | None = None) -> Tensor:
        """`[len(images), D]` under the model's own preprocessing. Features without `prompts` are cached."""
        if prompts is None or len(images) == 0:
            return super().image_features(images)
        images, tower = images.to(self.device), partial(self.image_tower, prompts=prompts)

        def encode(indices: Tensor) -> Tensor:
            return F.normalize(self._encode_batches(tower, self.read_pixels(images[indices])), dim=-1)

        return self._encode_chunks(encode, torch.arange(len(images)), "encoding images")

    def encode_images(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        """`[N, D]` from pixels `[N, 3, size, size]` between 0 and 255, inside a training step. Nothing is cached."""
        if prompts is None and self.quantization != "none":
            return super().encode_images(pixels)
        tower = self._image_encoder if prompts is None else partial(self.image_tower, prompts=prompts)
        batches = self.normalize(pixels).split(self.batch_size)
        needs_gradient = torch.is_grad_enabled() and (prompts is not None or pixels.requires_grad)
        features = torch.cat([tower(batch) for batch in batches]) if needs_gradient else parallel_map(tower, batches)
        return F.normalize(features, dim=-1)

    @property
    def image_tower(self) -> ImageTower:
        """For prompts and last-block training. Raises `InputError` unless it is CLIP's standard vision transformer."""
        if self.quantization != "none":
            raise InputError(f"The image tower needs quantization=none, got quantization={self.quantization}.")
        if not isinstance(tower := self._image_encoder, ImageTower):
            raise _create_tower_error(self.name, "image")
        return tower

    @property
    def text_tower(self) -> TextTower:
        """For prompts and last-block training. Raises `InputError` unless it is CLIP's standard text transformer."""
        if not isinstance(tower := self._text_encoder, TextTower):
            raise _create_tower_error(self.name, "text")
        return tower

    @property
    def _model_key(self) -> dict[str, Any]:
        return super()._model_key | {"activation": "quick_gelu" if self.description.quick_gelu else "gelu"}

    @cached_property
    def _text_encoder(self) -> TextTower | building.StockTextEncoder:
        with isolate_construction():
            return building.build_text_encoder(self.description, self.dtype).to(self.device)

    def _optimize(self, encoder: nn.Module) -> nn.Module:
        if building.is_standard_image_tower(encoder):
            return ImageTower(encoder, self.dtype)
        return super()._optimize(encoder)

    def _quantize(self, encoder: nn.Module) -> Int8Encoder:
        if not building.is_standard_image_tower(encoder):
            return super()._quantize(encoder)
        tower = ImageTower(encoder, torch.float32)
        for block in tower.blocks:
            block.quantize(self.device)  # type: ignore[operator]
        return Int8Encoder(ImageTrunk(tower), ClassTokenEncoder(tower.last, tower.head), tower.grid**2)

    def _split_last_block(self) -> tuple[Encode, nn.Module]:
        if isinstance(tower := self._image_encoder, ImageTower):
            return tower.trunk, ClassTokenEncoder(tower.last, tower.head)
        return super()._split_last_block()


def imagenet_templates() -> list[str]:
    """OpenAI's 80 prompt templates, in their order, with `{}` for the class name."""
    return [template("{}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]
