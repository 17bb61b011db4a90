"""A data set in one compressed file, for machines without a network.

A pack is one gzip stream, so that bytes common to the images (mainly JPEG headers) are stored once, and so that gzip's
checksum covers all of it. It holds a line of JSON, then a fixed-size record and the bytes of each image.
"""

import gzip
import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from harness.api.dataset import Dataset, Listing, Sample
from harness.data import decode, store
from harness.data.variants import Variant
from harness.utils.errors import InputError
from harness.utils.files import get_data_directory, hash_json, write_atomically

FORMAT = 1
MAX_HEADER_BYTES = 1 << 24
# Part, label, height and width (0 for an image file), length, and for a pixel variant the original's content hash.
RECORD = struct.Struct(f"<BiIII{decode.ID_BYTES}s")


class Header(BaseModel):
    format: int
    data: str
    version: str
    suffix: str
    alteration: str
    classes: list[str]
    names: list[str]


def get_file_name(dataset: Dataset, variant: Variant) -> str:
    return f"{dataset.name}{variant.suffix}.pack"


def write_pack(path: Path, dataset: Dataset, variant: Variant, listing: Listing) -> None:
    header = Header(
        format=FORMAT,
        data=dataset.name,
        version=dataset.version,
        suffix=variant.suffix,
        alteration=variant.description,
        classes=list(listing.classes),
        names=list(listing.names or listing.classes),
    )
    with (
        write_atomically(path, "--out") as temporary_path,
        temporary_path.open("wb") as raw_file,
        gzip.GzipFile("", "wb", 6, raw_file, mtime=0) as file,
    ):
        file.write(header.model_dump_json().encode() + b"\n")
        for image, label, part, content_hash in listing.samples:
            height = width = 0
            if isinstance(image, np.ndarray):
                height, width = image.shape[:2]
                image = decode.convert_to_rgb(image).tobytes()
            content = image if isinstance(image, bytes) else Path(image).read_bytes()
            fields = store.PARTS.index(part), -1 if label is None else label, height, width, len(content)
            file.write(RECORD.pack(*fields, content_hash or b"") + content)


class Pack:
    """The pack of a data set's variant in HARNESS_DATA."""

    def __init__(self, path: Path, dataset: Dataset, variant: Variant) -> None:
        self.path, self.variant = path, variant
        with self._open_stream() as file:
            header_values = json.loads(file.readline(MAX_HEADER_BYTES))
            if header_values["format"] != FORMAT:
                raise InputError(
                    f"{path} is a pack of format {header_values['format']}, and this harness reads {FORMAT}."
                )
            self.header = Header.model_validate(header_values)
        actual_name, expected_name = self.header.data + self.header.suffix, dataset.name + variant.suffix
        if actual_name != expected_name:
            raise InputError(f"{path} holds {actual_name}, not {expected_name}. Rename it to {actual_name}.pack.")
        if self.header.version != dataset.version:
            raise InputError(f"{path} holds version {self.header.version}, not {dataset.version}. Pack it again.")

    @classmethod
    def find(cls, dataset: Dataset, variant: Variant) -> Pack | None:
        path = get_data_directory() / get_file_name(dataset, variant)
        return cls(path, dataset, variant) if not dataset.is_user_data and path.is_file() else None

    def read(self) -> Listing:
        return Listing(self.header.classes, self._iterate_samples(), self.header.names)

    def open_store(self) -> store.Store:
        description = self.variant.description
        if self.variant.jpeg and self.header.alteration != description:
            description = f"{self.header.alteration}, decoded by {decode.get_jpeg_library()}"
        key = hash_json(["pack", description, store.hash_file_stats([self.path])])
        return store.open_or_create_store(key, self.path.name, self.read, variant_description=description)

    def _iterate_samples(self) -> Iterator[Sample]:
        with self._open_stream() as file:
            file.readline(MAX_HEADER_BYTES)
            while record := file.read(RECORD.size):
                part, label, height, width, length, content_hash = RECORD.unpack(record)
                if length > decode.MAX_FILE_BYTES or not -1 <= label < len(self.header.classes):
                    raise ValueError("a record is out of range")
                content = file.read(length)
                image = np.frombuffer(content, np.uint8).reshape(height, width, 3) if height else content
                # Original pixels are hashed again, so a variant cannot claim the pinned fingerprints.
                original_id = content_hash if self.variant.suffix else None
                yield Sample(image, None if label < 0 else label, store.PARTS[part], original_id)

    @contextmanager
    def _open_stream(self) -> Iterator[gzip.GzipFile]:
        try:
            with gzip.open(self.path) as file:
                yield file
        except gzip.BadGzipFile, zlib.error, EOFError, struct.error, ValueError, LookupError, TypeError:
            raise InputError(f"{self.path} is damaged, truncated, or not a pack. Copy it again.") from None
