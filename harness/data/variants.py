"""Pixel variants: the same images and splits, with other pixels."""

import io
import re
from dataclasses import replace

import numpy as np
from PIL import Image

from harness.api.dataset import Listing
from harness.data import decode, store
from harness.data.transform import ImageTransform, Resize
from harness.utils.errors import InputError

_SUFFIX = re.compile(r"(?:@(?P<size>[1-9][0-9]{0,2})px)?(?P<jpeg>@jpeg75)?")


class Variant:
    """What a suffix such as `@32px`, `@jpeg75` or `@32px@jpeg75` does to each image.

    `resize` is how images become square, both for `@32px` and at the sizes that methods request.
    """

    def __init__(self, suffix: str, resize: Resize = "center_crop") -> None:
        if not (match := _SUFFIX.fullmatch(suffix)):
            raise InputError(f"Unknown pixel variant {suffix!r}. Use @jpeg75, a size such as @32px, or @32px@jpeg75.")
        self.suffix = suffix
        self.resize = resize
        self.image_size = int(match["size"] or 0)
        self.jpeg = bool(match["jpeg"])

    @property
    def source_variants(self) -> list[Variant]:
        """The variants that this one can be derived from, closest first."""
        if self._is_stretched:  # Packs of a given size are center-cropped.
            return [Variant("")]
        resized_suffixes = [f"@{self.image_size}px"] if self.image_size and self.jpeg else []
        return [Variant(suffix) for suffix in dict.fromkeys([self.suffix, *resized_suffixes, ""])]

    @property
    def description(self) -> str:
        """Names the JPEG library, since each gives slightly different pixels."""
        name = f"stretched {self.suffix[1:]}" if self._is_stretched else self.suffix[1:]
        return f"{name} by {decode.get_jpeg_library()}" if self.jpeg else name

    @property
    def _is_stretched(self) -> bool:
        return bool(self.image_size) and self.resize == "stretch"

    def apply(self, image: Image.Image) -> bytes | np.ndarray:
        if self.image_size:
            image = ImageTransform(self.resize).resize_to_square(image, self.image_size)
        if not self.jpeg:
            return np.asarray(image)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=75)
        return encoded.getvalue()

    def build_listing(self, original_store: store.Store) -> Listing:
        rows = range(len(original_store.ids))
        samples = decode.map_in_threads(
            lambda row: original_store.build_sample(row, self.apply(original_store.load_image(row))), rows
        )
        return Listing(original_store.classes, samples, original_store.names)

    def open_store(self, original_store: store.Store, title: str) -> store.Store:
        transform = replace(original_store.transform, resize=self.resize)
        if not self.suffix:
            return original_store.replace_transform(transform)
        key = f"{original_store.directory.name} {self.description}"
        variant_store = store.open_or_create_store(
            key, title + self.suffix, lambda: self.build_listing(original_store), variant_description=self.description
        )
        return variant_store.replace_transform(transform)
