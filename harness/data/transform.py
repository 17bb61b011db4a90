"""How an image file becomes the 8-bit square that a method receives."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from harness.data import decode
from harness.data.intensity import IntensityRange
from harness.utils.files import hash_json

Resize = Literal["center_crop", "stretch"]


@dataclass(frozen=True)
class ImageTransform:
    """The defaults are those of published benchmarks, and of models that were saved without a transform."""

    resize: Resize = "center_crop"
    intensity_range: IntensityRange | None = None
    """For images with more than 8 bits per channel. `None` scales integers from 0 to 65,535, and refuses floats."""

    def resize_to_square(self, image: Image.Image, size: int) -> Image.Image:
        if self.resize == "stretch":
            return image.resize((size, size), Image.Resampling.BICUBIC)
        return decode.resize_and_center_crop(image, size)

    def render_square(self, image: Image.Image, size: int, uncropped: bool) -> np.ndarray:
        """uint8 `[size, size, 3]`. With `uncropped`, the whole image is placed in the top-left corner."""
        if not uncropped:
            return np.asarray(self.resize_to_square(image, size))
        height, width = self.fit_shapes(np.array([image.size[::-1]]), size)[0].tolist()
        canvas = Image.new("RGB", (size, size))
        canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))
        return np.asarray(canvas)

    def fit_shapes(self, shapes: np.ndarray, size: int) -> np.ndarray:
        """The heights and widths `[N, 2]` of uncropped images, reduced to fit in a square of `size`."""
        max_dimensions = shapes.max(1, keepdims=True)
        if self.resize == "stretch":
            # Random crops are nearly square, so they could never cover a long image at its native aspect ratio.
            shapes = max_dimensions.repeat(2, 1)
        return np.maximum(1, np.rint(shapes * np.minimum(1, size / max_dimensions))).astype(np.int64)

    def transform_ids(self, ids: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """Feature cache keys `[N, 16]`. Both kinds of `resize` give a square image the same pixels, and so one id."""
        if self.intensity_range:
            ids = derive_ids(ids, [float(value) for value in self.intensity_range])
        if self.resize == "stretch":
            ids = np.where(shapes[:, :1] == shapes[:, 1:], ids, derive_ids(ids, self.resize))
        return ids

    def describe_steps(self, variant_suffix: str) -> list[str]:
        """The preprocessing steps for a record, in the order in which they apply."""
        steps = ["EXIF orientation", "8-bit RGB on white"]
        if self.intensity_range:
            steps.insert(1, "intensities {:g} to {:g} scaled to 0 to 255".format(*self.intensity_range))
        resize = "bicubic stretch to a square" if self.resize == "stretch" else "bicubic resize and center crop"
        variants = variant_suffix.split("@")[1:]
        if variants and variants[0].endswith("px"):
            return [*steps, f"{resize} at {variants[0]}", *variants[1:]]
        return [*steps, *variants, resize]


def derive_ids(ids: np.ndarray, change: object) -> np.ndarray:
    """The ids of the same images after `change`, a JSON value. An empty one changes nothing."""
    return ids ^ np.frombuffer(bytes.fromhex(hash_json(change)), np.uint8) if change else ids
