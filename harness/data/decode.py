"""Decode an image file to RGB pixels and a content hash."""

import hashlib
import io
import struct
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from os import cpu_count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError, features

from harness.data import intensity
from harness.data.intensity import IntensityRange
from harness.utils.errors import InputError

ID_BYTES = 16
MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
MAX_ASPECT_RATIO = 100
MAX_SMALL_IMAGE_PIXELS = 128 * 128
# Decoders of these formats differ slightly, so these images are identified by their file bytes.
LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
# By EXIF orientation. `exif_transpose` also rewrites the other tags, and fails on malformed ones from cameras.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SUPPORTS_HEIC = find_spec("pillow_heif") is not None
if SUPPORTS_HEIC:
    import_module("pillow_heif").register_heif_opener()
# `MAX_PIXELS` is the limit. Pillow's default would warn about a 108-megapixel phone photo.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageTooLargeError(InputError):
    """An image exceeds `MAX_PIXELS` or `MAX_FILE_BYTES`."""


class ImageInfo(NamedTuple):
    id: bytes
    height: int
    width: int
    pixels: np.ndarray | None
    """`None` for a large image, whose file is smaller than its decoded pixels."""
    intensity_range: IntensityRange | None = None
    """Set instead of `pixels` for raw values, which cannot be scaled until the data set's range is known."""


def open_rgb(source: str | Path | bytes, intensity_range: IntensityRange | None = None) -> Image.Image:
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    image = Image.open(io.BytesIO(content))
    if intensity_range and (values := _read_raw_values(image, content)) is not None:
        return normalize_image(intensity.scale_to_8_bits(values, intensity_range))
    return normalize_image(image)


def convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise InputError(f"A sample has dtype {pixels.dtype} and shape {pixels.shape}; use uint8 [H, W, 3] or [H, W].")
    return np.ascontiguousarray(pixels if pixels.ndim == 3 else np.stack([pixels] * 3, -1))


def get_jpeg_library() -> str:
    turbo_version = features.version("libjpeg_turbo")
    return f"libjpeg-turbo {turbo_version}" if turbo_version else f"libjpeg {features.version('jpg')}"


def inspect_image(source: str | Path | bytes | np.ndarray, keep_bit_depth: bool = False) -> ImageInfo:
    """Decode an image in full, so that a corrupt one is detected before any model loads.

    With `keep_bit_depth`, an image with more than 8 bits per channel is hashed and measured by its raw values.
    """
    if isinstance(source, np.ndarray):
        pixels = convert_to_rgb(source)
        return ImageInfo(_hash_pixels(pixels), pixels.shape[0], pixels.shape[1], pixels)
    if not isinstance(source, bytes) and Path(source).stat().st_size > MAX_FILE_BYTES:
        raise ImageTooLargeError(f"is larger than the limit of {MAX_FILE_BYTES >> 30} GiB a file")
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise ImageTooLargeError(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
    if keep_bit_depth and (values := _read_raw_values(image, content)) is not None:
        content_hash = _hash_pixels(np.ascontiguousarray(values, "<f4"))  # The same for every format and dtype.
        return ImageInfo(content_hash, values.shape[0], values.shape[1], None, intensity.measure_range(values))
    is_small, is_lossy = image.width * image.height <= MAX_SMALL_IMAGE_PIXELS, image.format in LOSSY_FORMATS
    # Color management libraries also differ slightly.
    hashes_file_bytes = is_lossy or _has_cmyk_profile(image)
    if is_lossy and not is_small:
        size = image.size
        image.draft(None, (1, 1))  # Decoding at 1/8 scale still reads every byte.
        image.load()
        is_transposed = _get_orientation(image) in (5, 6, 7, 8)
        height, width = size if is_transposed else size[::-1]
        return ImageInfo(hashlib.sha256(content).digest()[:ID_BYTES], height, width, None)
    pixels = np.asarray(normalize_image(image))
    content_hash = hashlib.sha256(content).digest()[:ID_BYTES] if hashes_file_bytes else _hash_pixels(pixels)
    return ImageInfo(content_hash, pixels.shape[0], pixels.shape[1], pixels if is_small else None)


def resize_and_center_crop(image: Image.Image, size: int) -> Image.Image:
    """Resize the shorter edge to `size` (bicubic) and center-crop, with torchvision's rounding as in CLIP."""
    if (shorter_edge := min(image.size)) * MAX_ASPECT_RATIO < max(image.size):
        # Upscaling an image with an extreme aspect ratio before cropping could take gigabytes.
        image = ImageOps.fit(image, (shorter_edge, shorter_edge))
    width, height = (int(size * edge / min(image.size)) for edge in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))


def map_in_threads[In, Out](function: Callable[[In], Out], items: Iterable[In], chunk_size: int = 16) -> Iterator[Out]:
    """`map` on every core (Pillow releases the GIL), holding only a few chunks at a time."""
    worker_count, iterator = min(cpu_count() or 1, 16), iter(items)
    pending: deque[Future[list[Out]]] = deque()
    with ThreadPoolExecutor(worker_count) as executor:
        while chunk := list(islice(iterator, chunk_size)):
            pending.append(executor.submit(lambda chunk: [function(item) for item in chunk], chunk))
            if len(pending) > 2 * worker_count:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def normalize_image(image: Image.Image, intensity_range: IntensityRange | None = None) -> Image.Image:
    """Convert to 8-bit RGB with the EXIF orientation applied, and transparency composited on white."""
    image = load_upright(image)
    if image.mode == "F" and not intensity_range:
        raise ValueError("floating-point pixels have no standard range; save it with 8 or 16 bits")
    if intensity.has_wide_mode(image):
        image = intensity.scale_to_8_bits(np.asarray(image), intensity_range or intensity.UINT16_RANGE)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if _has_cmyk_profile(image):
        with suppress(ImageCms.PyCMSError, OSError):  # Ignore an unreadable profile, as viewers do.
            image = ImageCms.applyTransform(image, _build_cmyk_transform(image.info["icc_profile"])) or image
    return image if image.mode == "RGB" else image.convert("RGB")


def describe_decode_error(error: Exception) -> str:
    """The `Skipped.reason` for an error from `inspect_image`."""
    if isinstance(error, InputError):
        return str(error)
    return "is not an image" if isinstance(error, UnidentifiedImageError) else f"cannot be read: {error}"


def load_upright(image: Image.Image) -> Image.Image:
    image.load()
    orientation = _get_orientation(image)
    return image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image


def _read_raw_values(image: ImageFile.ImageFile, content: bytes) -> np.ndarray | None:
    """The upright values of `image`, just opened from `content`, or `None` if it has 8 bits per channel."""
    if intensity.is_16_bit_color(image):
        high_bytes = np.asarray(load_upright(image)).astype(np.uint16)
        return high_bytes << 8 | np.asarray(load_upright(intensity.open_low_bytes(content)))
    return np.asarray(load_upright(image)) if intensity.has_wide_mode(image) else None


def _get_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError, struct.error:  # Ignore unreadable EXIF data, as viewers do.
        return 1


def _has_cmyk_profile(image: Image.Image) -> bool:
    """Without its ICC profile, a CMYK image converts to oversaturated RGB."""
    return image.mode == "CMYK" and bool(image.info.get("icc_profile"))


@lru_cache(maxsize=8)
def _build_cmyk_transform(profile: bytes) -> ImageCms.ImageCmsTransform:
    # Without its cache of the last pixel, a transform can be shared by threads.
    cmyk_profile, srgb_profile = io.BytesIO(profile), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(cmyk_profile, srgb_profile, "CMYK", "RGB", flags=ImageCms.Flags.NOCACHE)


def _hash_pixels(pixels: np.ndarray) -> bytes:
    content_hash = hashlib.sha256(f"{pixels.shape[0]}x{pixels.shape[1]}:".encode())
    content_hash.update(pixels.data)
    return content_hash.digest()[:ID_BYTES]
