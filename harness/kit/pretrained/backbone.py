"""The interface of every backbone, with the batching and caching that they share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.api.images import Images, resize
from harness.kit.feature_cache import cached_features
from harness.kit.parallel import get_worker_count, parallel_map
from harness.kit.pretrained import int8
from harness.kit.pretrained.description import Description
from harness.kit.pretrained.modules import AutocastEncoder, PixelEncoder, disable_autocast
from harness.training_loop.run_metadata import used_weights, warn
from harness.utils import files, hardware
from harness.utils.errors import InputError
from harness.utils.logging import show_progress
lazy from harness.kit.networks import Normalize
lazy from harness.kit.pretrained import timm_vit

Finetune = Literal["head", "last_block", "all"]
Quantization = Literal["none", "int8"]
type Encode = Callable[[Tensor], Tensor]

# Part of every cache key. Increment when any backbone's outputs change.
REVISION = 1
# A method's backbone, and its text backbone or auxiliary model.
INSTANCE_CACHE_SIZE = 2
# On a CPU, a few images saturate the matrix products, and their activations fit in the processor's cache.
IMAGE_BATCH_SIZES = {"cpu": 4, "cuda": 256}
TEXT_BATCH_SIZE = 512
RANDOM_SEED = 0
# A backbone that stretches images reads them at up to this size first.
SQUASH_SOURCE_SIZE = 512


class Backbone(ABC):
    """A frozen pre-trained model. Its networks are built only when an output is missing from the feature cache.

    Features are float32, on the device, and of unit length unless stated. A subclass implements
    `build_image_encoder`, and `encode_texts` if it sets `has_text_encoder`.
    """

    has_text_encoder = False
    quantization: Quantization = "none"
    """That of the frozen image encoder. The text encoder always runs in `dtype`."""

    def __init__(self, description: Description, device: torch.device, dtype: torch.dtype) -> None:
        self.description, self.device, self.dtype = description, device, dtype
        self.name, self.size, self.scale = description.name, description.size, description.logit_scale
        self.weights_path = Path(description.weights.path) if description.weights else None
        self.batch_size = IMAGE_BATCH_SIZES[device.type]

    @abstractmethod
    def build_image_encoder(self) -> nn.Module:
        """A new float32 network on the CPU, with its weights: normalized `[N, 3, size, size]` images to `[N, D]`."""

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Unnormalized, uncached features `[len(texts), D]`."""
        raise InputError(f"The backbone {self.name} has no text encoder.")

    @property
    def key(self) -> dict[str, Any]:
        """A JSON value with everything that the outputs depend on. Extend it for `cached_features`."""
        description = self.description
        resize_mode = "bicubic squash" if description.squash else "bicubic centre"
        key = {**self._model_key, "preprocessing": [resize_mode, self.size, description.mean, description.std]}
        if self.quantization == "int8":
            key["precision"] = [self.device.type, "int8", int8.REVISION]
        return key

    @cached_property
    def feature_dim(self) -> int:
        # A blank image's feature is cached like any other, so later runs build no network for this.
        blank = torch.zeros(1, 3, self.size, self.size, dtype=torch.uint8)
        return self.image_features(Images.from_tensor(blank)).shape[1]

    @cached_property
    def normalize(self) -> nn.Module:
        """Maps pixels between 0 and 255 to the image encoder's input."""
        with torch.inference_mode(False):
            return Normalize(self.description.mean, self.description.std).to(self.device)

    def image_features(self, images: Images) -> Tensor:
        """`[len(images), feature_dim]` under the model's own preprocessing, through the feature cache."""
        if len(images) == 0:
            return torch.empty(0, self.feature_dim, device=self.device)
        images = images.to(self.device)

        def encode(indices: np.ndarray) -> Tensor:
            return F.normalize(self.encode_frozen(self.read_pixels(images[indices]), "head"), dim=-1)

        features = cached_features(self.key, images.ids, encode, batch_size=self._chunk_size, title="encoding images")
        return features.to(self.device)

    def read_pixels(self, images: Images) -> Tensor:
        """uint8 `[len(images), 3, size, size]`, resized as in the model's own preprocessing."""
        return self.description.crop_center(self._resize_images(images, self.description.uncropped_size))

    def view_features(self, views: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
        """`[len(positions), D]` of the pixels that `views` returns for each batch of indices. Nothing is cached."""

        def encode(indices: Tensor) -> Tensor:
            # Sampled per batch, so that the views do not depend on the worker count.
            return self.encode_images(torch.cat([views(batch) for batch in indices.split(self.batch_size)]))

        return self._encode_chunks(encode, positions, "encoding views")

    def encode_images(self, pixels: Tensor) -> Tensor:
        """`[N, feature_dim]` from uint8 squares, such as augmented views. Nothing is cached."""
        return F.normalize(self.encode_frozen(pixels, "head"), dim=-1)

    def text_features(self, texts: Sequence[str], *, normalize: bool = True) -> Tensor:
        """`[len(texts), feature_dim]`, through the feature cache."""
        if not texts:
            return self.text_features([""])[:0]

        def encode(indices: np.ndarray) -> Tensor:
            with disable_autocast(self.device):
                return self.encode_texts([texts[index] for index in indices])

        # Rounding depends on which texts are batched together, so the key covers the whole list and ids are indices.
        key = {**self._model_key, "texts": files.hash_json(list(texts))}
        ids = np.arange(len(texts), dtype="<u8")[:, None].view(np.uint8)
        features = cached_features(key, ids, encode, batch_size=TEXT_BATCH_SIZE, title="encoding texts").to(self.device)
        return F.normalize(features, dim=-1) if normalize else features

    def ensemble_features(
        self, names: Sequence[str], templates: Sequence[str], *, normalize_each: bool = True
    ) -> Tensor:
        """`[len(names), feature_dim]`: each name's mean feature over `templates`, in which `{}` stands for the name."""
        texts = [template.replace("{}", name) for template in templates for name in names]
        features = self.text_features(texts, normalize=normalize_each)
        return F.normalize(features.unflatten(0, (len(templates), len(names))).mean(0), dim=-1)

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        """Cosines times `scale`, `[images, texts]`. Always float32: bf16 would round them to multiples of 1/8."""
        with disable_autocast(image_features.device):
            return self.scale * F.normalize(image_features, dim=-1) @ F.normalize(text_features, dim=-1).T

    def compute_zero_shot_logits(self, images: Images, prompts: Sequence[str]) -> Tensor:
        """`[len(images), len(prompts)]`, from cached features."""
        text_features = self.text_features(prompts)
        return self.logits(self.image_features(images), text_features)

    def encode_frozen(self, pixels: Tensor, finetune: Finetune) -> Tensor:
        """Run the layers that `finetune` leaves frozen on uint8 `[N, 3, S, S]`, resized to `size`. Nothing is cached.

        Returns unnormalized float32 features `[N, feature_dim]` for `head`, the last block's input tokens `[N, L, W]`
        for `last_block`, and `pixels` itself for `all`.
        """
        self._check_finetune(finetune)
        if finetune == "all":
            return pixels
        return self._encode_batches(self._image_encoder if finetune == "head" else self._split_last_block()[0], pixels)

    def build_trainable(self, finetune: Finetune) -> nn.Module:
        """A new copy of the layers that `finetune` trains, from `encode_frozen`'s output to unnormalized features."""
        self._check_finetune(finetune)
        if finetune == "head":
            return nn.Identity()
        if finetune == "last_block":
            module = copy.deepcopy(self._split_last_block()[1])
        else:
            with isolate_construction():
                module = PixelEncoder(self.size, copy.deepcopy(self.normalize), self.build_image_encoder())
        return module.to(self.device).train().requires_grad_(True)

    @property
    def _model_key(self) -> dict[str, Any]:
        weights = self.description.weights
        return {
            "revision": REVISION,
            "weights": weights.sha256 if weights else f"random, drawn by torch {torch.__version__}",
            "architecture": self.description.architecture,
            "precision": [self.device.type, str(self.dtype)],
        }

    @property
    def _chunk_size(self) -> int:
        """Images per `parallel_map` call: several batches per worker, so that workers are seldom idle."""
        return self.batch_size * (4 * get_worker_count(self.device) if self.device.type == "cpu" else 1)

    @cached_property
    def _image_encoder(self) -> nn.Module:
        with isolate_construction():
            convert = self._quantize if self.quantization == "int8" else self._optimize
            return convert(self.build_image_encoder().eval().requires_grad_(False)).to(self.device)

    def _quantize(self, encoder: nn.Module) -> int8.Int8Encoder:
        """Convert a frozen encoder for inference with int8 blocks. Its other layers stay in float32."""
        if (transformer := timm_vit.find_transformer(encoder)) is None:
            raise InputError(
                "quantization=int8 needs a vision transformer such as clip-b16 or dinov2-small, and "
                f"{self.name} has another architecture."
            )
        last_block = timm_vit.TimmLastBlock(encoder)
        blocks = transformer.blocks[:-1] if last_block.class_token_only else transformer.blocks
        int8.quantize_blocks(blocks, self.device)
        return int8.Int8Encoder(timm_vit.TimmTrunk(transformer), last_block, transformer.patch_embed.num_patches)

    def _optimize(self, encoder: nn.Module) -> nn.Module:
        """Convert a frozen encoder for inference in `dtype`."""
        if (transformer := timm_vit.find_transformer(encoder)) is not None:
            timm_vit.cast_trunk(transformer, self.dtype)
        return AutocastEncoder(encoder, self.dtype)

    def _split_last_block(self) -> tuple[Encode, nn.Module]:
        """The frozen encoder's layers before its last block, and the rest."""
        encoder = self._image_encoder.get_submodule("source")
        if (transformer := timm_vit.find_transformer(encoder)) is None:
            raise InputError(
                "Training the last block needs a vision transformer such as clip-b16 or dinov2-small, and "
                f"backbone={self.name} has another architecture."
            )
        return AutocastEncoder(timm_vit.TimmTrunk(transformer), self.dtype), timm_vit.TimmLastBlock(encoder)

    def _resize_images(self, images: Images, size: int) -> Tensor:
        if not self.description.squash or images.side is not None:
            return images.pixels(size)
        pixels, shapes = images.uncropped(max(SQUASH_SOURCE_SIZE, size))
        squares = [
            F.interpolate(image[None, :, :height, :width].float(), size, mode="bicubic", antialias=True)
            for image, (height, width) in zip(pixels[:], shapes.tolist(), strict=True)
        ]
        return torch.cat(squares).round().clamp(0, 255).to(torch.uint8)

    @torch.no_grad()
    def _encode_chunks(self, encode: Encode, indices: Tensor, title: str) -> Tensor:
        features = []
        with show_progress(title, len(indices)) as advance:
            for chunk in indices.split(self._chunk_size):
                features.append(encode(chunk))
                advance(len(chunk))
        return torch.cat(features)

    @torch.no_grad()
    def _encode_batches(self, encode: Encode, pixels: Tensor) -> Tensor:
        normalize, image_count = self.normalize, len(pixels)
        batch_size = (
            max(self.batch_size, encode.min_batch_size) if isinstance(encode, int8.Int8Encoder) else self.batch_size
        )
        # Pad to `batch_size`, so that rounding does not depend on the other images in the batch.
        padding = -image_count % batch_size if image_count else batch_size
        batches = F.pad(pixels.to(self.device), (0, 0, 0, 0, 0, 0, 0, padding)).split(batch_size)
        # Float rounding varies with the thread count, and quantization amplifies a difference in the last bit.
        is_int8 = self.quantization == "int8"
        outputs = parallel_map(
            lambda batch: encode(normalize(resize(batch, self.size))), batches, single_threaded=is_int8
        )
        return outputs[:image_count]

    def _check_finetune(self, finetune: str) -> None:
        if finetune not in get_args(Finetune):
            raise ValueError(f"finetune={finetune!r}, expected one of {', '.join(get_args(Finetune))}.")
        if finetune != "head" and self.quantization != "none":
            raise InputError(f"quantization={self.quantization} needs finetune=head, got finetune={finetune}.")


@contextmanager
def isolate_construction() -> Iterator[None]:
    """Build a network independently of the caller's random generator, autocast state and inference mode."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), disable_autocast(torch.device("cpu")):
        torch.default_generator.manual_seed(RANDOM_SEED)
        yield


def get_instance[T: Backbone](
    cls: type[T],
    description: Description,
    device: torch.device | str,
    dtype: torch.dtype | None = None,
    quantization: Quantization = "none",
) -> T:
    """The process's shared instance of a backbone. Its weights' hash and warnings go into the run's record."""
    if quantization not in get_args(Quantization):
        raise ValueError(f"quantization={quantization!r}, expected one of {', '.join(get_args(Quantization))}.")
    used_weights(description.name, description.weights.sha256 if description.weights else None)
    for message in description.warnings:
        warn(message)
    device = torch.device(device)
    if quantization == "int8" and not hardware.has_int8_kernel(device):
        warn(
            f"There is no int8 kernel for this {device.type.upper()} device, so quantization=int8 is emulated in "
            "float32. That keeps its accuracy, and is slower than quantization=none."
        )
    return _create_instance(cls, description, device, dtype or hardware.compute_dtype(device), quantization)


@lru_cache(INSTANCE_CACHE_SIZE)
def _create_instance(
    cls: Any, description: Description, device: torch.device, dtype: torch.dtype, quantization: Quantization
) -> Any:
    backbone = cls(description, device, dtype)
    # Not a constructor argument, since a plugin's subclass may define `__init__`.
    backbone.quantization = quantization
    return backbone
