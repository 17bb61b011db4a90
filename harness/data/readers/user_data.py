"""The data sets that `--data` opens."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.api.dataset import Dataset, Grouping, Listing, Skipped
from harness.data.readers import csv_reader, hub
from harness.data.readers.class_names import normalize_spaces
from harness.data.readers.directory import list_image_files, normalize_unicode
from harness.data.readers.group_directories import group_by_subdirectory
from harness.data.readers.label_sources import build_index, read_directory, read_table
from harness.data.readers.layout import NONE, SUBDIRECTORIES, parse_layout
from harness.data.readers.partial_labels import read_partial_labels
from harness.data.readers.suggestion_tables import find_suggestion_tables, parse_round_number
from harness.utils.errors import InputError, build_unknown_name_error
from harness.utils.files import expand_user, hash_json
lazy from harness.data.readers.containers import list_class_names
lazy from harness.data.readers.in_memory import Scan


class UserData(Dataset):
    """Uncurated data. The user's options replace the attributes that a published set declares."""

    name = "folder"
    is_user_data = True

    def __init__(
        self,
        *,
        names: Mapping[str, str] | None = None,
        template: str = Dataset.template,
        mirror: bool = False,
        layout: Mapping[str, Any] | None = None,
        group: str | None = None,
        skip_unreadable: bool = False,
        suffix: str = "",
    ) -> None:
        if "{}" not in template:
            raise InputError(f"The template {template!r} needs {{}} where the class name goes.")
        self.names = {
            normalize_spaces(normalize_unicode(class_name)): name for class_name, name in (names or {}).items()
        }
        self.layout = parse_layout(layout or {}, group)
        self.match_near_duplicates = not self.layout.exact_copies
        self.template = template
        self.mirror = mirror
        self.skip_unreadable = skip_unreadable
        self.suffix = suffix

    def get_prompt_names(self, classes: Sequence[str], names: Sequence[str]) -> list[str]:
        classes = [normalize_spaces(name) for name in classes]
        for class_name in self.names:
            if class_name not in classes:
                raise build_unknown_name_error("class", class_name, classes)
        return [self.names.get(class_name, name) for class_name, name in zip(classes, names, strict=True)]


class Folder(UserData):
    """Class directories, tables of labels, or both.

    `names` maps a class to the words for its prompt. `layout` overrides the choice of tables and columns.
    `group` is the column that names groups of images, `"subdirectories"` or `"none"`.
    `mirror` lets methods flip images.
    """

    def __init__(self, path: str | Path, **options: Any) -> None:
        super().__init__(**options)
        self.path = expand_user(path).resolve()
        if not self.path.is_dir():
            raise InputError(f"{path} is not a directory, nor a table ending in .csv, .tsv, .xlsx or .jsonl.")
        self._listing: Listing | None = None

    @property
    def title(self) -> str:
        return _sanitize_name(self.path.name)

    @property
    def cache_version(self) -> str:
        """Covers the class layout, since the same files can be read with other classes, labels or parts."""
        listing = self.read()
        return hash_json([self.version, listing.classes, [(sample.label, sample.part) for sample in listing.samples]])

    def files(self) -> list[str]:
        """Tables are not among them: `cache_version` covers their content."""
        self._listing = self._read_listing()
        return [str(sample.image) for sample in self._listing.samples]

    def read(self) -> Listing:
        return self._listing or self._read_listing()

    def list_skipped_files(self) -> Sequence[Skipped]:
        return self.read().skipped

    def read_groups(self) -> Grouping | None:
        listing = self.read()
        if self.layout.group == SUBDIRECTORIES:
            return group_by_subdirectory(self.path, listing)
        if self.layout.group_column and listing.grouping is None:
            raise InputError(
                f"--group {self.layout.group}: no table in {self.path} names its images and has this column. "
                f"Give a column, {SUBDIRECTORIES} or {NONE}."
            )
        return listing.grouping

    def _read_listing(self) -> Listing:
        if find_suggestion_tables(self.path):
            return read_partial_labels(self.path, self.layout, self.skip_unreadable).build_listing()
        return read_directory(self.path, build_index(self.path, self.layout), self.layout, self.skip_unreadable)


class Table(Folder):
    """The images that a CSV, TSV, Excel or JSON Lines file names. An empty label means unlabeled."""

    def __init__(self, path: str | Path, **options: Any) -> None:
        if not (table := expand_user(path)).is_file():
            raise InputError(f"{path} does not exist.")
        super().__init__(table.parent, **options)
        self.table = self.path / table.name

    @property
    def title(self) -> str:
        return _sanitize_name(f"{self.path.name}-{self.table.stem}")

    def _read_listing(self) -> Listing:
        return read_table(self.table, self.layout, self.skip_unreadable)


class _ArrowData(UserData):
    """Data that the `datasets` library reads. That is slow, so its groups are cached too."""

    _listing: Listing | None = None

    @property
    def groups_cache_key(self) -> str:
        return repr(self.layout.group)

    def read_groups(self) -> Grouping | None:
        listing, self._listing = self._listing or self.read(), None
        return listing.grouping


class Parquet(_ArrowData):
    """A Parquet file of images and labels, or a directory of such files."""

    def __init__(self, path: str | Path, **options: Any) -> None:
        super().__init__(**options)
        self.path = expand_user(path).absolute()
        if not self.path.exists():
            raise InputError(f"{path} does not exist.")

    @property
    def title(self) -> str:
        return _sanitize_name(self.path.resolve().name if self.path.is_dir() else self.path.stem)

    def files(self) -> list[Path]:
        return hub.list_parquet_files(self.path)

    def read(self) -> Listing:
        self._listing = hub.read_parquet(self.path, self.layout.group)
        return self._listing


class Hub(_ArrowData):
    """`OWNER/NAME` or `OWNER/NAME:CONFIG` on the Hugging Face hub. Once it is decoded, no request is made."""

    def __init__(self, address: str, **options: Any) -> None:
        super().__init__(**options)
        if not (match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", address)):
            raise InputError(f"Expected hf:OWNER/NAME or hf:OWNER/NAME:CONFIG, got hf:{address}")
        self.repository, self.config = match.groups()
        self.version = address  # Without files, the address is the cache key.

    @property
    def title(self) -> str:
        return self.version

    def read(self) -> Listing:
        self._listing = hub.read_hub(self.repository, self.config, self.layout.group)
        return self._listing


class Arrays(UserData):
    """In-memory data: `Arrays(images, labels)`, `Arrays(dataset)` or `Arrays({"train": ..., "test": ...})`.

    `classes` names the integer labels, from 0. `title` names the data in tables and reports. `groups` has a value for
    each image, such as its patient, or is a dict of such sequences by part. `channels_first` resolves an ambiguous
    shape. The other options are those of `Folder`. The data is not copied: each call that is given it reads it again.
    """

    def __init__(
        self,
        data: Any,
        labels: Any = None,
        *,
        classes: Sequence[str] | None = None,
        title: str = "arrays",
        groups: Any = None,
        channels_first: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if self.layout.overrides_tables:
            raise InputError("For in-memory data, layout takes only the keys group and exact_copies.")
        if not isinstance(title, str) or not title.strip():
            raise InputError(f"title is {title!r}; expected a non-empty string.")
        self._data = data if labels is None else (data, labels)
        self._classes = None if classes is None else list_class_names(classes)
        self._title, self._groups, self._channels_first = _sanitize_name(title), groups, channels_first
        self._last_scan: Scan | None = None

    @property
    def title(self) -> str:
        return self._title

    @property
    def cache_version(self) -> str:
        return self._get_scan().compute_cache_key()

    @property
    def groups_cache_key(self) -> str:
        return hash_json(self._list_group_members())

    def files(self) -> list[str]:
        """Scans the data again, since it may have been edited."""
        self._last_scan = None
        return self._get_scan().files

    def read(self) -> Listing:
        return self._get_scan().build_listing()

    def read_groups(self) -> Grouping | None:
        return self._get_scan().build_grouping(*self._list_group_members())

    def _list_group_members(self) -> tuple[str, list[tuple[int, str]]]:
        return self._get_scan().list_group_members(self._groups, self.layout.group)

    def _get_scan(self) -> Scan:
        self._last_scan = self._last_scan or Scan(self._data, self.title, self._classes, self._channels_first)
        return self._last_scan


def open_data(data: Any, layout: Mapping[str, Any] | None = None, **options: Any) -> Dataset:
    """Open a path, an `hf:` address or in-memory data. A `Dataset` is returned as it is.

    `photos@jpeg75` is the directory `photos` with a pixel variant, unless a path has that exact name.
    """
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, str | os.PathLike):
        return Arrays(data, layout=layout, **options)
    data = os.fspath(data)
    match = re.fullmatch(r"(.+?)((?:@\w+)+)", str(data))
    path, suffix = match.groups() if match and not Path(data).exists() else (data, "")
    is_hub = str(path).startswith("hf:")
    if not is_hub and str(path).lower().endswith(csv_reader.SUFFIXES) and not expand_user(path).is_dir():
        if (table := expand_user(path)).is_file() and parse_round_number(table.name) is not None:
            # It holds one round of labels. The other rounds and the pool are in its directory.
            return Folder(table.parent, suffix=suffix, layout=layout, **options)
        return Table(path, suffix=suffix, layout=layout, **options)
    if not is_hub and not _is_parquet(expand_user(path)):
        return Folder(path, suffix=suffix, layout=layout, **options)
    parsed = parse_layout(layout or {}, options.get("group"))
    if parsed.overrides_tables:
        raise InputError("--layout applies to tables of labels, not to Parquet or hf: data.")
    if parsed.group == SUBDIRECTORIES:
        raise InputError(f"Parquet and hf: data have no sub-directories. Give --group a column, or {NONE}.")
    if is_hub:
        return Hub(str(path).removeprefix("hf:"), suffix=suffix, layout=layout, **options)
    return Parquet(path, suffix=suffix, layout=layout, **options)


def _sanitize_name(name: str) -> str:
    """Replace non-UTF-8 bytes in a file name, which a record cannot hold."""
    return name.encode(errors="replace").decode()


def _is_parquet(path: Path) -> bool:
    """A Parquet file beside class directories is only their metadata."""
    if not path.is_dir():
        return path.suffix.lower() == ".parquet"
    has_nested_images = any(Path(file).parent != path for file in list_image_files(path))
    return not has_nested_images and bool(hub.list_parquet_files(path))
