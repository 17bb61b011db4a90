"""The record of one run, and reading directories of records."""

import json
import mmap
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)
lazy import numpy as np

from harness.api.protocol import SplitSummary
from harness.api.settings import Advantages, Config, describe_preset
from harness.results import html
from harness.results.package_source import PackageSource, format_origin
from harness.results.score_statistics import Calibration, OutlierDetection
from harness.utils.errors import InputError
from harness.utils.files import expand_user, hash_json, write_atomically
from harness.utils.logging import logger

SCHEMA_VERSION = 1
KEY_VERSION = 1
# Listed explicitly, so that adding a field does not change the keys of existing records.
KEY_FIELDS: Any = {
    **dict.fromkeys(["protocol", "benchmark", "pixels", "seed"], True),
    **dict.fromkeys(["method", "method_version", "source_hash", "kit_revision", "settings", "origin"], True),
    "definition": {
        *("version", "protocol_version", "data", "pool_data", "settings"),
        *("template", "names_hash", "mirror", "resize", "validation"),
    },
}
MAX_RECORD_BYTES = 8 << 20
REPRODUCTION_TOLERANCE = 1.0
"""In points of the headline metric."""
FILE_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9]+)?\.json")
MatrixDimension = Annotated[int, Field(ge=1, le=20_000)]


class Confusion(Config):
    """Counts of (true class, predicted output), without the zeros."""

    shape: tuple[MatrixDimension, MatrixDimension]
    cells: list[tuple[NonNegativeInt, NonNegativeInt, Annotated[int, Field(ge=1, le=10**9)]]]

    @model_validator(mode="after")
    def _check_cell_bounds(self) -> Self:
        if any(row >= self.shape[0] or column >= self.shape[1] for row, column, _ in self.cells):
            raise ValueError("a cell lies outside the matrix")
        return self

    @classmethod
    def from_predictions(cls, labels: np.ndarray, predictions: np.ndarray, shape: tuple[int, int]) -> Confusion:
        pairs, counts = np.unique(labels * shape[1] + predictions, return_counts=True)
        rows, columns = np.divmod(pairs, shape[1])
        return cls(shape=shape, cells=list(zip(rows.tolist(), columns.tolist(), counts.tolist(), strict=True)))

    def to_dense(self) -> np.ndarray:
        # Only the pages that hold a count take memory. `np.zeros` asks for 2 MB pages, each of which would hold one.
        buffer = mmap.mmap(-1, 8 * max(1, self.shape[0] * self.shape[1]), access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):  # A kernel without huge pages rejects it.
                buffer.madvise(mmap.MADV_NOHUGEPAGE)
        matrix: np.ndarray = np.ndarray(self.shape, np.int64, buffer)
        for row, column, count in self.cells:
            matrix[row, column] += count
        return matrix


class Definition(Config):
    """The benchmark definition at the time of the run."""

    version: str
    protocol_version: str
    data: str
    pool_data: str | None
    settings: dict[str, Any]
    template: str
    names_hash: str
    mirror: bool
    resize: Literal["stretch"] | None = Field(default=None, exclude_if=lambda resize: resize is None)
    """Absent for a center crop, so that such records keep their keys."""
    validation: bool = Field(default=False, exclude_if=lambda validation: not validation)
    """Whether the role `test` holds images that were held out of the training part, in place of the test part."""


class Identity(Config):
    """The fields that identify an experiment. Their hash is the record's file name."""

    protocol: str
    benchmark: str
    """With its suffix, if any."""
    definition: Definition
    pixels: str
    """The pixel variant, or `original`."""
    split: SplitSummary
    seed: int
    method: str
    method_version: str
    source_hash: str
    kit_revision: int
    settings: dict[str, Any]
    origin: str | None = Field(default=None, exclude_if=lambda origin: origin is None)
    """The public project of a third party's method or backbone. It distinguishes two labs' items of one name."""

    @property
    def key(self) -> str:
        fields = self.model_dump(mode="json", include=KEY_FIELDS)
        return hash_json({"key_version": KEY_VERSION, "fingerprint": self.split.fingerprint, **fields})

    @property
    def row_key(self) -> str:
        """The same for all seeds, and for edits of the code that did not raise the method's version."""
        return hash_json([self.protocol, self.benchmark, self.method, self.method_version, self.settings, self.origin])


class Record(Identity):
    schema_version: Literal[1] = 1
    attempt: PositiveInt = 1
    preset: str
    changed: dict[str, Any]
    """The settings that differ from the preset's."""
    paper_settings: bool
    """Whether the settings are those of the `paper` preset, as they always are for a method without presets."""
    headline: str
    metrics: dict[str, float]
    advantages: Advantages
    labels_used: NonNegativeInt
    pinned: bool
    """Whether the benchmark states this seed's fingerprint."""
    weights: dict[str, str | None]
    """The SHA-256 of each pre-trained model; `None` for random weights."""
    package: str | None
    versions: dict[str, str]
    device: str
    precision: str
    seconds: NonNegativeFloat
    peak_memory_mb: NonNegativeFloat | None
    finished: AwareDatetime
    warnings: list[str]
    notes: dict[str, Any]
    curves: dict[str, dict[str, list[float]]]
    curve_steps: dict[str, dict[str, list[int]]] = Field(default={}, exclude_if=lambda stages: not stages)
    """For each point of `curves`, the number of steps completed at the end of its window. Older records lack it."""
    confusions: dict[str, Confusion]
    ties: NonNegativeInt | None = Field(default=None, exclude_if=lambda count: count is None)
    """Test images whose top score is shared by several outputs. Records of version 0.1 lack it."""
    transforms: list[str] | None = Field(default=None, exclude_if=lambda steps: steps is None)
    """The steps from an image file to the pixels that the method received. Records of version 0.1 lack it."""
    layout: dict[str, bool | str | list[str | None] | None] | None = Field(
        default=None, exclude_if=lambda options: options is None
    )
    """The `--layout` and `--group` options of a run on `--data`. A path outside the data directory is `None`."""
    tuning_trials: PositiveInt | None = Field(default=None, exclude_if=lambda count: count is None)
    """The number of settings that were scored on validation images before these were chosen."""
    lower_is_better: list[str] = Field(default=[], exclude_if=lambda names: not names)
    """The metrics, such as an error rate, for which a lower value ranks higher."""
    score_metrics: list[str] = Field(default=[], exclude_if=lambda names: not names)
    """The metrics that the protocol computed from the scores. They cannot be recomputed from the record."""
    calibration: Calibration | None = Field(default=None, exclude_if=lambda counts: counts is None)
    outlier_detection: OutlierDetection | None = Field(default=None, exclude_if=lambda counts: counts is None)
    sources: list[PackageSource] = Field(default=[], max_length=20, exclude_if=lambda sources: not sources)
    """The third parties' packages that the run used."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if len({source.package for source in self.sources}) < len(self.sources):
            raise ValueError("sources names a package twice")
        if self.origin != format_origin(self.sources):
            raise ValueError("origin does not follow from sources")
        return self

    @model_validator(mode="after")
    def _check_headline_and_counts(self) -> Self:
        if self.headline not in self.metrics or len(self.split.counts) != 3:
            raise ValueError("the headline metric or a count is missing")
        return self

    @property
    def score(self) -> float:
        return self.metrics[self.headline]

    @property
    def file_name(self) -> str:
        return format_file_name(self.key, self.attempt)

    def _repr_html_(self) -> str:
        caption = (
            f"{self.method} ({describe_preset(self.preset, self.changed)}) on {self.protocol}: {self.benchmark}, "
            f"seed {self.seed}, {self.split.counts['labeled']:,} labels"
        )
        header = ["Metric", "Validation score" if self.definition.validation else "Test score"]
        rows = [
            [html.Bold(name) if name == self.headline else name, f"{value:.2f}"] for name, value in self.metrics.items()
        ]
        notes = [f"Tuned over {self.tuning_trials:,} trials."] if self.tuning_trials else []
        return html.render_table(caption, header, rows, notes + [f"Warning: {message}" for message in self.warnings])

    def write(self, directory: Path) -> None:
        """Write one line per field, which keeps the file reviewable in a pull request."""
        fields = {"schema_version": self.schema_version} | self.model_dump(mode="json")
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        with write_atomically(directory / self.file_name) as temporary:
            temporary.write_text(f"{{\n{lines}\n}}\n", "utf-8", newline="\n")


def format_file_name(key: str, attempt: int) -> str:
    return f"{key}.json" if attempt == 1 else f"{key}.{attempt}.json"


def read_record(path: Path) -> Record:
    if path.stat().st_size > MAX_RECORD_BYTES:
        raise InputError(f"{path.name} is larger than a record's limit of {MAX_RECORD_BYTES >> 20} MiB.")
    try:
        return Record.model_validate_json(path.read_bytes())
    except ValidationError as error:
        errors = error.errors()
        if any(details["loc"] == ("schema_version",) for details in errors):
            raise InputError(f"{path.name} has a schema version other than {SCHEMA_VERSION}; upgrade.") from None
        field_path = ".".join(map(str, errors[0]["loc"]))
        raise InputError(f"{path.name} is not a valid record: {field_path or 'JSON'}: {errors[0]['msg']}.") from None


def list_record_files(directory: Path) -> Iterator[Path]:
    return (path for path in sorted(directory.glob("*.json")) if FILE_NAME.fullmatch(path.name))


def read_records(folder: str | Path) -> list[Record]:
    """Read every record in the directory `folder`. A corrupt one is skipped with a warning."""
    return collect_records(expand_user(folder), read_record)


def collect_records(directory: Path, read: Callable[[Path], Record]) -> list[Record]:
    records = []
    for path in list_record_files(directory):
        try:
            records.append(read(path))
        except InputError as error:
            logger.warning(str(error))
    return records
