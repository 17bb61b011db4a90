"""The baselines' random views: one Pillow image at a time, to uint8 `[3, H, W]`."""

import random
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor
from torchvision import transforms as T

View = Callable[[Image.Image], Tensor]
BICUBIC = T.InterpolationMode.BICUBIC
JITTER = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)


def _apply_affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# Each takes an image, a level from 1 to 9, and a sign.
OPERATIONS: list[Callable[[Image.Image, int, int], Image.Image]] = [
    lambda image, level, sign: image,
    lambda image, level, sign: ImageOps.autocontrast(image),
    lambda image, level, sign: ImageOps.equalize(image),
    lambda image, level, sign: ImageEnhance.Brightness(image).enhance(0.05 + 0.09 * level),
    lambda image, level, sign: ImageEnhance.Color(image).enhance(0.05 + 0.09 * level),
    lambda image, level, sign: ImageEnhance.Contrast(image).enhance(0.05 + 0.09 * level),
    lambda image, level, sign: ImageEnhance.Sharpness(image).enhance(0.05 + 0.09 * level),
    lambda image, level, sign: ImageOps.posterize(image, 4 + int(0.4 * level)),
    lambda image, level, sign: ImageOps.solarize(image, 256 - int(25.6 * level)),
    lambda image, level, sign: image.rotate(3 * level * sign),
    lambda image, level, sign: _apply_affine(image, 1, 0.03 * level * sign, 0, 0, 1, 0),
    lambda image, level, sign: _apply_affine(image, 1, 0, 0, 0.03 * level * sign, 1, 0),
    lambda image, level, sign: _apply_affine(image, 1, 0, int(0.03 * level * sign * image.width), 0, 1, 0),
    lambda image, level, sign: _apply_affine(image, 1, 0, 0, 0, 1, int(0.03 * level * sign * image.height)),
]


def _apply_random_operation(image: Image.Image) -> Image.Image:
    return random.choice(OPERATIONS)(image, random.randint(1, 9), random.choice([-1, 1]))


def _apply_cutout(image: Image.Image, divisor: int = 2) -> Image.Image:
    image, size = image.copy(), image.width // divisor
    left, top = (int(max(0, random.uniform(0, image.width) - size / 2)) for _ in range(2))
    ImageDraw.Draw(image).rectangle((left, top, left + size, top + size), (127, 127, 127))
    return image


def build_flip(*transforms: Callable[[Image.Image], Image.Image]) -> View:
    return T.Compose([T.RandomHorizontalFlip(), *transforms, T.PILToTensor()])


def build_weak(padding: str = "reflect") -> View:
    return build_flip(T.RandomCrop(32, 4, padding_mode=padding))


def build_strong() -> View:
    return build_flip(
        T.RandomCrop(32, 4, padding_mode="reflect"), *[T.RandomApply([_apply_random_operation])] * 2, _apply_cutout
    )


def build_contrastive(blur: bool = True) -> View:
    random_blur = T.RandomApply(
        [lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))], 0.5 * blur
    )
    return build_flip(T.RandomResizedCrop(32, (0.2, 1)), JITTER, T.RandomGrayscale(0.2), random_blur)


def build_small_crop(size: int) -> View:
    random_solarize = T.RandomApply([lambda image: ImageOps.solarize(image, random.randint(1, 256))], 0.2)
    return build_flip(T.RandomResizedCrop(size, (0.3, 0.75)), JITTER, random_solarize, T.RandomEqualize(0.2))


def build_resized_crop(size: int) -> View:
    return build_flip(T.RandomResizedCrop(size, interpolation=BICUBIC))


def build_random_crop(size: int) -> View:
    return build_flip(T.Resize(size * 8 // 7, BICUBIC), T.RandomCrop(size))


def build_padded_crop(size: int, is_strong: bool) -> View:
    """FineSSL's views."""
    crop = [T.Resize(size * 8 // 7), T.RandomCrop(size, size // 8, padding_mode="reflect")]
    distortions = [*[T.RandomApply([_apply_random_operation])] * 2, lambda image: _apply_cutout(image, 14)]
    return build_flip(*crop, *(distortions if is_strong else []))


def build_center_crop(size: int) -> View:
    return T.Compose([T.Resize(size, BICUBIC), T.CenterCrop(size), T.PILToTensor()])


def build_stretch(size: int) -> View:
    """Resize to a square without cropping, as the harness does for a directory of photos."""
    return T.Compose([T.Resize((size, size), BICUBIC), T.PILToTensor()])
