"""The format of a suite's TOML file, and the suites that are shipped."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from harness.api.settings import Config, validate_settings
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user
from harness.utils.toml_files import read_toml

SUITES_DIRECTORY = Path(__file__).with_name("suites")
Item = TypeVar("Item")
OneOrMore = Annotated[
    list[Item], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]


class Group(Config):
    """Expands to every combination of its lists."""

    protocols: OneOrMore[str] | None = None
    benchmarks: OneOrMore[str] | None = None
    variants: OneOrMore[str] | None = None
    """Suffixes for each benchmark, such as `@jpeg75`; an empty one selects the original pixels."""
    shots: OneOrMore[StrictInt] | None = None
    validation: StrictBool | None = None
    """Whether to score on images held out of the training part, as `--validate` does."""
    methods: OneOrMore[str] | None = None
    presets: OneOrMore[str] | None = None
    seeds: OneOrMore[StrictInt] | None = None
    settings: dict[str, Any] = {}
    vary: dict[str, Any] = {}


class Suite(Group):
    """Top-level values are the defaults of its groups. A suite without groups is a single group."""

    description: str = ""
    group: list[Any] = []

    @property
    def groups(self) -> list[Group]:
        groups = []
        for number, table in enumerate(self.group or [{}], 1):
            owner = f"group {number}" if self.group else "the suite"
            if not isinstance(table, dict):
                raise InputError("Start each group with the line [[group]].")
            group = validate_settings(Group, table, owner)
            group = group.model_copy(update={name: getattr(self, name) for name, value in group if value is None})
            if missing := [name for name in ("protocols", "benchmarks", "methods") if not getattr(group, name)]:
                raise InputError(f"No {' or '.join(missing)} are given for {owner}.")
            groups.append(group)
        return groups


def list_shipped_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SUITES_DIRECTORY.glob("*.toml"))}


def find_suite(name: str) -> Path:
    """A shipped suite's name, or a file."""
    shipped, path = list_shipped_suites(), expand_user(name)
    if name in shipped:
        return shipped[name]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file {path}.")
    raise build_unknown_name_error("suite", name, shipped)


def read_suite(path: Path) -> Suite:
    return validate_settings(Suite, read_toml(path), "the suite")
