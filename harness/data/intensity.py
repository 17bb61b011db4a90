"""Images with more than 8 bits per channel: their raw values, and a linear scale to 8 bits for a whole data set."""

import io
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFile

type IntensityRange = tuple[float, float]
"""The raw values that become 0 and 255."""

UINT16_RANGE: IntensityRange = (0, 65535)
_COLOR_16_BIT_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")


def has_wide_mode(image: Image.Image) -> bool:
    """Whether Pillow holds the image as 16-bit or 32-bit integers, or as floats."""
    return image.mode.startswith(("I", "F"))


def is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """For an image that is not loaded yet. Pillow keeps only the high byte of each of its values."""
    return bool(image.tile) and all(_COLOR_16_BIT_RAW_MODE.fullmatch(_get_raw_mode(tile.args)) for tile in image.tile)


def open_low_bytes(content: bytes) -> Image.Image:
    """The low bytes of a 16-bit color image, which Pillow decodes when it is told the opposite byte order."""
    image = Image.open(io.BytesIO(content))
    for index, tile in enumerate(image.tile):
        raw_mode = _get_raw_mode(tile.args)
        is_little_endian = raw_mode[-1] == "L" or (raw_mode[-1] == "N" and np.little_endian)
        swapped = raw_mode[:-1] + ("B" if is_little_endian else "L")
        image.tile[index] = tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
    return image


def measure_range(values: np.ndarray) -> IntensityRange:
    """The finite extremes that two adjacent pixels reach, so that isolated hot or dead pixels do not count."""
    values = np.atleast_3d(values)[..., :3].astype(np.float32)
    values[~np.isfinite(values)] = np.nan
    low, high = np.inf, -np.inf
    for axis in (0, 1):
        neighbors = np.roll(values, 1, axis)
        low = np.fmin.reduce(np.maximum(values, neighbors), axis=None, initial=low)
        high = np.fmax.reduce(np.minimum(values, neighbors), axis=None, initial=high)
    if low >= high:  # Only the isolated pixels differ from the background.
        low = np.fmin.reduce(values, axis=None, initial=np.inf)
        high = np.fmax.reduce(values, axis=None, initial=-np.inf)
    return (float(low), float(high)) if low <= high else (0, 0)


def merge_ranges(ranges: Sequence[IntensityRange]) -> IntensityRange:
    """One range for a data set. It starts at 0, unless values are negative or all exceed half of the maximum."""
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if low >= 0 and not high / 2 < low < high:
        low = 0
    return low, high if high > low else low + 1


def scale_to_8_bits(values: np.ndarray, intensity_range: IntensityRange) -> Image.Image:
    """Values outside `intensity_range` are clipped, and NaN becomes 0. A fourth channel is 16-bit alpha."""
    low, high = intensity_range
    scaled = (values.astype(np.float32).clip(low, high) - low) / ((high - low) / 255)
    pixels = np.nan_to_num(scaled, copy=False).round().clip(0, 255).astype(np.uint8)
    if values.shape[2:] == (4,):
        pixels[..., 3] = values[..., 3] >> 8
    return Image.fromarray(pixels)


def _get_raw_mode(decoder_arguments: object) -> str:
    is_sequence = isinstance(decoder_arguments, tuple) and decoder_arguments
    return str(decoder_arguments[0] if is_sequence else decoder_arguments)  # type: ignore[index]
