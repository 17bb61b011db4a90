"""Convert one in-memory image to the form that gives it the id and the pixels of the same image as a file."""

import hashlib
import io
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile
lazy import torch

from harness.data import decode, intensity
from harness.utils.errors import InputError

type ImageSource = str | bytes | np.ndarray
"""A file's path, a file's content, or uint8 pixels `[H, W, 3]`."""

CHANNEL_COUNTS = (1, 3, 4)
# Floats that are this far outside [0, 1] still round to 0 or 255.
_FLOAT_TOLERANCE = 0.49 / 255
_PNG_COLOR_TYPES = {(): 0, (3,): 2, (4,): 6}
# Avoids decoding a Pillow image's file again in each pass over the data.
_pixel_hashes_by_file_hash: dict[bytes, bytes] = {}


def is_single_image(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike | Image.Image) or getattr(value, "ndim", None) in (2, 3)


def convert_image(image: Any, name: str, channels_first: bool | None = None) -> ImageSource:
    """`name` identifies `image` in error messages. The result may share memory with `image`."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if isinstance(image, Image.Image):
        try:
            return _read_unedited_file(image) or _convert_pillow_image(image)
        except (OSError, ValueError) as error:
            raise InputError(f"{name} {decode.describe_decode_error(error)}") from None
    if not hasattr(image, "__array__"):
        raise InputError(
            f"{name} has type {type(image).__name__}; expected a NumPy array, a tensor, a Pillow image or a path."
        )
    pixels = _convert_dtype(_move_channels_last(_convert_to_numpy(image), name, channels_first), name)
    if pixels.dtype != np.uint8:
        return _encode_16_bit_png(pixels)
    if pixels.shape[2:] == (4,):
        return _convert_pillow_image(Image.fromarray(pixels))
    return decode.convert_to_rgb(pixels)


def encode_if_large(source: ImageSource) -> ImageSource:
    """Methods get the native size of decoded squares only, so a large array must be stored as a file is."""
    if not isinstance(source, np.ndarray) or source.shape[0] * source.shape[1] <= decode.MAX_SMALL_IMAGE_PIXELS:
        return source
    return f"P6 {source.shape[1]} {source.shape[0]} 255\n".encode() + source.tobytes()  # Binary PPM.


def _convert_to_numpy(image: Any) -> np.ndarray:
    if not isinstance(image, np.ndarray) and isinstance(image, torch.Tensor):
        return (image.float() if image.dtype == torch.bfloat16 else image).to_dense().numpy(force=True)
    return np.asarray(image)


def _move_channels_last(pixels: np.ndarray, name: str, channels_first: bool | None) -> np.ndarray:
    """`[H, W]`, `[H, W, 3]` or `[H, W, 4]`"""
    if pixels.ndim not in (2, 3) or pixels.size == 0:
        hint = " Reshape flattened images, as in images.reshape(-1, height, width)." if pixels.ndim == 1 else ""
        raise InputError(f"{name} has shape {pixels.shape}; expected [H, W], [H, W, C] or [C, H, W].{hint}")
    if pixels.ndim == 2:
        return pixels
    allowed_axes = (0, 2) if channels_first is None else (0 if channels_first else 2,)
    axes = [axis for axis in allowed_axes if pixels.shape[axis] in CHANNEL_COUNTS]
    if not axes:
        expected = " or ".join("[H, W, C]" if axis else "[C, H, W]" for axis in allowed_axes)
        raise InputError(
            f"{name} has shape {pixels.shape}; expected {expected} with 1, 3 or 4 channels. Select the channels to "
            "use, or, for a batch of greyscale images, add a channel axis: images[:, None]."
        )
    if len(axes) == 2:
        raise InputError(
            f"{name} has shape {pixels.shape}, which may be [C, H, W] or [H, W, C]. Pass Pillow images, or "
            "harness.Arrays(..., channels_first=True) or False."
        )
    pixels = pixels if axes[0] else pixels.transpose(1, 2, 0)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _convert_dtype(pixels: np.ndarray, name: str) -> np.ndarray:
    """uint8 or uint16. The scale depends on the dtype alone, so that every image of a data set gets the same one."""
    kind = pixels.dtype.kind
    if kind == "u" and pixels.itemsize <= 2:
        return pixels
    if kind == "b":
        return pixels * np.uint8(255)
    if kind not in "iuf":
        raise InputError(f"{name} has dtype {pixels.dtype}; expected uint8, uint16, bool, or floats in [0, 1].")
    low, high = pixels.min().item(), pixels.max().item()
    if kind != "f" and low >= 0 and high <= 255:
        return pixels.astype(np.uint8)
    if kind == "f" and low >= -_FLOAT_TOLERANCE and high <= 1 + _FLOAT_TOLERANCE:
        return np.rint(np.multiply(pixels, 255, dtype=np.float32)).astype(np.uint8)
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} has NaN or infinite values. Remove the image, or replace them with np.nan_to_num.")
    if kind != "f":
        hint = "expected 0 to 255. For a wider range, shift the values to start at 0 and convert them to uint16."
    elif low < 0:
        hint = "expected 0 to 1. Remove the normalization (such as transforms.Normalize): each method applies its own."
    else:
        hint = "expected 0 to 1. Remove any normalization, and divide by the maximum possible value, such as 255."
    raise InputError(f"{name} has {pixels.dtype} values from {low:g} to {high:g}; {hint}")


def _encode_16_bit_png(pixels: np.ndarray) -> bytes:
    """Pillow cannot write 16-bit color."""
    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    chunks = (
        b"IHDR" + struct.pack(">IIBBxxx", width, height, 16, _PNG_COLOR_TYPES[pixels.shape[2:]]),
        b"IDAT" + zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes(), 0),  # Each row starts with filter type 0.
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def _convert_pillow_image(image: Image.Image) -> bytes | np.ndarray:
    if not intensity.has_wide_mode(image):
        return np.asarray(decode.normalize_image(image))
    encoded = io.BytesIO()
    Image.fromarray(np.asarray(decode.load_upright(image))).save(encoded, "TIFF")
    return encoded.getvalue()


def _read_unedited_file(image: Image.Image) -> bytes | None:
    """The content of the file that `image` was opened from, if it is still that image. It determines a JPEG's id."""
    if not isinstance(image, ImageFile.ImageFile):
        return None
    with suppress(OSError, ValueError):  # The file was deleted or closed, so only the pixels remain.
        if image.fp is not None and not getattr(image.fp, "closed", False):
            offset = image.fp.tell()
            image.fp.seek(0)
            content = image.fp.read()
            image.fp.seek(offset)
        else:
            content = Path(os.fsdecode(image.filename)).read_bytes()
        original = Image.open(io.BytesIO(content))
        if image.tile:  # Not loaded, and so not edited, unless by `seek` or `draft`. Loading would retain its pixels.
            return content if (image.tell(), image.size, image.mode) == (0, original.size, original.mode) else None
        if (file_hash := hashlib.sha256(content).digest()) not in _pixel_hashes_by_file_hash:
            _pixel_hashes_by_file_hash[file_hash] = _hash_pillow_image(original)
        if _hash_pillow_image(image) == _pixel_hashes_by_file_hash[file_hash]:
            return content
    return None


def _hash_pillow_image(image: Image.Image) -> bytes:
    image = decode.load_upright(image) if intensity.has_wide_mode(image) else decode.normalize_image(image)
    digest = hashlib.sha256(f"{image.mode} {image.size}".encode())
    digest.update(image.tobytes())
    return digest.digest()
