"""The `--layout` option, which overrides what is inferred about a user's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from harness.utils.errors import InputError, build_unknown_name_error

NONE = "none"
SUBDIRECTORIES = "subdirectories"


@dataclass(frozen=True)
class Layout:
    """A field that is `None` or empty is inferred."""

    table: Sequence[str] = ()
    """Paths relative to the data directory, or `none` to read only class directories."""
    file: str | None = None
    label: Sequence[str] = ()
    """One column of labels, or several one-hot columns."""
    part: str | None = None
    """A column, or `none` to ignore the parts that tables and their images' paths name."""
    images: str | None = None
    """The directory in which file names are looked up, relative to the data directory."""
    exact_labels: bool = False
    """Whether every distinct non-empty label is a class."""
    group: str | None = None
    """The column that names groups of images, `subdirectories`, or `none`."""
    exact_copies: bool = False
    """Whether only identical images are copies, and not resized or re-encoded ones."""

    @property
    def overrides_tables(self) -> bool:
        """Whether any option that says where the labels are is set."""
        return replace(self, group=None, exact_copies=False) != Layout()

    @property
    def group_column(self) -> str | None:
        return None if self.group in (NONE, SUBDIRECTORIES) else self.group


def parse_layout(options: Mapping[str, Any], group: str | None = None) -> Layout:
    """Each value is a single value or a list, as a repeated `--layout KEY=VALUE` gives."""
    keys = [field.name for field in fields(Layout)]
    parsed: dict[str, Any] = {}
    for key, value in options.items():
        if key not in keys:
            raise build_unknown_name_error("layout key", key, keys)
        values = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
        if key in ("table", "label"):
            parsed[key] = values
        elif len(values) != 1:
            raise InputError(f"The layout key {key!r} takes one value, got {list(values)}.")
        elif key not in ("exact_labels", "exact_copies"):
            parsed[key] = values[0]
        elif values[0].lower() in ("true", "false"):
            parsed[key] = values[0].lower() == "true"
        else:
            raise InputError(f"The layout key {key!r} takes true or false, got {values[0]!r}.")
    if group is not None and parsed.setdefault("group", group) != group:
        raise InputError(f"--group {group} contradicts --layout group={parsed['group']}. Give one of them.")
    if (keyword := parsed.get("group", "").lower().replace("-", "")) in (NONE, SUBDIRECTORIES):
        parsed["group"] = keyword
    return Layout(**parsed)
