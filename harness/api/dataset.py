"""The contract for data sets."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

DEFAULT_VERSION = "1"
Part = Literal["train", "test", "unlabeled"]


class Skipped(NamedTuple):
    path: str
    reason: str
    """The predicate of a sentence whose subject is `path`, such as `is not an image`."""

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


class Sample(NamedTuple):
    image: str | Path | bytes | np.ndarray
    """An image file's path or bytes, or uint8 pixels `[H, W, 3]` or `[H, W]`."""
    label: int | None
    """An index into `Listing.classes`, or `None` in the unlabeled part."""
    part: Part = "train"
    id: bytes | None = None
    """Only for a pixel variant: the content hash of the original image."""


class Grouping(NamedTuple):
    """Named groups of images, such as patients. A split never divides a group."""

    source: str
    """Where the names come from, such as `the column 'patient_id'`."""
    members: Iterable[tuple[str | Path | bytes | np.ndarray, str]]
    """Each image, as in its `Sample`, and its group's name. An image may be in several groups, or in none."""


@dataclass(frozen=True)
class Listing:
    classes: Sequence[str]
    """The class identifiers, in label order. They enter fingerprints."""
    samples: Iterable[Sample]
    """In any order."""
    names: Sequence[str] | None = None
    """The class names for prompts. `None` uses `classes`."""
    skipped: Sequence[Skipped] = ()
    """Image files that exist but are excluded from `samples`."""
    grouping: Grouping | None = None
    sample_names: Sequence[str] = ()
    """For messages and reports: a name for each of `samples`, used for those that are not paths."""


class Dataset(ABC):
    """A source of images. The harness decodes it once, and reads it again only if its content changes."""

    name: str
    version: str = DEFAULT_VERSION
    template: str = "a photo of a {}."
    mirror: bool = False
    """Whether an image keeps its label when mirrored."""
    holdout: int | float = 0.25
    """If there is no test part: the count or fraction of each class's images to hold out for every seed."""
    curated: bool = False
    """True declares a published benchmark, which is used as it is. In any other set, no image is in training while a
    copy of it is tested."""
    match_near_duplicates: bool = True
    """Whether resized and re-encoded images count as copies, and not only identical ones."""
    is_user_data: bool = False
    """True for what `--data` opens, which has no packs and takes `--skip-unreadable`."""
    skip_unreadable: bool = False
    suffix: str = ""
    """For `--data`: a pixel variant, such as `@jpeg75`."""
    resize: Literal["center_crop", "stretch"] = "stretch"
    """How images become square. A benchmark on a `curated` set is always center-cropped."""

    @property
    def title(self) -> str:
        """The display name in messages and tables."""
        return self.name

    @property
    def cache_version(self) -> str:
        """With `files`, all that `read` depends on: `version`, or the content if there is no file and no version."""
        if self.version != DEFAULT_VERSION or next(iter(self.files()), None) is not None:
            return self.version
        return _hash_listing(self.read())

    def is_available(self) -> bool:
        """Whether `files` needs no download."""
        return True

    def files(self) -> Iterable[str | Path]:
        """Every file that `read` depends on. Locate or download them, or raise `InputError` with instructions."""
        return []

    @abstractmethod
    def read(self) -> Listing: ...

    def list_skipped_files(self) -> Sequence[Skipped]:
        """Image files that the last call of `files` excluded."""
        return ()

    def read_groups(self) -> Grouping | None:
        """Called after `files`. Changing the groups does not decode the images again."""
        return None

    @property
    def groups_cache_key(self) -> str | None:
        """With `files` and `cache_version`, all that `read_groups` depends on. `None` reads them in every command."""
        return None

    def get_prompt_names(self, classes: Sequence[str], names: Sequence[str]) -> Sequence[str]:
        """The names for prompts. Changing these does not decode the images again."""
        return names


def _hash_listing(listing: Listing) -> str:
    digest = hashlib.sha256(repr((list(listing.classes), list(listing.names or ()))).encode())
    for sample in listing.samples:
        image, content = sample.image, b""
        if isinstance(image, np.ndarray):
            header, content = f"{image.dtype} {image.shape}", image.tobytes()
        elif isinstance(image, bytes):
            header, content = str(len(image)), image
        else:
            header = os.path.abspath(image)
            with suppress(OSError):  # Decoding reports a missing file.
                stat_result = os.stat(image)
                header += str(
                    (stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ino, stat_result.st_ctime_ns)
                )
        digest.update(repr((header, sample.label, sample.part, sample.id)).encode() + content)
    return digest.hexdigest()
