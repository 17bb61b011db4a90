"""A benchmark is versioned data: a data set, a protocol's settings, and seeds."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from harness.api.settings import Config, validate_settings
from harness.utils.errors import InputError
from harness.utils.files import expand_user
from harness.utils.toml_files import read_toml


class Benchmark(Config):
    name: str = Field(min_length=1)
    protocol: str
    data: str
    """The name of a registered data set."""
    pool_data: str | None = None
    """Another data set, all of whose images join the pool without labels."""
    pool_data_is_foreign: bool = False
    """Whether no image of `pool_data` shows a class of `data`, so that they can serve as outliers for `auroc`."""
    settings: dict[str, Any] = {}
    """Values for the protocol's `Config`."""
    version: str = "1"
    seeds: tuple[int, ...] = (0, 1, 2)
    pixels: str = ""
    """A variant that is part of the benchmark, such as `@32px`."""
    headline: str | None = None
    """The metric that ranks rows. `None` uses the protocol's default."""
    preset: str = "short"
    """The default preset."""
    fingerprints: tuple[str, ...] = ()
    """The expected split fingerprint of each seed, if pinned. A copy of the data that gives another is refused."""

    def get_pinned_fingerprint(self, seed: int) -> str | None:
        return dict(zip(self.seeds, self.fingerprints, strict=False)).get(seed)


class _FileStructure(BaseModel):
    """The parts of a file that are not fields of a `Benchmark`."""

    benchmark: list[dict[str, Any]] = Field(min_length=1)
    fingerprints: dict[str, list[str]] = {}


class _TableStructure(BaseModel):
    cells: dict[str, dict[str, Any]] = {}
    settings: dict[str, Any] = {}


def read_benchmarks(path: str | Path) -> list[Benchmark]:
    """Read `[[benchmark]]` tables from a TOML file, whose top-level values apply to all of them.

    A table with `cells = {name = {settings}}` defines one benchmark per cell. A top-level `[fingerprints]` table
    pins benchmarks by name.
    """
    defaults = read_toml(expand_user(path))
    if not isinstance(defaults.get("benchmark"), list):
        raise InputError(f"{path} has no [[benchmark]] table.")
    structure = _pop_fields(_FileStructure, defaults, str(path))
    benchmarks = []
    for table_number, table in enumerate(structure.benchmark, 1):
        owner = f"benchmark {table_number} in {path}"
        values = defaults | table
        table_structure = _pop_fields(_TableStructure, values, owner)
        if not (table_structure.cells or isinstance(table.get("name"), str)):
            raise InputError(f"Give {owner} a `name` or `cells`.")
        if missing_keys := [key for key in ("protocol", "data") if key not in values]:
            raise InputError(f"Give {owner} a value for {' and '.join(missing_keys)}.")
        for name, cell in (table_structure.cells or {table["name"]: {}}).items():
            cell_values = {"name": name, "settings": table_structure.settings | cell}
            pinned_values = {"fingerprints": structure.fingerprints.get(name, ())}
            benchmarks.append(validate_settings(Benchmark, pinned_values | values | cell_values, owner))
    return benchmarks


def _pop_fields[Model: BaseModel](model: type[Model], values: dict[str, Any], owner: str) -> Model:
    return validate_settings(model, {key: values.pop(key) for key in model.model_fields if key in values}, owner)
