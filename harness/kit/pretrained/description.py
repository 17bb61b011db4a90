"""The metadata of a backbone. It is cached on disk, so a run on cached features imports neither open_clip nor timm."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict
lazy from torch import Tensor

from harness.utils import files

# Increment when a name would resolve differently, or a field is added.
FORMAT = 2
RANDOM_WEIGHTS = "random"


class WeightsFile(BaseModel):
    model_config = ConfigDict(frozen=True)

    path: str
    sha256: str
    stat_signature: tuple[int, ...]
    """Taken when the file was hashed."""

    @classmethod
    def from_path(cls, path: Path) -> WeightsFile:
        return cls(path=str(path.absolute()), stat_signature=_get_stat_signature(path), sha256=files.hash_file(path))

    def is_unchanged(self) -> bool:
        return _get_stat_signature(self.path) == self.stat_signature


class Description(BaseModel):
    """What is known of a backbone without building its network."""

    model_config = ConfigDict(frozen=True)

    name: str
    """For records and messages. It contains no directory."""
    model: str
    """The library's name for the architecture."""
    architecture: str
    """Identifies the architecture in cache keys."""
    weights: WeightsFile | None
    """`None` for random weights."""
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    squash: bool = False
    """Resize the whole image to a square, instead of cropping it."""
    crop_fraction: float = 1.0
    quick_gelu: bool = False
    logit_scale: float = 100.0
    warnings: tuple[str, ...] = ()

    @property
    def uncropped_size(self) -> int:
        """The size to which images are resized before `crop_center`."""
        return max(self.size, math.floor(self.size / self.crop_fraction))

    def crop_center(self, pixels: Tensor) -> Tensor:
        start = round((self.uncropped_size - self.size) / 2)
        return pixels[..., start : start + self.size, start : start + self.size]


type Parser = Callable[[str], Callable[[], Description]]
"""Validates a name without any download, and returns a function that fetches and describes its weights."""


def check_name(name: str, parse: Parser) -> None:
    """Raise `InputError` for an invalid `name`, without downloading or reading weights."""
    if _read_cached(name) is None:
        parse(name)


def get_description(name: str, parse: Parser) -> Description:
    """Describe the backbone `name`, downloading its weights if necessary."""
    if cached := _read_cached(name):
        return cached
    description = parse(name)()
    if description.weights:
        text = description.model_dump_json()
        # With a read-only cache, the weights are hashed again in each command.
        with suppress(OSError), files.write_atomically(_get_cache_path(name)) as temporary:
            temporary.write_text(f"{files.hash_json(text)}\n{text}", "utf-8")
    return description


def _get_stat_signature(path: str | Path) -> tuple[int, ...]:
    """Includes ctime, which unlike mtime cannot be set back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _get_cache_path(name: str) -> Path:
    # A relative path names a different file in each working directory.
    paths = [os.path.abspath(part) for part in (name, name.partition(":")[2]) if os.path.isfile(part)]
    return files.get_cache_directory() / "backbones" / f"{files.hash_json([FORMAT, name, paths])}.txt"


def _read_cached(name: str) -> Description | None:
    with suppress(OSError, ValueError):
        checksum, _, text = _get_cache_path(name).read_text("utf-8").partition("\n")
        description = Description.model_validate_json(text)
        if checksum == files.hash_json(text) and description.weights and description.weights.is_unchanged():
            return description
    return None
